"""A rollout's page: the running experiment, or one that has ended."""

from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from statistics import median
from typing import Any, Final

from starlette.exceptions import HTTPException

from watchnext.components.experiments.record import AuditEntry, Deployment, DeploymentRecord
from watchnext.components.experiments.status import last_analysis
from watchnext.core.settings.rollout import RolloutSettings
from watchnext.core.workspace import Workspace
from watchnext.deploy.console.charts import Axis, Chart, Interval, Line, level

AUDIT_ENTRIES: Final = 200


@dataclass(frozen=True)
class Rollout:
    deployment: Deployment
    """The record as it last was during the experiment."""
    start: AuditEntry
    end: AuditEntry | None

    @property
    def outcome(self) -> str:
        if self.end is None:
            return "running"
        return "promoted" if self.end.action == "promote" else "rolled back"


@dataclass(frozen=True)
class Metric:
    name: str
    role: str
    verdict: str
    change: str
    control: float | None
    interval: Interval | None
    less_is_better: bool


@dataclass(frozen=True)
class Results:
    checked: datetime
    reason: str
    hours: float
    challenger_users: int
    control_users: int
    metrics: list[Metric]
    """The primary one first."""
    lift: Chart | None


@dataclass(frozen=True)
class RolloutPage:
    now: Deployment
    rollouts: list[Rollout]
    """Newest first, as is `audit`."""
    shown: Rollout | None
    results: Results | None
    audit: list[AuditEntry]
    deadline_hours: float


def rollout_page(workspace: Workspace, salt: str | None) -> RolloutPage:
    record, settings = DeploymentRecord(workspace), workspace.settings.rollout
    audit = record.audit(AUDIT_ENTRIES)
    now, rollouts = audit[-1].deployment if audit else Deployment(), _rollouts(audit)
    shown = next((each for each in rollouts if salt in (None, each.deployment.salt)), None)
    if salt and not shown:
        raise HTTPException(404, f"The last {AUDIT_ENTRIES} changes hold no such rollout.")
    results = None
    if shown:
        analysis = shown.end.evidence if shown.end else last_analysis(workspace, now)
        results = results_of(analysis, settings)
        # Each entry belongs to the rollout that last began, and the oldest takes those before it.
        place = rollouts.index(shown)
        first = audit.index(shown.start) if shown is not rollouts[-1] else 0
        audit = audit[first : audit.index(rollouts[place - 1].start) if place else None]
    return RolloutPage(now, rollouts, shown, results, audit[::-1], 24 * settings.deadline_days)


def results_of(analysis: dict[str, Any] | None, settings: RolloutSettings) -> Results | None:
    if not analysis:
        return None
    metrics = [_metric(estimate) for estimate in analysis["estimates"]]
    history = analysis["history"]
    return Results(
        datetime.fromisoformat(analysis["checked_at"]),
        analysis["reason"],
        analysis["hours"],
        analysis["challenger_users"],
        analysis["control_users"],
        metrics,
        _lift(history, metrics[0], settings.margin) if history else None,
    )


def _rollouts(audit: list[AuditEntry]) -> list[Rollout]:
    found: dict[str, Rollout] = {}
    for entry, following in pairwise([*audit, None]):
        if entry and (salt := entry.deployment.salt):
            start = found[salt].start if salt in found else entry
            found[salt] = Rollout(entry.deployment, start, following)
    return list(found.values())[::-1]


def _metric(estimate: dict[str, Any]) -> Metric:
    found = estimate["comparison"]
    return Metric(
        estimate["name"],
        estimate["role"],
        estimate["verdict"],
        estimate["change"],
        found["control"] if found else None,
        Interval.around(found["difference"], estimate["radius"]) if found else None,
        estimate["less_is_better"],
    )


def _lift(history: list[dict[str, float]], primary: Metric, margin: float) -> Chart:
    lifts = [(point["hours"], point["lift"]) for point in history]
    lows = [(point["hours"], point["lift"] - point["radius"]) for point in history]
    highs = [(point["hours"], point["lift"] + point["radius"]) for point in history]
    # The first intervals are so wide that they would flatten the rest, so they run off the chart.
    reach, last = 1.5 * median(point["radius"] for point in history), history[-1]["lift"]
    limit = margin if primary.less_is_better else -margin
    seen = [0, limit, last - reach, last + reach, lows[-1][1], highs[-1][1]]
    x = Axis.over("hours since the first request", [0, history[-1]["hours"]])
    y = Axis.over("change against the control", seen, "{:+.0%}", least_step=0.01)
    lines = [
        level("", x, 0),
        Line("lift, in its interval", lifts, "c1", dots=len(lifts) < 40),
        level("margin at the deadline", x, limit, "limit"),
    ]
    ramps = [(a["hours"], b["share"]) for a, b in pairwise(history) if a["share"] != b["share"]]
    ramps.insert(0, (history[0]["hours"], history[0]["share"]))
    notes = [(hours, f"{share:.0%}") for hours, share in ramps]
    return Chart(f"Lift in {primary.name}", x, y, lines, [*highs, *lows[::-1]], notes)
