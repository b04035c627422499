"""The ranker's head that tells satisfying watches from merely retrieved videos.

It has its own weights and its own examples, so that sampled rows never reach the calibrated heads.
It is linear in its inputs and their squares. Hidden layers did worse on every public log: the few
hundred videos that fill all lists are few enough to memorise.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from watchnext.components.ranking.ranker import Shape
from watchnext.components.retrieval.pool import DEPTH, Pool
from watchnext.features.attributes import Features
from watchnext.features.definitions import HALF_LIVES, POPULARITY
from watchnext.features.ids import Array
from watchnext.features.state import Queries

# The weights are a sum over the request's situations: see `situations`.
SITUATIONS = 4
# A log too small to learn from keeps these, and so gets trending, tilted by every source.
START_POPULARITY, START_RANK = 2.4, 0.2


class Relevance(nn.Module):
    """Inputs are the item's and the pair's quantiles, `log_popularity` and `source_features`."""

    weight: Tensor  # [SITUATIONS, 2 × inputs]
    evidence: Tensor  # the curvature of the loss on earlier examples, over the flattened weights

    def __init__(self, shape: Shape, sources: int, matches: Sequence[float]) -> None:
        super().__init__()
        self.popularity = len(shape.item_features) + len(shape.pair_features)
        start = [0.0] * (self.popularity + len(POPULARITY) + 2 * sources)
        start += [*[START_RANK] * sources, *matches]
        self.register_buffer("weight", torch.zeros(SITUATIONS, 2 * len(start)))
        self.register_buffer("evidence", torch.empty(0))
        self.weight[0, : len(start)] = torch.tensor(start)

    def start_from(self, half_life: str) -> None:
        self.weight[0, self.popularity + list(HALF_LIVES).index(half_life)] = START_POPULARITY

    def forward(self, inputs: Tensor, situation: Tensor) -> Tensor:
        """[pairs, inputs] and [pairs, SITUATIONS] -> [pairs]"""
        return (F.linear(with_squares(inputs), self.weight) * situation).sum(1)


def with_squares(inputs: Tensor) -> Tensor:
    # Log-odds have no bound, and a square must not overrule them far from the data.
    return torch.cat([inputs, (inputs - 0.5).clamp_(-2, 2).square_()], dim=-1)


def situations(queries: Queries, features: Features) -> Tensor:
    """Always; the more the user has watched; the longer they were away; during a video."""
    activity = np.log1p(features["user_watch_count"]) / 3 - 0.5
    away = np.fmin(np.log1p(features["user_watch_recency"] / 600) / 7, 1.2) - 0.7
    columns = [np.ones(len(queries)), activity, away, queries.context_item.lengths]
    return torch.from_numpy(np.stack(columns, axis=1, dtype=np.float32))


def log_popularity(items: Features) -> Tensor:
    """A softmax's logit is near linear in log popularity, whose scale quantiles would lose."""
    shares = np.stack([items[name] for name in POPULARITY], axis=1)
    return torch.from_numpy(np.log(shares * 1e4 + 0.1) / 3)


def source_features(pool: Pool, quotas: Array) -> Tensor:
    """Whether each source nominated the video, how strongly, its rank there, and the matches."""
    reached = pool.rank > 0
    rank = np.where(
        reached, 1 - np.log(np.maximum(pool.rank, 1)) / np.float32(np.log(2 * DEPTH)), 0
    )
    parts = [reached & (pool.rank <= quotas), pool.strength, rank, pool.match]
    return torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32))
