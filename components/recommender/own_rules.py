"""Plug-in rules: those that hide videos, and those that move them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from watchnext.components.plugins.inputs import PLACE, Pairs, per_pair
from watchnext.components.plugins.parts import Part
from watchnext.components.retrieval.pool import DEPTH, Pool, places
from watchnext.core import columns as c
from watchnext.core.settings import Settings
from watchnext.features.ids import Array, Lists
from watchnext.features.state import Items, Queries

if TYPE_CHECKING:
    from watchnext.components.recommender.rules import Ranking

# Each search for what a rule leaves goes this much further down trending, up to a limit.
DEEPER, DEEPEST = 8, 20_000

Candidates = Callable[[Queries, int, Sequence[Lists]], Pool]


@dataclass(frozen=True)
class OwnRule:
    part: Part
    settings: Settings

    def values(
        self, queries: Queries, items: Items, query: Array, item: Array, **given: Array
    ) -> Array:
        if not len(query):
            return np.empty(0)
        pairs = Pairs(queries, items.catalog, self.settings, query, item, given)
        with self.part.running():
            return per_pair(pairs, self.part.function(pairs)).to_numpy()

    def __call__(self, ranking: "Ranking") -> Array:
        """As a re-ranker. A pair that gets no new score keeps its own."""
        query = ranking.query
        given = {c.SCORE: ranking.score.copy(), PLACE: places(query) + 1}
        score = self.values(ranking.queries, ranking.items, query, ranking.item, **given)
        return np.lexsort((-np.where(np.isnan(score), ranking.score, score), query))


def unhidden(
    rules: Sequence[OwnRule],
    candidates: Candidates,
    items: Items,
    queries: Queries,
    k: int,
    blocked: Sequence[Lists],
) -> Pool:
    """The candidates that no rule hides. A request left with fewer than `k` gets more."""

    def sifted(queries: Queries, depth: int, blocked: Sequence[Lists]) -> Pool:
        pool = candidates(queries, depth, blocked)
        for rule in rules:
            hidden = np.nan_to_num(rule.values(queries, items, pool.query, pool.item)) != 0
            pool = pool.take(np.flatnonzero(~hidden))
        return pool

    pool, depth = sifted(queries, k, blocked), k
    while rules and depth < min(len(items), DEEPEST):
        short = np.bincount(pool.query, minlength=len(queries)) < k
        if not len(rows := np.flatnonzero(short)):
            break
        depth = min(DEEPER * max(depth, DEPTH), DEEPEST)
        more = sifted(queries.take(rows), depth, [lists.take(rows) for lists in blocked])
        more = more.take(np.lexsort((~more.rank.any(axis=1), more.query)))
        more = more.take(np.flatnonzero(places(more.query) < k + DEPTH))
        parts = pool.take(np.flatnonzero(~short[pool.query])), replace(more, query=rows[more.query])
        pool = Pool(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))
        pool = pool.take(np.argsort(pool.query, kind="stable"))
    return pool
