"""External ids, their dense indices, and ragged lists of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import mmh3
import numpy as np
import polars as pl
from numba import njit
from numpy.typing import NDArray

Array = NDArray[Any]


def keys_of(names: Iterable[str]) -> Array:
    """Stable 64-bit keys. Models know ids only by these, so they outlive any one indexing."""
    return np.array([mmh3.hash64(name)[0] for name in names], np.int64)


class Ids:
    """Maps between external ids and indices. An unknown id has index -1."""

    def __init__(self, names: list[str]) -> None:
        self.names = names

    @classmethod
    def distinct(cls, *columns: pl.Series) -> "Ids":
        return cls(
            pl.concat([c.rename("") for c in columns]).drop_nulls().unique().sort().to_list()
        )

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def keys(self) -> Array:
        return keys_of(self.names)

    @cached_property
    def series(self) -> pl.Series:
        return pl.Series(self.names, dtype=pl.String)

    @cached_property
    def _positions(self) -> dict[str | None, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def _by_key(self) -> Array:
        return np.argsort(self.keys)

    def find(self, keys: Array) -> Array:
        if not self.names:
            return np.full(len(keys), -1)
        at = np.searchsorted(self.keys[self._by_key], keys)
        found = self._by_key[np.minimum(at, len(self) - 1)]
        return np.where(self.keys[found] == keys, found, -1)

    def index(self, names: pl.Series | Iterable[str | None]) -> Array:
        if isinstance(names, pl.Series):
            found = names.cast(pl.Enum(self.series), strict=False).to_physical()
            return found.cast(pl.Int32).fill_null(-1).to_numpy(writable=True)
        position = self._positions.get
        return np.array([position(name, -1) for name in names], np.int32)


@dataclass(frozen=True)
class Lists:
    """List i is `values[start[i]:end[i]]`, as indices into `ids`. Lists may overlap."""

    ids: Ids
    values: Array
    start: Array
    end: Array

    @classmethod
    def sized(cls, ids: Ids, values: Array, lengths: Array) -> "Lists":
        end = np.cumsum(lengths, dtype=np.int64)
        return cls(ids, values, end - lengths, end)

    @classmethod
    def single(cls, ids: Ids, values: Array) -> "Lists":
        """One id a list, or none where the value is -1."""
        start = np.arange(len(values))
        return cls(ids, values.astype(np.int32, copy=False), start, start + (values >= 0))

    @classmethod
    def of(cls, names: pl.Series | Sequence[Sequence[str]], ids: Ids | None = None) -> "Lists":
        flat: pl.Series | list[str]
        if isinstance(names, pl.Series):
            lengths = names.list.len().fill_null(0).cast(pl.Int64).to_numpy()
            flat = names.filter(lengths > 0).explode()
            ids = Ids.distinct(flat) if ids is None else ids
        else:
            lengths = np.array([len(row) for row in names], np.int64)
            flat = list(chain.from_iterable(names))
            ids = Ids(list(dict.fromkeys(flat))) if ids is None else ids
        return cls.sized(ids, ids.index(flat), lengths)

    def __len__(self) -> int:
        return len(self.start)

    @property
    def lengths(self) -> Array:
        lengths: Array = self.end - self.start
        return lengths

    def take(self, rows: Array | slice) -> "Lists":
        return Lists(self.ids, self.values, self.start[rows], self.end[rows])

    def latest(self, count: int) -> "Lists":
        return Lists(self.ids, self.values, np.maximum(self.start, self.end - count), self.end)

    def sample(self, count: int) -> "Lists":
        """At most `count` entries of each list, evenly spaced, so the choice needs no seed."""
        positions, _ = entries(self.start, self.end, count)
        return Lists.sized(self.ids, self.values[positions], np.minimum(self.lengths, count))

    def flat(self) -> tuple[Array, Array]:
        """Every entry's value, and the list that it is in."""
        positions, owner = entries(self.start, self.end)
        return self.values[positions], owner

    def to_series(self) -> pl.Series:
        return nested(self.ids.series.gather(self.flat()[0]), self.lengths)


def nested(flat: pl.Series, lengths: Array) -> pl.Series:
    """Cuts a flat column into a column of lists."""
    import pyarrow as pa

    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
    return pl.Series(pa.LargeListArray.from_arrays(offsets, flat.rechunk().to_arrow()))


def entries(start: Array, end: Array, most: int = 1 << 40) -> tuple[Array, Array]:
    """The positions in each range, thinned evenly to `most`, and the range that each is from."""
    return _entries(start, end, most)


@njit(cache=True)
def _entries(start: Array, end: Array, most: int) -> tuple[Array, Array]:
    total = 0
    for row in range(len(start)):
        total += min(end[row] - start[row], most)
    positions, owner = np.empty(total, np.int64), np.empty(total, np.int64)
    filled = 0
    for row in range(len(start)):
        length = end[row] - start[row]
        for step in range(min(length, most)):
            offset = step if length <= most else ((step + 1) * length - 1) // most
            positions[filled], owner[filled] = start[row] + offset, row
            filled += 1
    return positions, owner


@njit(cache=True)
def new_slots(count: int) -> Array:
    """An empty hash table for `count` indices: a kernel's scratch that ignores catalogue size."""
    size = 16
    while size < 2 * count:
        size *= 2
    return np.full(size, -1, np.int32)


@njit(cache=True)
def slot_of(slots: Array, index: int) -> int:
    """The slot that holds `index`, or the empty one where it belongs."""
    mask = len(slots) - 1
    slot = (index * 2654435761 >> 12) & mask
    while slots[slot] != index and slots[slot] != -1:
        slot = (slot + 1) & mask
    return slot
