"""Fits the final score's exponents on validation data."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import optimize

from watchnext.components.evaluation import replay
from watchnext.components.ranking.objectives import labels
from watchnext.components.recommender.funnel import BATCH, Funnel
from watchnext.components.recommender.model import RELEVANCE, Model
from watchnext.components.retrieval.pool import places
from watchnext.core import columns as c
from watchnext.features import signals
from watchnext.features.ids import Array
from watchnext.features.log import Log

USERS, LIST_LENGTH = 1_200, 10
# The pull towards the starting weights, in watches of evidence.
PRIOR = 10.0
BOOSTS = (0.0, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)


@dataclass(frozen=True)
class TradeOff:
    """What the lists gain in predicted satisfaction, and lose, as its weights are raised."""

    boosts: list[float]
    primary: list[float]
    satisfaction: dict[str, list[float]]  # against its floor: above 0 is better
    chosen: float


def gains(log: Log, rows: Array, model: Model) -> Array:
    """What each watch was worth: the primary objective, or else satisfied watch time."""
    objectives, primary = model.settings.objectives, model.settings.ranker.primary
    if primary is not None:
        values = np.nan_to_num(labels(log, rows, {primary: objectives[primary]})[:, 0])
        return np.where(values > 0, values, 0)
    worth = satisfied(log, rows).astype(np.float32)
    if c.WATCH_SECONDS in objectives and c.WATCH_SECONDS in log.rows.columns:
        seconds = log.rows[c.WATCH_SECONDS].gather(rows)
        seconds = seconds.fill_null(strategy="mean").fill_null(1.0)
        # The root, because raw watch time mostly rewards a video for being long.
        worth *= seconds.clip(0, seconds.quantile(0.95)).sqrt().to_numpy()
    return worth


def satisfied(log: Log, rows: Array) -> Array:
    """Whether each watch went without a dislike or a low rating."""
    disliked = signals.verdict_at(log.objectives, log.rows.columns, signals.DISLIKED)
    marks = log.rows[rows].with_columns(disliked.is_null().alias("satisfied__"))
    return marks.select(pl.col("satisfied__")).to_series().to_numpy()


def fit_weights(model: Model, log: Log, start: int, end: int) -> TradeOff | None:
    """Makes the score proportional to expected gain, then raises satisfaction to its floors.

    An objective's floor is its predicted mean over what users really watched, less some slack.
    """
    objectives, rows = model.settings.objectives, replay.watches(log, start, end)
    names = [*objectives, RELEVANCE]
    initial = np.array([1.0 if name == RELEVANCE else 0.2 for name in names])
    model.facts.weights = dict(zip(names, initial.tolist(), strict=True))
    users = replay.watchers(log, rows, start, True, USERS)
    requests = replay.at_cut(log, rows, start, users)
    if not objectives or not len(requests.row):
        return None
    funnel, worth, found = Funnel(model, log.snapshot(start)), gains(log, requests.row, model), []
    done, impressions = 0, replay.at_cut(log, log.between(start, end), start, users)
    for number, part in enumerate(requests.parts(BATCH)):
        scored = funnel.score(
            part.queries, funnel.candidates(part.queries, 1, [part.queries.watched])
        )
        outcome = part.outcomes(scored.pool)
        own = np.append(worth[done : done + len(part.row)], 0)[outcome]
        shown = impressions.part(number * BATCH, BATCH).outcomes(scored.pool) >= 0
        found.append((scored.pool.query + number * BATCH, scored.terms, own, outcome >= 0, shown))
        done += len(part.row)
    query, terms, gain, watched, shown = map(np.concatenate, zip(*found, strict=True))
    if not gain.any():
        return None
    # Among all candidates, the fit also rewards agreeing with whatever made the log. That is a
    # safe start, but a chosen objective is served best by what it gave where a video was shown.
    judged = shown | (model.settings.ranker.primary is None or c.CLICK not in objectives)
    weights = _likeliest(query[judged], terms[judged], gain[judged], initial)
    trade_off, weights = _with_floors(model, query, terms, gain, watched, weights)
    # Only ratios matter. This scale keeps weights that the user sets comparable with the rest.
    scale = max(weights[-1], weights[names.index(c.CLICK)] if c.CLICK in names else 0, 0.1)
    model.facts.weights = dict(zip(names, (weights / scale).round(4).tolist(), strict=True))
    return trade_off


def _likeliest(query: Array, terms: Array, gain: Array, initial: Array) -> Array:
    """Softmax regression over each query's candidates, which is convex in the weights."""
    kept = np.bincount(query, gain)[query] > 0
    query, terms, gain = np.unique(query[kept], return_inverse=True)[1], terms[kept], gain[kept]
    # Heavy users count for more than light ones, but not in proportion.
    gain = gain / gain[gain > 0].mean() / np.sqrt(np.bincount(query, gain > 0))[query]
    first, total = np.flatnonzero(places(query) == 0), np.bincount(query, gain)

    def loss(weights: Array) -> tuple[float, Array]:
        logits = terms @ weights
        logits -= np.maximum.reduceat(logits, first)[query]
        odds = np.exp(logits)
        sums, pull = np.bincount(query, odds), weights - initial
        value = total @ np.log(sums) - gain @ logits + PRIOR * pull @ pull / 2
        return value, ((total / sums)[query] * odds - gain) @ terms + PRIOR * pull

    found: Array = optimize.minimize(loss, initial, jac=True, bounds=[(0, 10)] * len(initial)).x
    return found


def _with_floors(
    model: Model, query: Array, terms: Array, gain: Array, watched: Array, weights: Array
) -> tuple[TradeOff, Array]:
    objectives = model.settings.objectives
    guarded = {
        name: k for k, (name, o) in enumerate(objectives.items()) if o.role == "satisfaction"
    }
    columns = list(guarded.values())
    factors, hits = np.exp(terms[:, columns]), np.bincount(query, watched)[query]
    # Users count equally on both sides, since they differ far more than videos do.
    floors = np.average(factors[watched], axis=0, weights=1 / hits[watched])
    rates = np.where([objectives[name].negative for name in guarded], 1 - floors, floors).clip(1e-9)

    def judge(weights: Array) -> tuple[float, Array]:
        order = np.argsort(query * 1e4 - terms @ weights)
        place = places(query[order])
        listed = (place < LIST_LENGTH) & (hits[order] > 0)
        top = order[listed]
        margin = (factors[top].mean(axis=0) - floors) / rates + model.settings.ranker.floor_slack
        return float(gain[top] @ (1 / np.log2(place[listed] + 2))), margin

    short = judge(weights)[1] < 0
    direction = np.zeros(len(weights))
    spread = terms[:, columns].std(axis=0) + 1e-6
    direction[columns] = (short if short.any() else 1) * (terms @ weights).std() / spread
    primary, margins = zip(*(judge(weights + boost * direction) for boost in BOOSTS), strict=True)
    chosen = BOOSTS[int(np.argmax([margin.min(initial=0) for margin in margins]))]
    curves = dict(zip(guarded, np.array(margins).T.tolist(), strict=True))
    relative = [value / (primary[0] or 1) for value in primary]
    return TradeOff(list(BOOSTS), relative, curves, chosen), weights + chosen * direction
