"""Every numeric feature, written once for training, serving and Feast's on-demand views."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np
from numba import njit

from watchnext.features.affinity import MEASURES, affinity
from watchnext.features.attributes import Catalog, Features
from watchnext.features.clock import DAY, FOREVER, HOUR, NEVER, SECOND
from watchnext.features.ids import Array
from watchnext.features.signals import BASE_KINDS, IMPRESSION, WATCH
from watchnext.features.state import Items, Queries

HALF_LIVES = {
    "3h": 3 * HOUR,
    "1d": DAY,
    "4d": 4 * DAY,
    "16d": 16 * DAY,
    "90d": 90 * DAY,
    "2y": 730 * DAY,
}
DECAY_RATES = np.log(2) / np.array(list(HALF_LIVES.values()), np.float64)
POPULARITY = tuple(f"popularity_{name}" for name in HALF_LIVES)
# Rates and means start from the log's average, as if this many events had shown it.
PRIOR_EVENTS = 5.0

Priors = Mapping[str, tuple[float, float]]
"""For each kind of event: how many there are per impression, and their mean amount."""
PairFeature = Callable[[Queries, Catalog, Array, Array], Features]
"""A plug-in's feature. It takes what `pair_features` does."""


def popularity(decayed: Array, last_watched: Array, clock: Array) -> Array:
    """Watches, [items, half-lives], each counting less the longer before `clock` it was."""
    elapsed = np.maximum(clock - last_watched, 0)
    watches: Array = decayed * np.exp(-elapsed[:, None] * DECAY_RATES)
    return watches


def item_age(published: Array, first_seen: Array, clock: Array) -> Array:
    """Seconds since publication, or else since the first event."""
    born = np.where(published > NEVER, published, first_seen)
    return np.where(born < FOREVER, np.maximum(clock - born, 0) / SECOND, np.nan)


def example_age(event_time: Array, reference_time: Array | int) -> Array:
    """Seconds from a training event to the end of training. It is zero at serving."""
    age: Array = np.maximum(reference_time - event_time, 0) / SECOND
    return age


def item_features(items: Items, priors: Priors) -> Features:
    watch, impression = items.kinds.index(WATCH), items.kinds.index(IMPRESSION)
    counts, (rate, mean) = items.counts, _priors(items.kinds, priors)
    shown = np.maximum(counts[:, impression], counts[:, watch])[:, None]
    own = {
        "item_age": item_age(items.catalog.published[items.row], items.first_seen, items.clock),
        "item_idle": item_age(items.last_watched, np.array(FOREVER), items.clock),
        "item_shown": shown[:, 0],
        "item_clicks_over_expected": (counts[:, watch] + PRIOR_EVENTS)
        / (
            np.where(counts[:, impression] > 0, items.amounts[:, impression], shown[:, 0])
            + PRIOR_EVENTS
        ),
    }
    share = popularity(items.decayed, items.last_watched, items.clock) / (items.traffic + 1)
    return Features.join(
        Features(POPULARITY, share),
        Features(tuple(own), np.stack(list(own.values()), axis=1)),
        Features(_named("item_{}_rate", items.kinds), _shrink(counts, shown, rate)),
        Features(_named("item_{}_mean", items.kinds), _shrink(items.amounts, counts, mean)),
        Features(_named("item_watches", ("",)), counts[:, [watch]]),
        _prefixed("item.{}", items.catalog.numbers.take(items.row)),
    )


def query_features(queries: Queries, priors: Priors) -> Features:
    history, counts = queries.history, queries.end - queries.start
    rate, mean = _priors(history.kinds, priors)
    amounts, lately, recency = _summarise(
        history.time, history.amount, queries.start, queries.end, queries.time
    )
    shown = lately[:, :2].max(axis=1, keepdims=True)
    return Features.join(
        Features(_named("user_{}_count", history.kinds), counts),
        Features(_named("user_{}_rate", history.kinds), _shrink(lately, shown, rate)),
        Features(_named("user_{}_mean", history.kinds), _shrink(amounts, counts, mean)),
        Features(_named("user_{}_recency", BASE_KINDS), recency[:, : len(BASE_KINDS)]),
        Features(("user_watches",), queries.watched.lengths[:, None]),
        _prefixed("user.{}", queries.numbers),
    )


def pair_features(
    queries: Queries, catalog: Catalog, query: Array, item: Array, own: Sequence[PairFeature] = ()
) -> Features:
    """The user's past with each item and its kin. Pairs of one query must be adjacent."""
    history, kinds, context = queries.history, len(BASE_KINDS), queries.context_item
    start, end = queries.start[:, :kinds].copy(), queries.end[:, :kinds].copy()
    kin = {"item": catalog.identity, "channel": catalog.channels, "topic": catalog.tags}
    has_context, parts = (context.end > context.start).any(), []
    for name, groups in kin.items():
        if not len(groups.ids):
            continue
        asked = (groups, catalog, queries.time, query, item)
        past = affinity(history.value, history.time, start, end, *asked)
        parts.append(Features(_affinity_names(name), past))
        if has_context and name != "item":
            first, stop = context.start[:, None].copy(), context.end[:, None].copy()
            match = affinity(context.values, None, first, stop, *asked)
            parts.append(Features((f"context_{name}_match",), match[:, :1]))
    if queries.context_numbers is not None:
        parts.append(_prefixed("context.{}", queries.context_numbers.take(query)))
    parts += [feature(queries, catalog, query, item) for feature in own]
    return Features.join(*parts) if parts else Features((), np.empty((len(query), 0), "f4"))


# What stands for a feature that a batch leaves out, when that is not "missing".
DEFAULTS = {"context_channel_match": 0.0, "context_topic_match": 0.0}


@cache
def _affinity_names(kin: str) -> tuple[str, ...]:
    return tuple(f"{kin}_{kind}_{measure}" for kind in BASE_KINDS for measure in MEASURES)


@cache
def _named(pattern: str, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(pattern.format(name) for name in names)


def _prefixed(pattern: str, features: Features) -> Features:
    return Features(_named(pattern, features.names), features.values)


def _priors(kinds: tuple[str, ...], priors: Priors) -> Array:
    return np.array([priors.get(kind, (0.0, 0.0)) for kind in kinds], np.float32).T


def _shrink(total: Array, count: Array, prior: Array) -> Array:
    shrunk: Array = (total + PRIOR_EVENTS * prior) / (count + np.float32(PRIOR_EVENTS))
    return shrunk


@njit(cache=True)
def _summarise(
    time: Array, amount: Array, start: Array, end: Array, now: Array
) -> tuple[Array, Array, Array]:
    """Per list: its amounts' sum, its entries within the span of the impressions, its recency."""
    amounts, lately = np.zeros(start.shape, np.float32), np.zeros(start.shape, np.float32)
    recency = np.full(start.shape, np.nan, np.float32)
    for row in range(len(start)):
        base = 0 if end[row, 0] > start[row, 0] else 1
        since = time[start[row, base]] if end[row, base] > start[row, base] else NEVER
        for kind in range(start.shape[1]):
            total, count = 0.0, 0
            for entry in range(start[row, kind], end[row, kind]):
                total += amount[entry]
                count += time[entry] >= since
            amounts[row, kind], lately[row, kind] = total, count
            if end[row, kind] > start[row, kind]:
                recency[row, kind] = (now[row] - time[end[row, kind] - 1]) / SECOND
    return amounts, lately, recency
