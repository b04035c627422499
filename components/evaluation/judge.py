"""Runs the gates on a model, beside the workspace's champion."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from watchnext.components.evaluation import gates
from watchnext.components.evaluation.gates import Check, GateReport
from watchnext.components.evaluation.health import health
from watchnext.components.evaluation.offline import Evaluation, K, Window
from watchnext.components.plugins.inputs import REQUEST, Pairs, attribute_names
from watchnext.components.plugins.parts import parts_of
from watchnext.components.plugins.review import Review, own_checks
from watchnext.components.recommender.bundle import Bundle
from watchnext.components.recommender.funnel import BATCH, Funnel
from watchnext.components.recommender.model import Model
from watchnext.components.retrieval.pool import places
from watchnext.core import columns as c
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
    judged = [(model, evaluation)]
    if rival is not None:
        judged.append((rival, old := window.evaluate(rival)))
        # The labels are the new model's, which say nothing of what the old one meant by the name.
        for name, objective in rival.settings.objectives.items():
            if objective.expression != model.settings.objectives.get(name, objective).expression:
                old.metrics = {k: v for k, v in old.metrics.items() if name not in k.split(".")}
        checks += gates.champion_checks(evaluation, old, limits)
    if parts_of(settings, "gate"):
        shown = [
            (numbers(found, limits.confidence), _lists(window, each)) for each, found in judged
        ]
        checks += own_checks(settings, Review(*shown[0], Review(*shown[1]) if rival else None))
    return Verdict(GateReport.of(checks), evaluation)


def numbers(evaluation: Evaluation, confidence: float) -> dict[str, float]:
    found = dict(evaluation.figures)
    for name, estimate in evaluation.metrics.items():
        found[name] = estimate.value
        found[f"{name}.low"], found[f"{name}.high"] = estimate.interval(confidence)
    return found


def _lists(window: Window, model: Model) -> pl.DataFrame:
    funnel, queries = Funnel(model, window.items, window.rules), window.returning.queries
    query, item = np.empty(0, np.int64), np.empty(0, np.int32)
    for first in range(0, len(queries), BATCH):
        top = funnel.recommend(queries.take(slice(first, first + BATCH)), K).pool
        query, item = np.append(query, top.query + first), np.append(item, top.item)
    catalog = window.items.catalog
    pairs = Pairs(queries, catalog, model.settings, query, item, {c.RANK: places(query) + 1})
    return pairs.frame(c.USER, c.RANK, *attribute_names(catalog)).drop(REQUEST)
