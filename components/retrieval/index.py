"""Inner-product search with FAISS: exact for small catalogues, approximate for large ones."""

from collections.abc import Callable
from typing import Any

import faiss
import numpy as np
import torch
from numba import njit
from torch import Tensor, nn

from watchnext.components.retrieval.source import Nominations
from watchnext.features.ids import Array, Ids

# Probes double until recall reaches this, which leaves room above the gate's 0.95.
TARGET_RECALL = 0.97
RECALL_DEPTH = 100


class Search:
    def __init__(self, index: Any, item: Array, items: int) -> None:
        self.index = index
        self.item = np.append(item, -1).astype(np.int32)  # FAISS pads short results with -1
        self.row = np.full(items, -1, np.int64)
        self.row[item[item >= 0]] = np.flatnonzero(item >= 0)

    def __call__(self, vectors: Array, depth: Array, parts: Array | None = None) -> Nominations:
        """A match is the product with each of `parts`, or else the distance from the best."""
        most = int(depth.max(initial=1))
        strength, found = self.index.search(vectors, most)
        start = np.arange(len(vectors)) * most
        end = start + np.where(vectors.any(axis=1), depth, 0)

        def match(query: Array, item: Array) -> Array:
            row = self.row[item]
            known = self.index.reconstruct_batch(row[row >= 0])
            if parts is not None:
                return _products(parts, query, row, known)
            return np.asarray(_products(vectors[:, None], query, row, known) - strength[query, :1])

        return Nominations(self.item[found.ravel()], strength.ravel(), start, end, match)


class VectorIndex(nn.Module):
    keys: Tensor
    data: Tensor  # the index in FAISS's own format
    recall: Tensor

    def __init__(self, exact_below: int) -> None:
        super().__init__()
        self.exact_below = exact_below
        for name in ("keys", "data", "recall"):
            self.register_buffer(name, torch.empty(0))

    def build(self, keys: Array, vectors: Array, probes: Array) -> None:
        """`probes` are real query vectors, on which recall is measured."""
        index: Any = faiss.IndexFlatIP(vectors.shape[1])
        index.add(vectors)
        recall = 1.0
        if len(vectors) >= self.exact_below and len(probes):
            index = faiss.index_factory(
                vectors.shape[1], f"IVF{int(len(vectors) ** 0.5)},Flat", faiss.METRIC_INNER_PRODUCT
            )
            index.cp.niter, index.cp.max_points_per_centroid = 6, 48
            index.cp.min_points_per_centroid = 1
            index.train(vectors)
            index.add(vectors)
            while (
                recall := recall_of(index.search(probes, RECALL_DEPTH)[1], vectors, probes)
            ) < TARGET_RECALL:
                if index.nprobe >= index.nlist:
                    break
                index.nprobe = min(int(index.nprobe * 1.5) + 1, index.nlist)
        self.keys, self.recall = torch.from_numpy(keys), torch.tensor(recall)
        self.data = torch.from_numpy(faiss.serialize_index(index))

    def bind(self, ids: Ids, embed: Callable[[Array], Array] | None = None) -> Search:
        """`embed` gives vectors to videos that came after the index, so they need no retraining."""
        index = faiss.deserialize_index(self.data.numpy())
        item = ids.find(self.keys.numpy())
        if embed is not None and len(new := np.setdiff1d(np.arange(len(ids)), item)):
            index.add(embed(new))
            item = np.append(item, new)
        if isinstance(index, faiss.IndexIVF):
            index.make_direct_map()
        return Search(index, item, len(ids))


def recall_of(found: Array, vectors: Array, probes: Array) -> float:
    """The share of results that score as well as exact search's, which counts ties as found."""
    depth = min(found.shape[1], len(vectors))
    floor = faiss.knn(probes, vectors, depth, faiss.METRIC_INNER_PRODUCT)[0][:, -1:]
    scores = np.einsum("qkd,qd->qk", vectors[found[:, :depth]], probes)
    return float(((scores >= floor - 1e-4 * (1 + abs(floor))) & (found[:, :depth] >= 0)).mean())


@njit(cache=True, fastmath=True)
def _products(parts: Array, query: Array, row: Array, known: Array) -> Array:
    products, at = np.zeros((len(query), parts.shape[1]), np.float32), 0
    for pair in range(len(query)):
        if row[pair] < 0:
            continue
        asker, video = np.uint64(query[pair]), np.uint64(at)
        for part in range(np.uint64(parts.shape[1])):
            total = np.float32(0)
            for column in range(np.uint64(parts.shape[2])):
                total += parts[asker, part, column] * known[video, column]
            products[pair, part] = total
        at += 1
    return products
