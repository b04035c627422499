"""Embedding tables that pool ragged lists of ids and update only the rows that a batch touched."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numba import njit
from torch import Tensor, nn

from watchnext.components.training.entries import Entries, Gradient, flat
from watchnext.features.ids import Array, Ids, Lists


class IdTable(nn.Module):
    """A row for each id of a vocabulary, or a fixed number of hashed rows. Unknown ids are zero.

    Rows are buffers with their own Adagrad: torch's sparse gradients are several times slower.
    They stay in main memory, and only pooled vectors go to a GPU.
    """

    keys: Tensor  # sorted
    slots: Tensor  # the row of each key
    weight: Tensor
    squares: Tensor

    def __init__(self, width: int, spread: float, hashed: int = 0) -> None:
        super().__init__()
        self.width, self.spread, self.hashed = width, spread, hashed
        self.register_buffer("keys", torch.empty(0, dtype=torch.int64))
        self.register_buffer("slots", torch.empty(0, dtype=torch.int64))
        self.register_buffer("weight", torch.randn(hashed, width) * spread)
        self.register_buffer("squares", torch.zeros(hashed))
        self.resting = False
        """While true, every id embeds as zero and nothing is learnt."""
        self._rows: WeakKeyDictionary[Ids, Array] = WeakKeyDictionary()
        self._gradient = Gradient()
        self._device = torch.device("cpu")

    def adopt(self, keys: Array, slots: Array | None = None) -> None:
        """Takes a new vocabulary. Ids that stay keep their rows; `slots` makes ids share rows."""
        order = np.argsort(keys)
        keys, slots = keys[order], np.arange(len(keys)) if slots is None else slots[order]
        size, old = int(slots.max(initial=-1)) + 1, self.find(keys)
        weight = torch.randn(size, self.width) * self.spread
        squares = self.squares.new_zeros(size)
        kept, source = slots[old >= 0], old[old >= 0]
        weight[kept], squares[kept] = self.weight[source], self.squares[source]
        self.keys, self.slots = torch.from_numpy(keys), torch.from_numpy(slots)
        self.weight, self.squares = weight, squares
        self._rows.clear()

    def assign(self, keys: Array, vectors: Array) -> None:
        """Takes rows that were fitted elsewhere."""
        self.adopt(keys)
        self.weight.numpy()[self.find(keys)] = vectors

    def find(self, keys: Array) -> Array:
        return self._lookup(keys)[:-1]

    def collision_rate(self, keys: Array) -> float:
        """The share of these ids whose row another of them has too."""
        _, counts = np.unique(self.find(keys), return_counts=True)
        return float(counts[counts > 1].sum() / max(len(keys), 1))

    def tensor(self, array: Array) -> Tensor:
        """The array on the device of the layers that this table feeds."""
        return torch.from_numpy(array).to(self._device)

    def forward(self, lists: Lists) -> Tensor:
        """Each list's sum over its length, [lists, width]."""
        if (entries := self._entries(lists)) is None:
            return torch.zeros(len(lists), self.width, device=self._device)
        return entries.mean(self._device)

    def sums(self, lists: Lists, share: Array | None = None) -> Array:
        """Each list's sum, or its sum weighted by `share`, with no gradient."""
        if (entries := self._entries(lists)) is None:
            return np.zeros((len(lists), self.width), np.float32)
        return entries.sums(np.ones_like(entries.even) if share is None else share)

    def attend(
        self, lists: Lists, target: Tensor, softmax: bool, keep: int, bias: Tensor | float = 0.0
    ) -> Tensor:
        """Pools the `keep` entries of each list that are nearest its `target`, [lists, width].

        `bias` has a value for each entry, which is added to its inner product.
        """
        if (entries := self._entries(lists)) is None:
            return torch.zeros(len(lists), self.width, device=self._device)
        lengths, owner = lists.lengths, entries.owner
        longest = int(lengths.max())
        skipped = np.arange(len(lists)) * longest - (np.cumsum(lengths) - lengths)
        at = self.tensor(np.arange(len(owner)) + skipped[owner])
        scores = torch.full((len(lists) * longest,), -1e4, device=self._device)
        scores = scores.index_copy(0, at, entries.dot(target) + bias).view(len(lists), longest)
        logits = scores if softmax else torch.where(scores > -1e4, 0.0, scores.detach())
        if longest > keep:
            logits = logits.masked_fill(scores < scores.topk(keep).values[:, -1:], -1e4)
        return entries.sum(logits.softmax(1).flatten().index_select(0, at))

    def step(self, rate: float, scale: float, damping: float) -> None:
        """Row-wise Adagrad on gradients times `scale`. `damping` keeps rare ids' steps small."""
        self._gradient.apply(self.weight.numpy(), self.squares.numpy(), rate, scale, damping)

    def _entries(self, lists: Lists) -> Entries | None:
        if self.resting or not lists.ids.names or not len(weight := self.weight.numpy()):
            return None
        if (lookup := self._rows.get(lists.ids)) is None:
            lookup = self._rows[lists.ids] = self._lookup(lists.ids.keys)
        row, owner, even = flat(lists.values, lists.start, lists.end, lookup)
        gradient = self._gradient if self.training else None
        return Entries(row, owner, even, len(lists.start), weight, gradient) if len(row) else None

    def _lookup(self, keys: Array) -> Array:
        """Each key's row, and then -1, which is where an index of -1 leads."""
        return _lookup(keys, self.keys.numpy(), self.slots.numpy(), self.hashed)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "IdTable":
        self._device = fn(torch.empty(0)).device
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._rows.clear()
        super()._load_from_state_dict(*args, **kwargs)


def dropped(lists: Lists, share: float) -> Lists:
    """Empties a random share of lists, so that a model learns to do without them."""
    gone = torch.rand(len(lists)).numpy() < share
    return Lists(lists.ids, lists.values, lists.start, np.where(gone, lists.start, lists.end))


@njit(cache=True)
def _lookup(keys: Array, known: Array, slots: Array, hashed: int) -> Array:
    rows = np.full(len(keys) + 1, -1, np.int64)
    for at, key in enumerate(keys):
        low, high = 0, len(known)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if known[middle] < key else (low, middle)
        if hashed:
            rows[at] = key % hashed
        elif low < len(known) and known[low] == key:
            rows[at] = slots[low]
    return rows
