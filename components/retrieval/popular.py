"""Sources that need only the snapshot: trending, fresh uploads, topic match and channels."""

import numpy as np

from watchnext.components.retrieval.source import Nominate, Nominations, Source
from watchnext.components.retrieval.spread import Graph, seeds
from watchnext.features.definitions import HALF_LIVES, item_age, popularity
from watchnext.features.ids import Array
from watchnext.features.log import Log
from watchnext.features.signals import WATCH
from watchnext.features.state import Items, Queries

DEFAULT_HALF_LIFE = "4d"


def trending_scores(items: Items, half_life: str) -> Array:
    """Decayed watches. All-time watches break ties, so that the order reaches every video."""
    decayed = popularity(items.decayed, items.last_watched, items.clock)
    ever = items.counts[:, items.kinds.index(WATCH)]
    scores = decayed[:, list(HALF_LIVES).index(half_life)] + 1e-3 * (ever + 0.01) / (ever + 100)
    return np.asarray(scores, np.float32)


def best_half_life(log: Log, cuts: list[int]) -> str:
    """The half-life whose ranking at each cut best foretells the watches until the next."""
    gains = dict.fromkeys(HALF_LIVES, 0.0)
    for start, end in zip(cuts, cuts[1:], strict=False):
        rows, items = log.between(start, end), log.snapshot(start)
        watches = np.bincount(log.item[rows], log.watched[rows], len(items))
        for half_life in gains:
            top = _descending(trending_scores(items, half_life), items)[:30]
            gains[half_life] += (watches[top] / np.log2(np.arange(len(top)) + 2)).sum()
    return max(gains, key=gains.__getitem__) if any(gains.values()) else DEFAULT_HALF_LIFE


class Trending(Source):
    """Lists the whole catalogue, so that it can fill any list that the filters leave short."""

    def bind(self, items: Items, trending: Array) -> Nominate:
        order = _descending(trending, items)
        strength = trending[order]
        return lambda queries, _: Nominations.shared(order, strength, len(queries))


class Fresh(Source):
    def bind(self, items: Items, trending: Array) -> Nominate:
        age = item_age(items.catalog.published[items.row], items.first_seen, items.clock)
        order = np.lexsort((-trending, age))[: np.isfinite(age).sum()].astype(np.int32)
        strength = (1 / (1 + age[order] / 86_400)).astype(np.float32)
        return lambda queries, _: Nominations.shared(order, strength, len(queries))


class Kin(Source):
    """What is trending in the groups (`tags` or `channels`) that the user watches most."""

    def __init__(self, grouping: str, groups: int, videos: int) -> None:
        super().__init__()
        self.grouping, self.groups, self.videos = grouping, groups, videos

    def bind(self, items: Items, trending: Array) -> Nominate:
        lists = getattr(items.catalog, self.grouping).take(items.row)
        up = Graph(lists.values, np.ones(len(lists.values), np.float32), lists.start, lists.end)
        group, item = lists.flat()
        strength = np.sqrt((trending[item] + 0.1) / lists.lengths[item]).astype(np.float32)
        order = np.lexsort((items.catalog.ids.keys[item], -strength, group))
        bounds = np.searchsorted(group[order], np.arange(len(lists.ids) + 1))
        end = np.minimum(bounds[1:], bounds[:-1] + self.videos)
        down = Graph(item[order].astype(np.int32), strength[order], bounds[:-1], end)

        def nominate(queries: Queries, depth: Array) -> Nominations:
            favourites = up.spread(seeds(queries, 0.95), np.full(len(queries), self.groups))
            return down.spread(favourites, depth)

        return nominate


def _descending(scores: Array, items: Items) -> Array:
    return np.lexsort((items.catalog.ids.keys, -scores)).astype(np.int32)
