"""A full retrain, and the step that moves a model on to later events."""

import copy
import math
from dataclasses import dataclass, field

import numpy as np
import torch

from watchnext.components.cluster import training as cluster
from watchnext.components.plugins.learnt import own_features
from watchnext.components.ranking.clusters import user_clusters
from watchnext.components.ranking.examples import Examples, survey
from watchnext.components.recommender.model import Facts, Model
from watchnext.components.retrieval.popular import best_half_life
from watchnext.components.training import listwise, loop, relevance
from watchnext.components.training.timeline import RANKER_SHARE, Timeline, steps
from watchnext.components.training.vocabulary import vocabularies
from watchnext.components.training.weights import TradeOff, fit_weights
from watchnext.core.settings import Settings
from watchnext.features.ids import Array
from watchnext.features.log import Log

# Sources are refitted this often across the ranker's window, each time ranking what comes next.
FOLDS = 3
WARM_UP_STEPS, CALIBRATION_ROWS = 500, 20_000
# The ranker's learning rate after its warm-up, and on later events, as shares of the first.
MAIN, ADVANCE = 0.5, 0.1
LIST_QUERIES, LIST_CURVE = 18_000, "relevance.train.watched"
RANKER_EXAMPLES, CHECK_EXAMPLES = 3_000_000, 50_000


@dataclass
class Trained:
    model: Model
    curves: dict[str, list[float]] = field(default_factory=dict)
    trade_off: TradeOff | None = None


def train(log: Log, settings: Settings, timeline: Timeline) -> Trained:
    """A model from nothing, which has seen all that comes before the gate window."""
    model = new_model(log, settings, timeline)
    curves = fit_ranker(model, log, timeline) | _fit_lists(model, log, timeline)
    trade_off = fit_weights(model, log, timeline.validation, timeline.gate)
    advance(model, log, timeline.gate)
    return Trained(model, curves, trade_off)


