"""How a new model reaches users, and when the scheduled flows run."""

from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from watchnext.core.settings.section import Section

Hours = Annotated[float, Field(gt=0, le=24 * 365)]
Margin = Annotated[float, Field(ge=0, lt=1)]


class RolloutSettings(Section):
    mode: Literal["experiment", "immediate"] = "experiment"
    """Try a model on live traffic first, or promote it as soon as it passes its gates."""
    steps: Annotated[list[Annotated[float, Field(gt=0, le=0.5)]], Field(min_length=1)] = [
        0.05,
        0.25,
        0.5,
    ]
    """The challenger's share of users at each step. The control is as large."""
    step_hours: Hours = 36
    """How long each step lasts before the share grows."""
    window_hours: Hours = 24
    """Each user is measured for this long from their first request."""
    deadline_days: Annotated[float, Field(gt=0, le=365)] = 7
    """When an experiment with no win and no harm is settled by `margin`."""
    metric: str | None = None
    """The objective whose sum per user decides. Left out, watch_seconds, else click."""
    margin: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """At the deadline, promote if a loss of this share of the metric is ruled out."""
    satisfaction_margin: Margin = 0.02
    """The share by which a satisfaction objective may worsen."""
    first_hour_margin: Margin = 0.2
    """The share of the metric that users may lose in their first hour."""
    error_margin: Margin = 0.01
    """How much more of its requests the challenger may fail."""
    latency_margin_ms: NonNegativeFloat = 50
    """How much slower its mean request may be."""
    alpha: Annotated[float, Field(gt=0, le=0.5)] = 0.05
    """The most that a model no different from the champion may win or raise any alarm."""
    min_users: Annotated[int, Field(ge=10)] = 30
    """A metric is judged once each arm has this many measured users."""
    planned_users: PositiveInt = 2000
    """The intervals are narrowest near this many users, and valid at any number."""
    cuped: bool = True
    """Narrow the intervals with what each user did before the experiment."""
    cuped_days: Annotated[PositiveFloat, Field(le=365)] = 14
    """How far back that looks."""

    @model_validator(mode="after")
    def _can_finish(self) -> Self:
        if any(later <= earlier for earlier, later in pairwise(self.steps)):
            raise ValueError("steps must rise, as in [0.05, 0.25, 0.5]")
        if self.window_hours >= self.deadline_days * 24:
            raise ValueError("window_hours must be shorter than deadline_days")
        return self


class ScheduleSettings(Section):
    ingest: str | None = "*/15 * * * *"
    """Cron for ingest and features. Null turns a flow off."""
    retrain: str | None = "20 3 * * *"
    check: str | None = "*/10 * * * *"
    """Cron for rollout checks."""
    timezone: str = "UTC"
    retries: NonNegativeInt = 2
    """Further tries after a fault that may pass. Bad data or settings get none."""
    retry_seconds: NonNegativeFloat = 60
    keep_versions: PositiveInt = 10
    """The newest versions to keep, besides those in use and the last three champions."""
