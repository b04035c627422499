"""What an experiment's results call for. No I/O."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from watchnext.components.experiments import statistics
from watchnext.components.experiments.outcomes import Measure, Outcomes
from watchnext.components.experiments.record import Deployment
from watchnext.components.experiments.statistics import Comparison
from watchnext.core.settings.rollout import RolloutSettings
from watchnext.features.clock import HOUR, to_micros

# How the one budget for false alarms is shared out.
PRIMARY_ALPHA, GUARDRAIL_ALPHA, SAMPLE_RATIO_ALPHA = 0.7, 0.28, 0.02
GROSS_HARM = 0.5

Action = Literal["wait", "ramp", "win", "no_loss", "harm", "undecided"]
Verdict = Literal["no data", "too few users", "better", "holding", "unclear", "doubtful", "worse"]


@dataclass(frozen=True)
class Estimate:
    name: str
    role: str
    verdict: Verdict
    """Against the metric's margin: the always-valid interval is past it (worse), a one-look
    bound is (doubtful), or the estimate is and gross harm is not ruled out (unclear)."""
    comparison: Comparison | None = None
    radius: float = 0
    """Of the always-valid interval."""
    less_is_better: bool = False

    def change(self) -> str:
        if not (found := self.comparison):
            return "not measured"
        points = (found.difference, found.difference - self.radius, found.difference + self.radius)
        if found.control > 0 and not self.name.startswith(("errors", "latency")):
            return "{:+.1%} ({:+.1%} to {:+.1%})".format(*(p / found.control for p in points))
        return "{:+.3g} ({:+.3g} to {:+.3g})".format(*points)


@dataclass(frozen=True)
class Decision:
    action: Action
    reason: str
    share: float
    """After this decision, if the experiment goes on."""
    hours: float
    """Since the first requests, in the data's time."""
    challenger_users: int
    control_users: int
    estimates: list[Estimate]
    """The primary metric first."""

    def as_json(self) -> dict[str, Any]:
        estimates = [asdict(each) | {"change": each.change()} for each in self.estimates]
        return asdict(self) | {"estimates": estimates}


def decide(
    outcomes: Outcomes, deployment: Deployment, settings: RolloutSettings, start: int, now: int
) -> Decision:
    """`start` and `now` are the data's time, in microseconds."""
    guardrail_alpha = settings.alpha * GUARDRAIL_ALPHA / (len(outcomes.measures) - 1)
    primary, *guardrails = estimates = [
        _estimate(
            outcomes,
            measure,
            settings.alpha * PRIMARY_ALPHA if measure.metric.role == "primary" else guardrail_alpha,
            settings,
            now,
        )
        for measure in outcomes.measures
    ]
    treated = int(outcomes.treated.sum())
    control = len(outcomes.treated) - treated
    hours = max(now - start, 0) / HOUR

    def so(action: Action, reason: str, share: float = deployment.share) -> Decision:
        return Decision(action, reason, share, hours, treated, control, estimates)

    if harmed := [estimate for estimate in estimates if estimate.verdict == "worse"]:
        return so("harm", f"The challenger is worse: {_changes(harmed)}.")
    if statistics.arms_are_unequal(treated, control, settings.alpha * SAMPLE_RATIO_ALPHA):
        return so(
            "harm",
            f"The arms should be equal, but the challenger has {treated:,} users and the control "
            f"{control:,}, so no result can be trusted. Look for requests lost in one arm.",
        )
    doubtful = [estimate for estimate in guardrails if estimate.verdict == "doubtful"]
    # Clickbait wins on clicks well before rare dislikes can prove harm, so an early win needs
    # more of the guardrails than the absence of an alarm.
    unsettled = doubtful + [e for e in guardrails if e.verdict in ("unclear", "too few users")]
    if primary.verdict == "better" and not unsettled:
        return so("win", f"The challenger is better: {_changes([primary])}, and guardrails hold.")
    if hours >= 24 * settings.deadline_days:
        return so(*_at_deadline(primary, doubtful, settings))
    if doubtful:
        return so("wait", f"The share is held while in doubt: {_changes(doubtful)}.")

    since = to_micros(deployment.ramped_at) if deployment.ramped_at else start
    step = next((share for share in deployment.steps if share > deployment.share), None)
    if step and treated and now - since >= settings.step_hours * HOUR:
        return so("ramp", f"No alarm in {settings.step_hours:g} hours at this share.", step)
    if primary.verdict == "better":
        return so("wait", f"It is ahead, but a guardrail is unsettled: {_changes(unsettled)}.")
    return so("wait", f"No win and no harm after {hours:.0f} hours.")