def advance(model: Model, log: Log, until: int) -> Trained:
    """Trains on the events since `seen_until`, at a cost that follows their number."""
    start = model.facts.seen_until
    curves: dict[str, list[float]] = {}
    if new := len(log.between(start, until)):
        torch.manual_seed(model.settings.training.seed + new)
        most = min(LIST_QUERIES // 4, new * LIST_QUERIES // max(model.facts.span, 1))
        lists = listwise.collect(model, log, start, until, until, most, ticks=2)
        memory = 0.5 ** (new / (RANKER_SHARE * max(model.facts.span, 1)))
        curves = {LIST_CURVE: relevance.fit(model.relevance, lists, memory)}
        curves |= advance_ranker(model, log, start, until)
        curves |= advance_sources(model, log, start, until)
    model.facts.seen_until = max(start, until)
    model.facts.seen_rows = len(log.between(0, model.facts.seen_until))
    return Trained(model, curves)


def caught_up(model: Model, log: Log) -> Model:
    """A copy that has also trained on the gate window, so that what ships is not stale."""
    return advance(copy.deepcopy(model), log, log.end).model


def new_model(log: Log, settings: Settings, timeline: Timeline) -> Model:
    torch.manual_seed(settings.training.seed)
    rows = log.between(0, timeline.validation)
    shape, features = survey(log, rows[-RANKER_EXAMPLES:], own_features(settings))
    span = len(log.between(0, timeline.end))
    model = Model(settings, Facts(shape=shape, span=span, seen_until=timeline.validation))
    ranker = model.ranker
    quantiles = (ranker.query_quantiles, ranker.item_quantiles, ranker.pair_quantiles)
    for normaliser, sample in zip(quantiles, features, strict=True):
        normaliser.fit(sample)
    return model


def fit_ranker(model: Model, log: Log, timeline: Timeline) -> dict[str, list[float]]:
    settings, ranker = model.settings, model.ranker
    if not settings.objectives:
        return {}
    rows = log.between(0, timeline.validation)[-RANKER_EXAMPLES:]
    checks = loop.sample(log.between(timeline.validation, timeline.gate), CHECK_EXAMPLES)
    ranker.adopt(vocabularies(log, rows, settings.retrieval.vocabulary))
    if settings.ranker.cut == "cluster" and settings.ranker.formulation != "item":
        ranker.cluster.adopt(*user_clusters(log, rows, settings.training.seed))
    examples = Examples(ranker, model.facts.shape.priors, log, np.append(rows, checks), model.own)
    ranker.heads.fit(examples.labels[: len(rows)])
    fitted, held = np.split(np.arange(len(examples.rows)), [len(rows)])
    training = settings.training
    size = loop.batch_size_for(model.facts.span, training)
    # On a sparse log, id embeddings overfit within two passes, long before the layers have
    # converged. So the layers get a start without them.
    steps_needed = WARM_UP_STEPS * size
    start = examples.task(loop.sample(fitted, steps_needed), training, size)
    with loop.on_device(ranker, training):
        with ranker.without_ids():
            loop.fit(start, min(math.ceil(steps_needed / len(fitted)), 4), training.learning_rate)
        task = examples.task(fitted, training, size)
        return cluster.fit(task, settings.ranker.epochs, training.learning_rate * MAIN, held).curves


def advance_ranker(model: Model, log: Log, start: int, until: int) -> dict[str, list[float]]:
    settings, ranker, new = (
        model.settings,
        model.ranker,
        log.between(start, until)[-RANKER_EXAMPLES:],
    )
    if not settings.objectives or not len(new):
        return {}
    span, training = _span(model, log, until), settings.training
    ranker.adopt(vocabularies(log, span, settings.retrieval.vocabulary))
    # One pass, and no older rows: on those the embeddings look better than they are.
    recent = span[-max(len(new), CALIBRATION_ROWS) :]
    examples = Examples(ranker, model.facts.shape.priors, log, recent, model.own)
    every = np.arange(len(recent))
    task = examples.task(
        every[-len(new) :], training, loop.batch_size_for(model.facts.span, training)
    )
    with loop.on_device(ranker, training):
        result = cluster.fit(task, 1, training.learning_rate * ADVANCE)
    latest = loop.sample(every, CALIBRATION_ROWS)
    ranker.heads.calibrate(examples.logits(latest), examples.labels[latest])
    return result.curves


def choose_half_life(model: Model, log: Log, timeline: Timeline) -> None:
    cuts = steps(log, timeline.ranker, timeline.validation, FOLDS)
    model.facts.half_life = best_half_life(log, [*cuts, timeline.gate])
    model.relevance.start_from(model.facts.half_life)


def _fit_lists(model: Model, log: Log, timeline: Timeline) -> dict[str, list[float]]:
    choose_half_life(model, log, timeline)
    cuts = steps(log, timeline.ranker, timeline.validation, FOLDS)
    following = log.between(cuts[0], [*cuts, timeline.gate][1])
    curves = advance_sources(model, log, 0, cuts[0], following)
    examples = []
    for start, end in zip(cuts, cuts[1:], strict=False):
        examples += listwise.collect(model, log, start, end, cuts[-1], LIST_QUERIES // FOLDS)
        advance_sources(model, log, start, end)
    return curves | {LIST_CURVE: relevance.fit(model.relevance, examples)}


def advance_sources(
    model: Model, log: Log, start: int, until: int, validation: Array | None = None
) -> dict[str, list[float]]:
    curves = {}
    if model.neural is not None:
        span = _span(model, log, until)
        model.neural.network.adopt(vocabularies(log, span, model.settings.retrieval.vocabulary))
        curves = model.neural.fit(log, span, len(log.between(start, until)), validation).curves
    for source in model.sources.values():
        source.learn(log, until)
    return curves


def _span(model: Model, log: Log, until: int) -> Array:
    return log.between(0, until)[-model.facts.span :]
