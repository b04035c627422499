"""The first page: what serves, its traffic, how fresh the data is, and the last runs."""

from dataclasses import dataclass
from datetime import datetime
from typing import Final

import polars as pl

from watchnext.components.data.inbox import Cursor, Inbox
from watchnext.components.data.lake import Lake
from watchnext.components.data.served import ServedLog
from watchnext.components.experiments.record import AuditEntry, Deployment, DeploymentRecord
from watchnext.components.experiments.runs import FlowRun, last_runs
from watchnext.components.experiments.status import last_analysis
from watchnext.core.workspace import Workspace
from watchnext.deploy.console.charts import Axis, Chart, Line
from watchnext.deploy.console.model import Version, versions
from watchnext.deploy.console.rollout import Results, results_of
from watchnext.features.clock import DAY, HOUR, SECOND, to_datetime, wall_clock

# Traffic is read from this many of the latest lists, so a busy service's page costs no more.
LISTS: Final = 20_000
BINS, ROWS = 40, 5
_ARM_COLOURS: Final = {"champion": "c0", "challenger": "c1", "external": "c2"}


@dataclass(frozen=True)
class ArmTraffic:
    arm: str
    lists: int
    median_ms: float
    p99_ms: float
    degraded: float
    failed: float


@dataclass(frozen=True)
class Traffic:
    lists: int
    first: datetime
    last: datetime
    arms: list[ArmTraffic]
    chart: Chart


@dataclass(frozen=True)
class Freshness:
    newest_event: datetime | None
    ingested: datetime | None
    events: int
    waiting_events: bool
    """Whether the service has taken events since the last ingest."""
    learnt_until: datetime | None
    """The end of the data that the champion has seen."""


@dataclass(frozen=True)
class NowPage:
    now: Deployment
    unloaded: list[str]
    """Versions that should serve, and that this worker does not hold."""
    results: Results | None
    traffic: Traffic | None
    data: Freshness
    versions: list[Version]
    runs: list[FlowRun]
    audit: list[AuditEntry]


def now_page(workspace: Workspace, loaded: set[str]) -> NowPage:
    record = DeploymentRecord(workspace)
    now = record.read()
    listed = versions(workspace, now, ROWS)
    champion = next((version for version in listed if version.name == now.champion), None)
    return NowPage(
        now,
        [name for name in (now.champion, now.challenger) if name and name not in loaded],
        results_of(last_analysis(workspace, now), workspace.settings.rollout),
        traffic_of(ServedLog(workspace).latest(LISTS), wall_clock()),
        _freshness(workspace, champion),
        listed,
        last_runs(workspace),
        record.audit(ROWS)[::-1],
    )


def traffic_of(lists: pl.DataFrame, now: int) -> Traffic | None:
    lists = lists.filter(pl.col("received") > now - DAY)
    if lists.is_empty():
        return None
    first, last = lists.select(first=pl.min("received"), last=pl.max("received")).row(0)
    latency = pl.col("latency_ms")
    arms = lists.group_by("arm").agg(
        lists=pl.len(),
        median_ms=latency.median(),
        p99_ms=latency.quantile(0.99),
        degraded=pl.mean("degraded"),
        failed=pl.mean("failed"),
    )
    each = [ArmTraffic(**row) for row in arms.sort("arm", descending=True).iter_rows(named=True)]
    return Traffic(len(lists), to_datetime(first), to_datetime(last), each, _rates(lists, now))


def _rates(lists: pl.DataFrame, now: int) -> Chart:
    """Runs up to the present, so that traffic which has stopped is seen to have."""
    ages = (now - lists["received"]).clip(0)
    width = max(ages.top_k(1).item() // BINS + 1, SECOND)
    name, unit = ("hours", HOUR) if BINS * width > 3 * HOUR else ("minutes", 60 * SECOND)
    counted = lists.select("arm", bin=ages // width).group_by("arm", "bin").len()
    counts = {(arm, n): count * 60 * SECOND / width for arm, n, count in counted.iter_rows()}
    lines = [
        Line(arm, [(-(n + 0.5) * width / unit, counts.get((arm, n), 0)) for n in range(BINS)], look)
        for arm, look in _ARM_COLOURS.items()
        if arm in counted["arm"]
    ]
    x = Axis.over(f"{name} from now", [-BINS * width / unit, 0])
    return Chart("Traffic", x, Axis.over("lists a minute", [0, *counts.values()], "{:,g}"), lines)


def _freshness(workspace: Workspace, champion: Version | None) -> Freshness:
    lake = Lake(workspace)
    batches = lake.batches()
    seen = max(facts.seen_until for facts in champion.manifest.states.values()) if champion else 0
    return Freshness(
        lake.end(),
        batches[-1].created if batches else None,
        sum(batch.events for batch in batches),
        Inbox(workspace).ends().events > Cursor.of(lake.cursor()).events,
        to_datetime(seen) if seen else None,
    )
