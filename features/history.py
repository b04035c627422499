"""Time-sorted events in flat arrays: by user for watch history, by item for engaged users."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numba import njit

from watchnext.features.ids import Array, Ids, Lists


@dataclass(frozen=True)
class History:
    """One list for each owner and kind of event. `value` indexes `ids`, the other party."""

    ids: Ids
    kinds: tuple[str, ...]
    offsets: Array
    time: Array
    value: Array
    amount: Array

    @classmethod
    def build(
        cls,
        ids: Ids,
        kinds: tuple[str, ...],
        owners: int,
        owner: Array,
        kind: Array,
        time: Array,
        value: Array,
        amount: Array,
    ) -> "History":
        """Entries of one list must come in time order, which they keep."""
        key = owner.astype(np.int64) * len(kinds) + kind
        offsets = np.bincount(key + 1, minlength=owners * len(kinds) + 1).cumsum()
        order = _group(key, offsets.copy())
        return cls(ids, kinds, offsets, time[order], value[order], amount[order])

    def before(self, owners: Array, times: Array) -> tuple[Array, Array]:
        """Start and end, each [rows, kinds], of the entries strictly before each time."""
        return _before(self.offsets, self.time, len(self.kinds), owners.astype(np.int64), times)

    def lists(self, kind: str, start: Array, end: Array) -> Lists:
        column = self.kinds.index(kind)
        return Lists(self.ids, self.value, start[:, column].copy(), end[:, column].copy())

    @cached_property
    def running_amount(self) -> Array:
        """Each list's sum of amounts, up to and including each entry."""
        return _running(self.offsets, self.amount)


def last(column: Array, start: Array, end: Array, missing: float) -> Array:
    """The final entry of each range."""
    found = np.full(end.shape + column.shape[1:], missing, column.dtype)
    filled = end > start
    found[filled] = column[end[filled] - 1]
    return found


@njit(cache=True)
def _group(key: Array, cursor: Array) -> Array:
    order = np.empty(len(key), np.int64)
    for position, entry in enumerate(key):
        order[cursor[entry]] = position
        cursor[entry] += 1
    return order


@njit(cache=True)
def _before(
    offsets: Array, time: Array, kinds: int, owners: Array, times: Array
) -> tuple[Array, Array]:
    start = np.zeros((len(owners), kinds), np.int64)
    end = np.zeros((len(owners), kinds), np.int64)
    for row, owner in enumerate(owners):
        for kind in range(kinds if owner >= 0 else 0):
            low, high = offsets[owner * kinds + kind], offsets[owner * kinds + kind + 1]
            start[row, kind] = low
            while low < high:
                middle = (low + high) // 2
                if time[middle] < times[row]:
                    low = middle + 1
                else:
                    high = middle
            end[row, kind] = low
    return start, end


@njit(cache=True)
def _running(offsets: Array, amount: Array) -> Array:
    running = np.empty(len(amount), np.float32)
    for key in range(len(offsets) - 1):
        total = 0.0
        for entry in range(offsets[key], offsets[key + 1]):
            total += amount[entry]
            running[entry] = total
    return running
