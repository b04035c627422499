"""The offline gates: what a model must show before any user meets it."""

from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel

from watchnext.components.evaluation.estimates import Estimate
from watchnext.components.evaluation.offline import Evaluation, K
from watchnext.core.settings.models import GateSettings

Outcome = Literal["passed", "rejected", "deferred"]
LIST_METRICS = (f"ndcg_at_{K}", f"recall_at_{K}")


class Check(BaseModel):
    name: str
    outcome: Outcome
    detail: str


class GateReport(BaseModel):
    outcome: Outcome
    checks: list[Check]

    @classmethod
    def of(cls, checks: list[Check]) -> "GateReport":
        outcomes = {check.outcome for check in checks}
        if "rejected" in outcomes:
            return cls(outcome="rejected", checks=checks)
        return cls(outcome="deferred" if "deferred" in outcomes else "passed", checks=checks)

    def summary(self) -> str:
        if self.outcome == "passed":
            return f"Passed all {len(self.checks)} gates."
        causes = [f"  {c.name}: {c.detail}" for c in self.checks if c.outcome == self.outcome]
        title = "Rejected by:" if self.outcome == "rejected" else "Too little data to judge:"
        return "\n".join([title, *causes])


def health_checks(figures: dict[str, float], limits: GateSettings) -> list[Check]:
    return [
        _at_most("broken_lists", figures["broken_lists"], 0),
        _at_most("features_differing", figures["features_differing"], 0),
        _at_most("latency_ms", figures["latency_ms"], limits.max_latency_ms),
        _at_least("index_recall", figures["index_recall"], limits.min_index_recall),
    ]


def trending_checks(new: Evaluation, limits: GateSettings) -> Iterator[Check]:
    """Fails a model only when it is significantly worse than trending."""
    # A false alarm here leaves a team with no model at all, and on a small log a few lucky hits
    # decide the comparison. So this gate raises a tenth as many as the others.
    limits = limits.model_copy(update={"confidence": 1 - (1 - limits.confidence) / 10})
    for name in LIST_METRICS:
        pair = new.metrics[name], new.metrics[f"source.trending.{name}"]
        yield _paired(f"{name} against trending", *pair, 0.0, limits)


def champion_checks(new: Evaluation, old: Evaluation, limits: GateSettings) -> Iterator[Check]:
    """NDCG must be shown to be no worse. Anything else fails only when shown to be worse."""
    for name, estimate in new.metrics.items():
        if name not in old.metrics or name.startswith(("source.", "pool_")):
            continue
        before, measure = old.metrics[name], name.rpartition(".")[2]
        if measure == "calibration":
            yield _calibration(name, estimate, before, limits)
        elif measure in LIST_METRICS:
            yield _paired(
                name, estimate, before, limits.list_margin, limits, name == LIST_METRICS[0]
            )
        else:
            sign = -1 if measure in ("nce", "rmse") else 1
            yield _paired(name, estimate, before, limits.prediction_margin, limits, sign=sign)
    if "coverage" in new.figures:
        floor = limits.min_coverage * old.figures["coverage"]
        yield _at_least("coverage", new.figures["coverage"], floor)
    if new.expert_use.shape[1] > 1:
        yield _at_most("expert_share", float(new.expert_use.mean(0).max()), limits.max_expert_share)


def _paired(
    name: str,
    new: Estimate,
    old: Estimate,
    margin: float,
    limits: GateSettings,
    must_prove: bool = False,
    sign: int = 1,
) -> Check:
    difference = (new - old).times(sign / (abs(old.value) or 1))
    if difference.evidence < limits.min_users:
        detail = f"{difference.evidence} cases, where gates.min_users is {limits.min_users}"
        return Check(name=name, outcome="deferred" if must_prove else "passed", detail=detail)
    low, high = difference.interval(limits.confidence)
    outcome: Outcome = "passed"
    # Beside the lists there are dozens of checks, so each needs more than its own 5% chance.
    bound, estimate = (0, -margin / 2) if must_prove else (-margin / 2, -margin)
    if high < bound and difference.value < estimate:
        outcome = "rejected"
    elif must_prove and difference.interval(2 * limits.confidence - 1)[0] < -margin:
        outcome = "deferred"
    detail = (
        f"{new.value:.4g} against {old.value:.4g}, a gain of {difference.value:+.1%} "
        f"({low:+.1%} to {high:+.1%})"
    )
    detail += f" where the margin is -{margin:.0%}" if margin else ""
    return Check(name=name, outcome=outcome, detail=detail)


def _calibration(name: str, new: Estimate, old: Estimate, limits: GateSettings) -> Check:
    """A shift that has caught the champion out too is the world's, not the model's."""
    low, high = new.interval(limits.confidence)
    allowed = limits.calibration + abs(old.value - 1)
    failed = new.evidence >= limits.min_users and (low > 1 + allowed or high < 1 - allowed)
    detail = (
        f"predicts {new.value:.2f} times the actual total ({low:.2f} to {high:.2f}), "
        f"where 1 ± {allowed:.2f} is allowed"
    )
    return Check(name=name, outcome="rejected" if failed else "passed", detail=detail)


def _at_most(name: str, value: float, limit: float) -> Check:
    detail = f"{value:.4g}, where the most allowed is {limit:.4g}"
    return Check(name=name, outcome="passed" if value <= limit else "rejected", detail=detail)


def _at_least(name: str, value: float, limit: float) -> Check:
    detail = f"{value:.4g}, where the least allowed is {limit:.4g}"
    return Check(name=name, outcome="passed" if value >= limit else "rejected", detail=detail)
