"""The ranker's head that tells watched videos from merely retrieved ones.

It has its own tower and its own examples, so that sampled rows never reach the calibrated heads.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from watchnext.components.ranking.ranker import Shape
from watchnext.components.retrieval.pool import DEPTH, Pool
from watchnext.features.attributes import Features
from watchnext.features.definitions import POPULARITY
from watchnext.features.ids import Array

LAYERS = (64, 32)


class Relevance(nn.Module):
    def __init__(self, shape: Shape, sources: int) -> None:
        super().__init__()
        dense = len(shape.query_features) + len(shape.item_features) + len(shape.pair_features)
        inputs = dense + len(POPULARITY) + 3 * sources
        self.tower = nn.Sequential(
            nn.Linear(inputs, LAYERS[0]),
            nn.ReLU(),
            nn.Linear(*LAYERS),
            nn.ReLU(),
            nn.Linear(LAYERS[1], 1),
        )
        # Before any training this is rank fusion, which is what a log too small to train on gets.
        self.linear = nn.Parameter(torch.zeros(inputs))
        self.linear.data[-sources:] = 1.0
        nn.init.zeros_(self.tower[-1].get_parameter("weight"))

    def forward(self, inputs: Tensor) -> Tensor:  # [..., inputs] -> [...]
        logits: Tensor = self.tower(inputs).squeeze(-1) + inputs @ self.linear
        return logits


def log_popularity(items: Features) -> Tensor:
    """A softmax's logit is near linear in log popularity, whose scale quantiles would lose."""
    shares = np.stack([items[name] for name in POPULARITY], axis=1)
    return torch.from_numpy(np.log(shares * 1e4 + 0.1) / 3)


def source_features(pool: Pool, quotas: Array) -> Tensor:
    """Whether each source nominated the video, how strongly, and its rank there."""
    reached = pool.rank > 0
    rank = np.where(
        reached, 1 - np.log(np.maximum(pool.rank, 1)) / np.float32(np.log(2 * DEPTH)), 0
    )
    parts = [reached & (pool.rank <= quotas), pool.strength, rank]
    return torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32))


def listwise_loss(logits: Tensor, weight: Tensor, negative: Tensor) -> Tensor:
    """Each watched video against its query's negatives. All are [queries, slots]."""
    others = logits.masked_fill(~negative, -1e4).logsumexp(1, keepdim=True)
    return (F.softplus(others - logits) * weight).sum() / len(logits)
