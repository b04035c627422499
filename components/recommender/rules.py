"""What a list must obey besides its scores. Filters keep videos out; re-rankers move them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numba import njit

from watchnext.components.plugins.parts import parts_of
from watchnext.components.recommender.own_rules import OwnRule
from watchnext.core.settings import Settings
from watchnext.core.settings.serving import RuleSettings
from watchnext.features.clock import SECOND
from watchnext.features.ids import Array, Lists, entries
from watchnext.features.signals import DISLIKED, IMPRESSION
from watchnext.features.state import Items, Queries

# Variety is judged among this many places in a row, so a long list is as varied as a short one.
WINDOW = 10
NO_PLUGINS = Settings()


@dataclass(frozen=True)
class Ranking:
    """Pairs of query and item, grouped by query, best first. The first `k` of each get shown."""

    queries: Queries
    items: Items
    k: int
    query: Array
    item: Array
    score: Array

    def reordered(self, order: Array) -> "Ranking":
        """A video that was moved down scores no more than the one above it."""
        query = self.query[order]
        return replace(
            self, query=query, item=self.item[order], score=_falling(query, self.score[order])
        )


Filter = Callable[[Queries], Lists]
"""Gives the videos that each query must not get."""
Reranker = Callable[[Ranking], Array]
"""Gives a new order of the pairs, still grouped by query."""


@dataclass(frozen=True)
class Rules:
    filters: Sequence[Filter]
    rerankers: Sequence[Reranker]
    hiders: Sequence[OwnRule] = ()

    @classmethod
    def of(cls, settings: RuleSettings, model: Settings = NO_PLUGINS) -> "Rules":
        """Plug-ins re-rank first, so that the built-in limits hold whatever they do."""
        hiders = [OwnRule(part, model) for part in parts_of(model, "hide")]
        rerankers: list[Reranker] = [OwnRule(part, model) for part in parts_of(model, "rerank")]
        if settings.repeat_after_minutes:
            rerankers.append(JustShown(int(settings.repeat_after_minutes * 60 * SECOND)))
        if settings.topic_discount:
            rerankers.append(Variety("tags", discount=settings.topic_discount))
        if settings.per_channel < WINDOW:
            rerankers.append(Variety("channels", cap=settings.per_channel))
        return cls([watched, disliked] if settings.hide_watched else [disliked], rerankers, hiders)

    def rerank(self, ranking: Ranking) -> tuple[Array, Array]:
        """The final order of the pairs, and their scores in that order."""
        order = np.arange(len(ranking.item))
        for reranker in self.rerankers:
            moved = reranker(ranking)
            # A plug-in may lift any video, and the running minimum would flatten all below it.
            kept = ranking.score if isinstance(reranker, OwnRule) else None
            order, ranking = order[moved], ranking.reordered(moved)
            ranking = ranking if kept is None else replace(ranking, score=kept)
        return order, ranking.score


def watched(queries: Queries) -> Lists:
    return queries.watched


def disliked(queries: Queries) -> Lists:
    return queries.recent(DISLIKED)


@dataclass(frozen=True)
class JustShown:
    """Sends videos that the user has just scrolled past to the back, so the next page is new."""

    memory: int

    def __call__(self, ranking: Ranking) -> Array:
        queries, impressions = ranking.queries, ranking.queries.recent(IMPRESSION)
        at, owner = entries(impressions.start, impressions.end)
        lately = queries.history.time[at] > queries.time[owner] - self.memory
        if not lately.any():
            return np.arange(len(ranking.item))
        seen = owner[lately] << 32 | impressions.values[at[lately]]
        return np.lexsort((np.isin(ranking.query << 32 | ranking.item, seen), ranking.query))


@dataclass(frozen=True)
class Variety:
    """Fills each place with the best video, given those of its groups in the places just above.

    The cap gives way when nothing else is left, so that lists stay full.
    """

    grouping: str
    cap: int = WINDOW
    discount: float = 0.0

    def __call__(self, ranking: Ranking) -> Array:
        items = ranking.items
        groups: Lists = getattr(items.catalog, self.grouping).take(items.row[ranking.item])
        lists = groups.values, groups.start, groups.end
        return _vary(ranking.query, ranking.score, *lists, ranking.k, self.cap, 1.0 - self.discount)


@njit(cache=True)
def _vary(
    query: Array,
    score: Array,
    group: Array,
    start: Array,
    end: Array,
    k: int,
    cap: int,
    keep: float,
) -> Array:
    order, first = np.arange(len(query)), 0
    while first < len(query):
        stop = np.searchsorted(query, query[first], "right")
        for place in range(first, min(first + k, stop)):
            best, best_worth = place, -1.0
            for at in range(place, stop):
                pair, alike = order[at], 0.0
                if score[pair] <= best_worth:
                    break
                for above in order[max(place - WINDOW + 1, first) : place]:
                    for mine in group[start[pair] : end[pair]]:
                        for theirs in group[start[above] : end[above]]:
                            alike += (mine == theirs) / (end[pair] - start[pair])
                if alike < cap and score[pair] * keep**alike > best_worth:
                    best, best_worth = at, score[pair] * keep**alike
            for at in range(best, place, -1):
                order[at], order[at - 1] = order[at - 1], order[at]
        first = stop
    return order


@njit(cache=True)
def _falling(query: Array, score: Array) -> Array:
    for pair in range(1, len(query)):
        if query[pair] == query[pair - 1]:
            score[pair] = min(score[pair], score[pair - 1])
    return score