def _estimate(
    outcomes: Outcomes, measure: Measure, alpha: float, settings: RolloutSettings, now: int
) -> Estimate:
    metric = measure.metric
    closed = len(outcomes.treated)
    if metric.window_hours:
        latest = now - round(metric.window_hours * HOUR)
        closed = int(np.searchsorted(outcomes.first_seen, latest, side="right"))
    treated, total = outcomes.treated[:closed], measure.total[:closed]
    counted = treated if measure.count is None else treated[measure.count[:closed] > 0]
    if min(np.count_nonzero(counted), np.count_nonzero(~counted)) < settings.min_users:
        return Estimate(metric.name, metric.role, "too few users" if total.any() else "no data")

    if measure.count is not None:
        found = statistics.compare_ratios(total, measure.count[:closed], treated)
    else:
        total = statistics.capped(total)
        if measure.before is not None:
            total = statistics.cuped(total, statistics.capped(measure.before[:closed]))
        found = statistics.compare_means(total, treated)

    radius = found.sequence_radius(alpha, settings.planned_users)
    reach = found.fixed_radius(settings.alpha)
    gain = -found.difference if metric.less_is_better else found.difference
    slack = gain + metric.absolute_margin + metric.relative_margin * abs(found.control)
    verdict: Verdict = "better" if gain > radius else "holding"
    if slack < -radius:
        verdict = "worse"
    elif slack < -reach:
        verdict = "doubtful"
    elif slack < 0 and reach - gain > GROSS_HARM * abs(found.control):
        verdict = "unclear"
    return Estimate(metric.name, metric.role, verdict, found, radius, metric.less_is_better)


def _at_deadline(
    primary: Estimate, doubtful: list[Estimate], settings: RolloutSettings
) -> tuple[Action, str]:
    found = primary.comparison
    if not found:
        return "undecided", (
            f"By the deadline an arm had under {settings.min_users} measured users, and a decision "
            "needs thousands. With so little traffic, set rollout.mode to immediate."
        )
    if found.control <= 0:
        return "undecided", (
            f"By the deadline the control had no {primary.name}. Send that feedback, or choose "
            "another rollout.metric."
        )
    if doubtful:
        return "undecided", f"At the deadline a guardrail is in doubt: {_changes(doubtful)}."
    # The deadline is one look, fixed in advance, so the narrower one-look bound is valid here.
    gain = -found.difference if primary.less_is_better else found.difference
    bound = (gain - found.fixed_radius(settings.alpha)) / found.control
    stated = f"At the deadline the lower bound on the gain in {primary.name} is {bound:+.1%}"
    if bound > -settings.margin:
        return (
            "no_loss",
            f"{stated}, inside the {-settings.margin:.1%} margin, and guardrails hold.",
        )
    needed = found.users_to_rule_out(settings.margin * found.control, settings.alpha)
    return "undecided", (
        f"{stated}, outside the {-settings.margin:.1%} margin. A model as good as the champion "
        f"needs about {needed:,} measured users to clear it, and there were {found.users:,}. "
        "Raise rollout.deadline_days or rollout.margin if that is more than you have."
    )


def _changes(estimates: list[Estimate]) -> str:
    return "; ".join(f"{estimate.name} {estimate.change()}" for estimate in estimates)
