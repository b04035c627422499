"""Embedding tables that pool ragged lists of ids and update only the rows that a batch touched."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from watchnext.features.ids import Array, Ids, Lists


class IdTable(nn.Module):
    """A row for each id of a vocabulary, or a fixed number of hashed rows. Unknown ids are zero.

    Rows are buffers with their own Adagrad: torch's sparse gradients are several times slower.
    """

    keys: Tensor  # sorted
    slots: Tensor  # the row of each key
    weight: Tensor
    squares: Tensor

    def __init__(self, width: int, spread: float, hashed: int = 0) -> None:
        super().__init__()
        self.width, self.spread, self.hashed = width, spread, bool(hashed)
        self.register_buffer("keys", torch.empty(0, dtype=torch.int64))
        self.register_buffer("slots", torch.empty(0, dtype=torch.int64))
        self.register_buffer("weight", torch.randn(hashed, width) * spread)
        self.register_buffer("squares", torch.zeros(hashed))
        self.resting = False
        """While true, every id embeds as zero and nothing is learnt."""
        self._rows: WeakKeyDictionary[Ids, Array] = WeakKeyDictionary()
        self._used: list[tuple[Array, Array, Tensor]] = []

    def adopt(self, keys: Array, slots: Array | None = None) -> None:
        """Takes a new vocabulary. Ids that stay keep their rows; `slots` makes ids share rows."""
        order = np.argsort(keys)
        keys, slots = keys[order], np.arange(len(keys)) if slots is None else slots[order]
        size, old = int(slots.max(initial=-1)) + 1, self.find(keys)
        weight = (torch.randn(size, self.width) * self.spread).to(self.weight)
        squares = self.squares.new_zeros(size)
        kept, source = self.tensor(slots[old >= 0]), self.tensor(old[old >= 0])
        weight[kept], squares[kept] = self.weight[source], self.squares[source]
        self.keys, self.slots = self.tensor(keys), self.tensor(slots)
        self.weight, self.squares = weight, squares
        self._rows.clear()

    def find(self, keys: Array) -> Array:
        if self.hashed:
            return keys % len(self.weight)
        known = self.keys.cpu().numpy()
        if not len(known):
            return np.full(len(keys), -1)
        at = np.minimum(np.searchsorted(known, keys), len(known) - 1)
        return np.where(known[at] == keys, self.slots.cpu().numpy()[at], -1)

    def collision_rate(self, keys: Array) -> float:
        """The share of these ids whose row another of them has too."""
        _, counts = np.unique(self.find(keys), return_counts=True)
        return float(counts[counts > 1].sum() / max(len(keys), 1))

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.weight.device)

    def forward(self, lists: Lists) -> Tensor:
        """Each list's sum over its length, [lists, width]."""
        if self.resting or not len(self.weight):
            return self.weight.new_zeros(len(lists), self.width)
        values, owner = lists.flat()
        return self.pool(lists.ids, values, owner, len(lists), np.maximum(lists.lengths, 1))

    def pool(self, ids: Ids, values: Array, owner: Array, count: int, length: Array) -> Tensor:
        if self.resting or not len(values):
            return self.weight.new_zeros(count, self.width)
        if (lookup := self._rows.get(ids)) is None:
            lookup = self._rows[ids] = np.append(self.find(ids.keys), -1)
        rows = lookup[values]
        known = rows >= 0
        rows, owner = rows[known], owner[known]
        offsets = self.tensor(np.searchsorted(owner, np.arange(count)))
        summed = F.embedding_bag(self.tensor(rows), self.weight, offsets, mode="sum")
        if self.training:
            self._used.append((rows, owner, summed.requires_grad_()))
        return summed / self.tensor(length.astype(np.float32))[:, None]

    def attend(
        self, lists: Lists, target: Tensor, softmax: bool, keep: int, bias: Tensor | float = 0.0
    ) -> Tensor:
        """Pools the `keep` entries of each list that are nearest its `target`, [lists, width].

        `bias` has a value for each entry, which is added to its inner product.
        """
        values, owner = lists.flat()
        each, lengths = np.arange(len(values)), lists.lengths
        vectors = self.pool(lists.ids, values, each, len(each), np.ones(len(each)))
        at = self.tensor(owner), self.tensor(each - (np.cumsum(lengths) - lengths)[owner])
        scores = vectors.new_full((len(lists), max(int(lengths.max(initial=0)), keep)), -1e4)
        scores = scores.index_put(
            at, (vectors * target.index_select(0, at[0])).sum(1).float() + bias
        )
        logits = scores if softmax else torch.where(scores > -1e4, 0.0, scores.detach())
        if scores.shape[1] > keep:
            logits = logits.masked_fill(scores < scores.topk(keep).values[:, -1:], -1e4)
        weighted = vectors * logits.softmax(1)[at][:, None]
        return vectors.new_zeros(len(lists), self.width).index_add(0, at[0], weighted)

    @torch.no_grad()
    def step(self, rate: float, scale: float, damping: float) -> None:
        """Row-wise Adagrad on gradients times `scale`. `damping` keeps rare ids' steps small."""
        used = [(rows, owner, out.grad) for rows, owner, out in self._used if out.grad is not None]
        self._used = []
        if not sum(len(rows) for rows, _, _ in used):
            return
        bases = np.cumsum([0] + [len(grad) for _, _, grad in used])
        pairs = [(r << 32) | (o + base) for (r, o, _), base in zip(used, bases, strict=False)]
        by_row = np.sort(np.concatenate(pairs))
        first = np.flatnonzero(np.diff(by_row >> 32, prepend=-1))
        rows, grads = self.tensor(by_row[first] >> 32), torch.cat([grad for _, _, grad in used])
        grad = F.embedding_bag(
            self.tensor(by_row & 0xFFFFFFFF), grads, self.tensor(first), mode="sum"
        )
        squares = self.squares[rows] + grad.square().mean(1) * scale**2
        self.squares[rows] = squares
        grad *= (rate * scale * (squares + damping).rsqrt())[:, None]
        self.weight.index_copy_(0, rows, self.weight.index_select(0, rows).sub_(grad))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._rows.clear()
        super()._load_from_state_dict(*args, **kwargs)


def dropped(lists: Lists, share: float) -> Lists:
    """Empties a random share of lists, so that a model learns to do without them."""
    gone = torch.rand(len(lists)).numpy() < share
    return Lists(lists.ids, lists.values, lists.start, np.where(gone, lists.start, lists.end))
