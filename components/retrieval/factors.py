"""Long-run taste from a truncated SVD of who watched what."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from watchnext.components.retrieval.index import VectorIndex
from watchnext.components.retrieval.source import Nominate, Nominations, Source
from watchnext.components.retrieval.spread import seeds
from watchnext.components.retrieval.watches import Watches
from watchnext.core.settings.models import RetrievalSettings
from watchnext.features.ids import Array
from watchnext.features.log import Log
from watchnext.features.state import Items, Queries

RANK = 48
POPULARITY_POWER = 0.25
FADE = 0.99


class Factors(Source):
    seed_vectors: Tensor  # what a watched video adds to its user's vector

    def __init__(self, settings: RetrievalSettings) -> None:
        super().__init__()
        self.vocabulary = settings.vocabulary
        self.index = VectorIndex(settings.exact_below)
        self.register_buffer("seed_vectors", torch.empty(0))

    def learn(self, log: Log, until: int) -> None:
        w = Watches.before(log, until, self.vocabulary)
        users, user = np.unique(w.user, return_inverse=True)
        scale = (np.bincount(w.item, w.weight, len(w.keys)) + 1) ** POPULARITY_POWER
        value = np.sqrt(w.weight / (np.bincount(user)[user] + 5)) / scale[w.item]
        matrix = sparse.csr_array((value.astype("f4"), (user, w.item)), (len(users), len(w.keys)))
        basis = torch.randn(len(w.keys), RANK + 8)
        for _ in range(4):  # subspace iteration
            basis = torch.linalg.qr(torch.from_numpy(matrix.T @ (matrix @ basis.numpy()))).Q
        projected = torch.from_numpy(matrix @ basis.numpy())
        energy, rotation = torch.linalg.eigh(projected.T @ projected)
        # Weak directions are mostly noise, so each counts by its singular value.
        vectors = ((basis @ rotation) * energy.clamp_min(0) ** 0.25)[:, -RANK:]
        vectors = F.pad(vectors, (0, RANK - vectors.shape[1])).numpy()
        seed_vectors = (vectors / scale[:, None]).astype("f4")
        self.seed_vectors = torch.from_numpy(seed_vectors)
        probes = matrix[:: max(len(users) // 300, 1)] @ seed_vectors
        self.index.build(w.keys, (vectors * scale[:, None]).astype("f4"), probes)

    def bind(self, items: Items, trending: Array) -> Nominate:
        search = self.index.bind(items.catalog.ids)
        vectors = F.pad(self.seed_vectors, (0, 0, 0, 1))
        index = items.catalog.ids.find(self.index.keys.numpy())
        row = np.full(len(items) + 1, len(vectors) - 1)
        row[index[index >= 0]] = np.flatnonzero(index >= 0)

        def nominate(queries: Queries, depth: Array) -> Nominations:
            found = seeds(queries, FADE)
            rows, start, weight = map(
                torch.from_numpy, (row[found.item], found.start, found.strength)
            )
            taste = F.embedding_bag(rows, vectors, start, mode="sum", per_sample_weights=weight)
            return search(taste.numpy(), depth)

        return nominate
