"""From served requests and feedback to one value per user and metric. No I/O."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from watchnext.components.experiments.record import Deployment
from watchnext.components.experiments.statistics import Mask, Values
from watchnext.core import columns as c
from watchnext.core.errors import SettingsError
from watchnext.core.settings import Settings
from watchnext.features.clock import HOUR


@dataclass(frozen=True)
class Metric:
    name: str
    role: Literal["primary", "guardrail"]
    window_hours: float | None
    """From a user's first request. None takes every request so far."""
    less_is_better: bool = False
    relative_margin: float = 0
    absolute_margin: float = 0


@dataclass(frozen=True)
class Measure:
    """A metric's values, one for each enrolled user."""

    metric: Metric
    total: Values
    count: Values | None = None
    """The denominator, if the metric is a ratio."""
    before: Values | None = None
    """The total before the user's first request, for CUPED."""


@dataclass(frozen=True)
class Outcomes:
    """Users are in order of their first request, so those with a closed window come first."""

    first_seen: NDArray[np.int64]
    treated: Mask
    measures: list[Measure]


def primary_metric(settings: Settings, asked: str | None = None) -> str:
    chosen, where = (asked, "--metric") if asked else (settings.rollout.metric, "rollout.metric")
    if chosen is None:
        return c.WATCH_SECONDS if c.WATCH_SECONDS in settings.objectives else c.CLICK
    if chosen != c.CLICK and chosen not in settings.objectives:
        raise SettingsError(
            f"{where}: {chosen} is not an objective in watchnext.yaml. "
            f"Choose one of {', '.join(dict.fromkeys([c.CLICK, *settings.objectives]))}."
        )
    return chosen


def measure(
    exposures: pl.DataFrame, events: pl.DataFrame, deployment: Deployment, settings: Settings
) -> Outcomes:
    """Feedback is matched by user and time, so it counts with or without a `request_id`."""
    requests = exposures.filter(pl.col("group") != "unenrolled")
    users = (
        requests.group_by(c.USER)
        .agg(first_seen=pl.min(c.TIME).dt.epoch("us"), treated=pl.first("group") == "challenger")
        .sort("first_seen", c.USER)
        .with_row_index("row")
    )
    metric = deployment.metric or primary_metric(settings)
    measures = _feedback_measures(users, events, metric, settings)
    measures += _service_measures(users, requests, deployment, settings)
    return Outcomes(users["first_seen"].to_numpy(), users["treated"].to_numpy(), measures)


def _feedback_measures(
    users: pl.DataFrame, events: pl.DataFrame, primary: str, settings: Settings
) -> list[Measure]:
    rollout = settings.rollout
    hours = (pl.col(c.TIME).dt.epoch("us") - pl.col("first_seen")) / HOUR
    # Feedback columns carry the user's own names, so they are set apart from ours by a prefix.
    rows = (
        events.lazy()
        .filter(pl.col(c.ITEM).is_not_null())
        .select(c.USER, c.TIME, *_feedback(events, primary, settings))
        .join(users.lazy(), on=c.USER)
        .with_columns(hours=hours)
        .filter(pl.col("hours").is_between(-24 * rollout.cuped_days, max(rollout.window_hours, 1)))
        .collect()
    )

    def total(value: pl.Expr, start: float, end: float) -> Values:
        return _sums(users, rows.filter(pl.col("hours").is_between(start, end, "left")), value)

    def summed(metric: Metric, column: str) -> Measure:
        value = pl.col(f"of {column}")
        before = total(value, -24 * rollout.cuped_days, 0) if rollout.cuped else None
        return Measure(metric, total(value, 0, metric.window_hours or 0), before=before)

    window = rollout.window_hours
    lower = primary in settings.objectives and settings.objectives[primary].negative
    early = Metric(f"{primary} in the first hour", "guardrail", 1, lower, rollout.first_hour_margin)
    measures = [
        summed(Metric(f"{primary} per user", "primary", window, lower), primary),
        summed(early, primary),
    ]
    for name, objective in settings.objectives.items():
        if objective.role != "satisfaction" or name == primary:
            continue
        value = pl.col(f"of {name}")
        guardrail = Metric(
            name, "guardrail", window, objective.negative, rollout.satisfaction_margin
        )
        if objective.kind == "regression":
            label, per = f"mean {name}", value.is_not_null()
        elif objective.negative:
            # A model that wins more watches also meets more dislikes, so these are a rate.
            label, per = f"{name} per watch", pl.col(f"of {c.CLICK}")
        else:
            measures.append(summed(replace(guardrail, name=f"{name} per user"), name))
            continue
        measures.append(
            Measure(replace(guardrail, name=label), total(value, 0, window), total(per, 0, window))
        )
    return measures


def _feedback(events: pl.DataFrame, primary: str, settings: Settings) -> list[pl.Expr]:
    values = {
        name: (pl.col(name) if name in events else pl.lit(None)).cast(pl.Float64)
        for name in (primary, c.CLICK, *settings.objectives)
    }
    if c.CLICK not in settings.objectives:  # In such a log, each row is a watch.
        values[c.CLICK] = values[c.CLICK].fill_null(1)
    return [value.alias(f"of {name}") for name, value in values.items()]


def _service_measures(
    users: pl.DataFrame, requests: pl.DataFrame, deployment: Deployment, settings: Settings
) -> list[Measure]:
    rows = requests.join(users, on=c.USER)
    control = None if deployment.external else deployment.champion
    meant = pl.when("treated").then(pl.lit(deployment.challenger)).otherwise(pl.lit(control))
    # A challenger that cannot load must not pass on the strength of the model that stands in.
    failed = pl.col("failed") | pl.col("model_version").ne(meant).fill_null(False)
    latency = pl.col("latency_ms")
    rollout = settings.rollout
    return [
        Measure(
            Metric("errors per request", "guardrail", None, True, 0, rollout.error_margin),
            _sums(users, rows, failed),
            _sums(users, rows, pl.col("row").is_not_null()),
        ),
        Measure(
            Metric("latency_ms", "guardrail", None, True, 0, rollout.latency_margin_ms),
            _sums(users, rows, latency),
            _sums(users, rows, latency.is_not_null()),
        ),
    ]


def _sums(users: pl.DataFrame, rows: pl.DataFrame, value: pl.Expr) -> Values:
    weights = rows.select(value.cast(pl.Float64).fill_null(0)).to_series().to_numpy()
    return np.bincount(rows["row"].to_numpy(), weights, len(users)).astype(np.float64)
