"""Sums and inner products over ragged lists of a table's rows, and their gradients.

Each is the other's derivative, so two kernels serve both passes and no entry is ever copied.
Kernels index with unsigned numbers and take no row as a view, which makes them five times as fast.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit
from torch import Tensor

from watchnext.features.ids import Array


class Gradient:
    """What the backward pass leaves for a table: row `row[i]` gets `share[i] * by[owner[i]]`."""

    def __init__(self) -> None:
        self.parts: list[tuple[Array, Array, Array, Array]] = []
        self.means: list[tuple[Entries, Tensor]] = []
        """Leaves of the graph, whose gradients are read when the step comes."""
        self._place = np.empty(0, np.int32)

    def apply(self, weight: Array, squares: Array, *adagrad: float) -> None:
        for entries, means in self.means:
            if means.grad is not None:
                entries.learn(entries.even, _array(means.grad))
        parts, self.parts, self.means = self.parts, [], []
        if not parts:
            return
        if len(self._place) != len(weight):
            self._place = np.full(len(weight), -1, np.int32)
        most = min(sum(len(part[0]) for part in parts), len(weight))
        touched, sums = np.empty(most, np.int64), np.empty((most, weight.shape[1]), np.float32)
        count = 0
        for part in parts:
            count = _gather(*part, self._place, touched, sums, count)
        _adagrad(weight, squares, self._place, touched[:count], sums, *adagrad)


class Entries(NamedTuple):
    """Entry i is row `row[i]` of `weight`, in list `owner[i]`. A row of -1 is zero."""

    row: Array
    owner: Array
    even: Array  # one over the length of the entry's list
    lists: int
    weight: Array
    gradient: Gradient | None

    def mean(self, device: torch.device) -> Tensor:  # [lists, width]
        means = torch.from_numpy(self.sums(self.even)).to(device)
        if self.gradient is not None:
            self.gradient.means.append((self, means.requires_grad_()))
        return means

    def sum(self, share: Tensor) -> Tensor:  # [entries] -> [lists, width]
        share.requires_grad_(self.gradient is not None)
        sums: Tensor = _Sum.apply(share, self)  # type: ignore[no-untyped-call]
        return sums

    def dot(self, target: Tensor) -> Tensor:  # [lists, width] -> [entries]
        products: Tensor = _Dot.apply(target, self)  # type: ignore[no-untyped-call]
        return products

    def sums(self, share: Array) -> Array:
        return _sums(self.row, self.owner, share, self.weight, self.lists)

    def dots(self, target: Array) -> Array:
        return _dots(self.row, self.owner, target, self.weight)

    def learn(self, share: Array, by: Array) -> None:
        if self.gradient is not None:
            self.gradient.parts.append((self.row, self.owner, share, by))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, entries: Entries) -> Tensor:
        ctx.entries, ctx.share = entries, _array(share)
        return torch.from_numpy(entries.sums(ctx.share)).to(share.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.entries.learn(ctx.share, by := _array(grad))
        return torch.from_numpy(ctx.entries.dots(by)).to(grad.device), None


class _Dot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: Tensor, entries: Entries) -> Tensor:
        ctx.entries, ctx.target = entries, _array(target)
        return torch.from_numpy(entries.dots(ctx.target)).to(target.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.entries.learn(share := _array(grad), ctx.target)
        return torch.from_numpy(ctx.entries.sums(share)).to(grad.device), None


def _array(tensor: Tensor) -> Array:
    return np.ascontiguousarray(tensor.float().numpy(force=True))


@njit(cache=True)
def flat(values: Array, start: Array, end: Array, lookup: Array) -> tuple[Array, Array, Array]:
    """The `row`, `owner` and `even` of `Entries`."""
    total = 0
    for one in range(len(start)):
        total += end[one] - start[one]
    row, owner = np.empty(total, np.int32), np.empty(total, np.int32)
    even, at = np.empty(total, np.float32), 0
    for one in range(len(start)):
        share = 1 / max(end[one] - start[one], 1)
        for entry in range(start[one], end[one]):
            row[at], owner[at], even[at] = lookup[values[entry]], one, share
            at += 1
    return row, owner, even


@njit(cache=True, fastmath=True)
def _sums(row: Array, owner: Array, share: Array, weight: Array, lists: int) -> Array:
    sums, width = np.zeros((lists, weight.shape[1]), np.float32), np.uint64(weight.shape[1])
    for entry in range(len(row)):
        if row[entry] >= 0:
            source, target, factor = np.uint64(row[entry]), np.uint64(owner[entry]), share[entry]
            for column in range(width):
                sums[target, column] += factor * weight[source, column]
    return sums


@njit(cache=True, fastmath=True)
def _dots(row: Array, owner: Array, target: Array, weight: Array) -> Array:
    dots, width = np.zeros(len(row), np.float32), np.uint64(weight.shape[1])
    for entry in range(len(row)):
        if row[entry] >= 0:
            left, right, total = np.uint64(row[entry]), np.uint64(owner[entry]), np.float32(0)
            for column in range(width):
                total += weight[left, column] * target[right, column]
            dots[entry] = total
    return dots


@njit(cache=True, fastmath=True)
def _gather(
    row: Array,
    owner: Array,
    share: Array,
    by: Array,
    place: Array,
    touched: Array,
    sums: Array,
    count: int,
) -> int:
    width = np.uint64(sums.shape[1])
    for entry in range(len(row)):
        if row[entry] < 0:
            continue
        if place[row[entry]] < 0:
            place[row[entry]], touched[count] = count, row[entry]
            for column in range(width):
                sums[count, column] = 0
            count += 1
        source, target, factor = np.uint64(owner[entry]), np.uint64(place[row[entry]]), share[entry]
        for column in range(width):
            sums[target, column] += factor * by[source, column]
    return count


@njit(cache=True, fastmath=True)
def _adagrad(
    weight: Array,
    squares: Array,
    place: Array,
    touched: Array,
    sums: Array,
    rate: float,
    scale: float,
    damping: float,
) -> None:
    width = np.uint64(weight.shape[1])
    for at in range(np.uint64(len(touched))):
        row, total = np.uint64(touched[at]), np.float32(0)
        for column in range(width):
            total += sums[at, column] * sums[at, column]
        squares[row] += total / width * scale * scale
        factor = np.float32(rate * scale / np.sqrt(squares[row] + damping + 1e-30))
        for column in range(width):
            weight[row, column] -= factor * sums[at, column]
        place[row] = -1
