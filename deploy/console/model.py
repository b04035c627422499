"""A model's page, from the workspace's copy of its bundle, so that MLflow need not be up."""

import math
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Final

from starlette.exceptions import HTTPException

from watchnext.components.evaluation.gates import GateReport
from watchnext.components.evaluation.headline import Figure, headline
from watchnext.components.experiments.record import Deployment, DeploymentRecord
from watchnext.components.recommender.bundle import Bundle, Manifest
from watchnext.components.training.registry import local_versions
from watchnext.core.errors import ModelError
from watchnext.core.workspace import Workspace
from watchnext.deploy.console.charts import Axis, Chart, Line, Point, colour, level

LISTED: Final = 20


@dataclass(frozen=True)
class Version:
    name: str
    role: str | None
    manifest: Manifest
    gates: GateReport


@dataclass(frozen=True)
class ModelPage:
    versions: list[Version]
    shown: Version
    figures: list[Figure]
    position_bias: Chart | None
    experts: dict[str, list[Point]]
    """By objective: where each expert's share of a bar starts, and its width, in percent."""
    calibration: list[Chart]
    trade_off: list[Chart]


def model_page(workspace: Workspace, name: str | None) -> ModelPage | None:
    """That version, or else the champion, or else the latest. None before there is any."""
    now, here = DeploymentRecord(workspace).read(), local_versions(workspace)
    if name and name not in here:
        raise HTTPException(404, f"This workspace has no copy of version {name}.")
    if not here:
        return None
    name = name or (now.champion if now.champion in here else None) or here[-1]
    shown = _version(workspace, now, name)
    found = shown.manifest.diagnostics
    return ModelPage(
        versions(workspace, now, LISTED),
        shown,
        headline(shown.manifest.metrics),
        _position_bias(found.position_bias) if found.position_bias else None,
        {objective: _shares(use) for objective, use in found.expert_use.items() if len(use) > 1},
        [_calibration(objective, bins) for objective, bins in found.calibration.items() if bins],
        _trade_off(found.trade_off) if found.trade_off else [],
    )


def versions(workspace: Workspace, now: Deployment, count: int) -> list[Version]:
    """The latest and those in use, newest first."""
    here, found = local_versions(workspace), []
    for name in reversed(here):
        if name in (*here[-count:], now.champion, now.challenger):
            with suppress(ModelError):  # Its own page says what is wrong with a damaged one.
                found.append(_version(workspace, now, name))
    return found


def _version(workspace: Workspace, now: Deployment, name: str) -> Version:
    manifest = Bundle.open(workspace.bundle(name)).manifest
    roles = {now.waiting: "waiting", now.champion: "champion", now.challenger: "challenger"}
    role = roles.get(name, "former champion" if name in now.previous else None)
    return Version(name, role, manifest, GateReport.model_validate(manifest.gates))


def _position_bias(bias: dict[str, list[float]]) -> Chart:
    lines = [
        Line(device, [(n, math.exp(min(b, 20))) for n, b in enumerate(logits, 1)], colour(k), True)
        for k, (device, logits) in enumerate(bias.items())
    ]
    points = [point for line in lines for point in line.points]
    x = Axis.over("position", (place for place, _ in points), least_step=1)
    y = Axis.over("odds, against the first position", [0, *(v for _, v in points)], "{:g}×")
    return Chart("Position bias", x, y, lines)


def _shares(use: list[float]) -> list[Point]:
    widths = [100 * share for share in use]
    return list(zip(accumulate(widths, initial=0.0), widths, strict=False))


def _calibration(objective: str, bins: list[Point]) -> Chart:
    values = [0, *(value for point in bins for value in point)]
    x, y = Axis.over("predicted", values), Axis.over("actual", values)
    perfect = Line("", [(x.low, x.low), (x.high, x.high)], "guide")
    return Chart(objective, x, y, [perfect, Line("", bins, dots=True)])


def _trade_off(found: dict[str, Any]) -> list[Chart]:
    chosen, charts = found["boosts"].index(found["chosen"]), []
    for objective, margins in found["satisfaction"].items():
        points = list(zip(found["primary"], margins, strict=True))
        x = Axis.over("engagement kept", found["primary"], "{:.0%}", least_step=0.01)
        y = Axis.over("better than its floor by", [0, *margins], "{:+.0%}", least_step=0.01)
        lines = [level("floor", x, 0, "limit"), Line("", points, "c2", dots=True)]
        charts.append(Chart(objective, x, y, lines, star=points[chosen]))
    return charts
