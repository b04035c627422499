"""Versioned attributes of items and users, as arrays."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numba import njit

from watchnext.core import columns as c
from watchnext.features.clock import FOREVER, NEVER, micros
from watchnext.features.ids import Array, Ids, Lists
from watchnext.features.signals import words

_OWN_MEANING = {c.USER, c.ITEM, c.VALID_FROM, c.CHANNEL, c.TITLE, c.AVAILABLE}


@dataclass(frozen=True)
class Features:
    """Named numbers, [rows, names]. NaN is missing."""

    names: tuple[str, ...]
    values: Array

    @classmethod
    def join(cls, *parts: "Features") -> "Features":
        names = tuple(name for part in parts for name in part.names)
        return cls(names, np.concatenate([p.values for p in parts], axis=1, dtype=np.float32))

    def __getitem__(self, name: str) -> Array:
        return self.values[:, self.names.index(name)]

    def take(self, rows: Array | slice) -> "Features":
        return Features(self.names, self.values[rows])


class Attributes:
    """Row i is the current version of id i. Earlier versions follow, linked by `previous`."""

    def __init__(self, ids: Ids, versions: pl.DataFrame, key: str) -> None:
        if c.VALID_FROM not in versions.columns:
            versions = versions.with_columns(pl.lit(None, pl.Datetime("us")).alias(c.VALID_FROM))
        versions = versions.sort(key, c.VALID_FROM)
        owner = ids.index(versions[key])
        current = np.append(owner[1:] != owner[:-1], True)[: len(owner)]
        row = np.where(current, owner, len(ids) + np.cumsum(~current) - 1)
        self.ids = ids
        self.frame = pl.concat(
            [
                ids.series.to_frame(key).join(
                    versions.filter(current), on=key, how="left", maintain_order="left"
                ),
                versions.filter(~current).select(key, pl.exclude(key)),
            ]
        )
        self.valid_from = micros(self.frame[c.VALID_FROM])
        self.listed = np.zeros(len(self.frame), bool)
        self.listed[row] = True
        self.previous = np.full(len(self.frame), -1, np.int32)
        self.previous[row[1:][~current[:-1]]] = row[:-1][~current[:-1]]

    def rows(self, indices: Array, times: Array) -> Array:
        """The version in force at each time. The first one known also covers earlier times."""
        return _rows(self.previous, self.valid_from, indices.astype(np.int32), times)

    def _columns(self, numeric: bool) -> list[str]:
        return [
            name
            for name, kind in self.frame.schema.items()
            if name not in _OWN_MEANING and (kind.is_numeric() if numeric else kind == pl.String)
        ]

    @cached_property
    def numbers(self) -> Features:
        names = self._columns(numeric=True)
        values = self.frame.select(pl.col(names).cast(pl.Float32)).to_numpy(order="c")
        return Features(tuple(names), values.reshape(len(self.frame), len(names)).astype("f4"))

    @cached_property
    def traits(self) -> Lists:
        """Categorical values as `name=value`, and the words of a title."""
        parts = [pl.lit(f"{name}=") + pl.col(name) for name in self._columns(numeric=False)]
        if c.TITLE in self.frame.columns:
            parts.append(words(pl.col(c.TITLE).fill_null("")))
        if not parts:
            return self._lists(None)
        return Lists.of(self.frame.select(pl.concat_list(parts).list.drop_nulls()).to_series())

    def _lists(self, column: str | None) -> Lists:
        if column is None or column not in self.frame.columns:
            return Lists.single(Ids([]), np.full(len(self.frame), -1))
        return Lists.of(self.frame.select(pl.concat_list(column).list.drop_nulls()).to_series())


class Catalog(Attributes):
    def __init__(self, ids: Ids, versions: pl.DataFrame) -> None:
        super().__init__(ids, versions, c.ITEM)
        self.edited = pl.DataFrame()
        """In a service, the rows that have been posted since `frame` was made."""

    @cached_property
    def identity(self) -> Lists:
        return Lists.single(self.ids, self.ids.index(self.frame[c.ITEM]))

    @cached_property
    def channels(self) -> Lists:
        return self._lists(c.CHANNEL)

    @cached_property
    def tags(self) -> Lists:
        return self._lists(c.TAGS)

    @cached_property
    def published(self) -> Array:
        if c.PUBLISHED not in self.frame.columns:
            return np.full(len(self.frame), NEVER)
        return micros(self.frame[c.PUBLISHED])

    @cached_property
    def open_from(self) -> Array:
        """When each version may first be recommended."""
        if c.AVAILABLE not in self.frame.columns:
            return self.published
        return np.where(self.frame[c.AVAILABLE].fill_null(True), self.published, FOREVER)

    @cached_property
    def embedding(self) -> Array:
        """Content vectors at unit length, [rows, width]; zero where there is none."""
        if c.EMBEDDING not in self.frame.columns:
            return np.zeros((len(self.frame), 0), np.float32)
        lengths = self.frame[c.EMBEDDING].list.len().fill_null(0).to_numpy()
        vectors = np.zeros((len(lengths), lengths.max(initial=0)), np.float32)
        if vectors.size:
            given = lengths == vectors.shape[1]
            flat = self.frame[c.EMBEDDING].filter(given).explode().to_numpy()
            vectors[given] = np.nan_to_num(flat.reshape(-1, vectors.shape[1]))
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors


@njit(cache=True)
def version_at(previous: Array, valid_from: Array, row: int, time: int) -> int:
    while row >= 0 and previous[row] >= 0 and valid_from[row] > time:
        row = previous[row]
    return row


@njit(cache=True)
def _rows(previous: Array, valid_from: Array, indices: Array, times: Array) -> Array:
    rows = np.empty(len(indices), np.int32)
    for position, index in enumerate(indices):
        rows[position] = version_at(previous, valid_from, index, times[position])
    return rows
