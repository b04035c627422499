"""Runs the gates on a model, beside the workspace's champion."""

from dataclasses import dataclass

from watchnext.components.evaluation import gates
from watchnext.components.evaluation.gates import Check, GateReport
from watchnext.components.evaluation.health import health
from watchnext.components.evaluation.offline import Evaluation, Window
from watchnext.components.recommender.bundle import Bundle
from watchnext.components.recommender.model import Model
from watchnext.core.settings import Settings
from watchnext.features.log import Log
from watchnext.features.store import Store


@dataclass(frozen=True)
class Verdict:
    report: GateReport
    evaluation: Evaluation


def judge(
    model: Model, champion: Bundle | None, log: Log, start: int, store: Store, settings: Settings
) -> Verdict:
    """On the events from `start` that neither model has trained or tuned on."""
    rival, limits = None, settings.gates
    if champion is not None:
        earliest = min(facts.seen_until for facts in champion.manifest.states.values())
        start = max(start, earliest)
        rival = champion.model(champion.state_before(start) or "")
    window = Window(log, start, log.end, settings.serving.rules)
    evaluation = window.evaluate(model)
    evaluation.figures |= health(model, log, store)
    checks: list[Check] = gates.health_checks(evaluation.figures, limits)
    checks += gates.trending_checks(evaluation, limits)
    if rival is not None:
        checks += gates.champion_checks(evaluation, window.evaluate(rival), limits)
    return Verdict(GateReport.of(checks), evaluation)
