"""Sums and inner products over ragged lists of a table's rows, and their gradients.

Each is the other's derivative, so two kernels serve both passes and no entry is ever copied.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from watchnext.features.ids import Array, Lists


class Gradient:
    """What the backward pass leaves for a table: row `row[i]` gets `share[i] * by[owner[i]]`."""

    def __init__(self) -> None:
        self.parts: list[tuple[Array, Array, Array, Array]] = []
        self._place = np.empty(0, np.int32)

    def apply(self, weight: Array, squares: Array, *adagrad: float) -> None:
        parts, self.parts = self.parts, []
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


@dataclass(frozen=True)
class Entries:
    """Entry i is row `row[i]` of `weight`, in list `owner[i]`. A row of -1 is zero."""

    row: Array
    owner: Array
    even: Array  # one over the length of the entry's list
    lists: int
    weight: Array
    gradient: Gradient | None

    @classmethod
    def of(cls, lists: Lists, lookup: Array, weight: Array, gradient: Gradient | None) -> "Entries":
        return cls(
            *_flat(lists.values, lists.start, lists.end, lookup), len(lists), weight, gradient
        )

    def mean(self, device: torch.device) -> Tensor:  # [lists, width]
        means = torch.from_numpy(self.sums(self.even)).to(device)
        if self.gradient is not None:
            means.requires_grad_().register_hook(  # type: ignore[no-untyped-call]
                lambda by: self.learn(self.even, _array(by))
            )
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
def _flat(values: Array, start: Array, end: Array, lookup: Array) -> tuple[Array, Array, Array]:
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
    sums = np.zeros((lists, weight.shape[1]), np.float32)
    for entry in range(len(row)):
        if row[entry] >= 0:
            source, target, factor = weight[row[entry]], sums[owner[entry]], share[entry]
            for column in range(len(source)):
                target[column] += factor * source[column]
    return sums


@njit(cache=True, fastmath=True)
def _dots(row: Array, owner: Array, target: Array, weight: Array) -> Array:
    dots = np.zeros(len(row), np.float32)
    for entry in range(len(row)):
        if row[entry] >= 0:
            left, right, total = weight[row[entry]], target[owner[entry]], np.float32(0)
            for column in range(len(left)):
                total += left[column] * right[column]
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
    for entry in range(len(row)):
        if row[entry] < 0:
            continue
        if place[row[entry]] < 0:
            place[row[entry]], touched[count] = count, row[entry]
            for column in range(sums.shape[1]):
                sums[count, column] = 0
            count += 1
        source, target, factor = by[owner[entry]], sums[place[row[entry]]], share[entry]
        for column in range(len(source)):
            target[column] += factor * source[column]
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
    for at, row in enumerate(touched):
        source, target, total = sums[at], weight[row], np.float32(0)
        for column in range(len(source)):
            total += source[column] * source[column]
        squares[row] += total / len(source) * scale * scale
        factor = np.float32(rate * scale / np.sqrt(squares[row] + damping + 1e-30))
        for column in range(len(source)):
            target[column] -= factor * source[column]
        place[row] = -1
