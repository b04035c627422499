"""Videos like a given one, by fusing the ranks of the sources that it can seed."""

from collections.abc import Sequence

import numpy as np

from watchnext.components.recommender.funnel import Funnel
from watchnext.components.retrieval.pool import Pool
from watchnext.features.ids import Array, Lists
from watchnext.features.state import Queries

# Trending only fills the list, and freshness says nothing about likeness.
WEIGHTS = {
    "cowatch": 1.0,
    "factors": 0.7,
    "network": 0.5,
    "topic": 0.5,
    "channel": 0.4,
    "trending": 0.01,
}
RANK_OFFSET = 10


def similar_items(
    funnel: Funnel, query: Queries, k: int, excluded: Sequence[Lists], allowed: Array | None
) -> tuple[Pool, Array]:
    """Items and scores, best first, for one query that has watched just that video."""
    pool = funnel.showable(query, k, [query.watched, *excluded], allowed)
    weights = np.array([WEIGHTS.get(name, 0.0) for name in funnel.model.sources])
    score = np.where(pool.rank > 0, 1 / (pool.rank + RANK_OFFSET), 0) @ weights
    best = np.argsort(-score, kind="stable")[:k]
    return pool.take(best), score[best]
