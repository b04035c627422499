"""What a plug-in is given. It is all read from `Queries`, which holds nothing but the past."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from watchnext.core import columns as c
from watchnext.core.errors import PluginError
from watchnext.core.settings import Settings
from watchnext.features import signals as s
from watchnext.features.attributes import Catalog, Features
from watchnext.features.clock import SECOND
from watchnext.features.ids import Array, Lists, entries
from watchnext.features.state import Queries

REQUEST, PLACE, SECONDS_AGO, VALUE = "request", "place", "seconds_ago", "value"
USER = "user."


class Requests:
    """A batch of requests. `requests[NAME]` is a Polars Series with a value for each."""

    def __init__(self, queries: Queries, catalog: Catalog, settings: Settings) -> None:
        self._queries, self._catalog, self._settings = queries, catalog, settings
        self._request = np.arange(len(queries))

    def __len__(self) -> int:
        return len(self._request)

    @property
    def columns(self) -> list[str]:
        """And `user.NAME`, for each attribute of users."""
        own = self._settings.features.context
        return [REQUEST, c.USER, c.TIME, *c.CONTEXT, c.CONTEXT_ITEM, *own]

    def __getitem__(self, name: str) -> pl.Series:
        if name not in self.columns and not name.startswith(USER):
            raise _no_column(name, [*self.columns, f"{USER}NAME"])
        return self._column(name).alias(name)

    def frame(self, *names: str) -> pl.DataFrame:
        """`request` and these columns."""
        return pl.DataFrame([self[name] for name in dict.fromkeys((REQUEST, *names))])

    def history(self, *names: str, of: str = s.WATCH) -> pl.DataFrame:
        """A row for each earlier event of each request's user, oldest first.

        It has `request` and the columns named: `item_id`, `timestamp`, `seconds_ago`, `value` or
        attributes of the video. `of` is `watch`, `impression`, `liked`, `disliked` or an objective.
        """
        queries, history = self._queries, self._queries.history
        kinds = {kind: kind for kind in s.BASE_KINDS} | {
            name: s.WATCH if name == c.CLICK else s.kind_of(name) for name in self._settings.logged
        }
        if of not in kinds:
            raise PluginError(f"histories have no {of!r}. They have: {', '.join(kinds)}.")
        at = owner = np.empty(0, np.int64)
        if kinds[of] in history.kinds:  # A model may outlive an objective of its workspace.
            events = queries.recent(kinds[of])
            at, owner = entries(events.start, events.end)
        time, now = history.time[at], queries.time[owner]
        own = {
            REQUEST: lambda: pl.Series(owner),
            c.TIME: lambda: _times(time),
            SECONDS_AGO: lambda: pl.Series((now - time) / SECOND),
            # An impression's amount is an estimate, which serving makes more roughly.
            VALUE: lambda: pl.Series(np.where(of == s.IMPRESSION, 1.0, history.amount[at])),
        }
        if unknown := set(names) - {*own, *attribute_names(self._catalog)}:
            raise _no_column(min(unknown), [*own, *attribute_names(self._catalog)])
        return pl.DataFrame(
            {
                n: own[n]() if n in own else attribute(self._catalog, n, history.value[at], now)
                for n in (REQUEST, *names)
            }
        )

    def past(self, aggregate: pl.Expr, of: str = s.WATCH, same: str | None = None) -> pl.Series:
        """For each row, an aggregate of its request's `history`, such as `pl.len()`.

        With `same`, only of the videos that have the same value of that attribute as the row's.
        """
        keys = [REQUEST, same] if same else [REQUEST]
        history = self.history(*keys, *aggregate.meta.root_names(), of=of)
        aggregate = aggregate.alias("past__")
        groups = history.group_by(keys).agg(aggregate, any__=True)
        found = self.frame(*keys).join(groups, on=keys, how="left", maintain_order="left")
        of_nothing = history.clear().select(aggregate).item()
        if of_nothing is None:
            return found["past__"]
        return found.select(
            pl.when("any__").then("past__").otherwise(pl.lit(of_nothing))
        ).to_series()

    def _column(self, name: str) -> pl.Series:
        queries, request = self._queries, self._request
        if name == REQUEST:
            return pl.Series(request)
        if name == c.TIME:
            return _times(queries.time[request])
        if name in (c.USER, c.CONTEXT_ITEM):
            found = _only(queries.user if name == c.USER else queries.context_item)
        elif self._settings.features.context.get(name) == "numeric":
            found = _number(queries.context_numbers, name, len(queries))
        elif not name.startswith(USER):
            found = _only(queries.context, f"{name}=")
        elif (name := name.removeprefix(USER)) in queries.numbers.names:
            found = _number(queries.numbers, name, len(queries))
        else:
            found = _only(queries.traits, f"{name}=")
        return _gather(found, request)


class Pairs(Requests):
    """A batch of requests, each with videos. `pairs[NAME]` has a value for each pair."""

    def __init__(
        self,
        queries: Queries,
        catalog: Catalog,
        settings: Settings,
        query: Array,
        item: Array,
        given: Mapping[str, Array] | None = None,
    ) -> None:
        super().__init__(queries, catalog, settings)
        self._request, self._item, self._given = query, item, given or {}

    @property
    def columns(self) -> list[str]:
        return list(
            dict.fromkeys([*super().columns, *attribute_names(self._catalog), *self._given])
        )

    def _column(self, name: str) -> pl.Series:
        if name in self._given:
            return pl.Series(self._given[name])
        if name in super().columns or name.startswith(USER):
            return super()._column(name)
        return attribute(self._catalog, name, self._item, self._queries.time[self._request])


def per_pair(pairs: Pairs, result: Any) -> pl.Series:
    """What a plug-in returned, as one number for each pair."""
    if isinstance(result, pl.Expr):
        frame = pairs.frame(*result.meta.root_names())
        result = frame.with_columns(result.alias("result__"))["result__"]
    if isinstance(result, pl.DataFrame) and result.width == 1:
        result = result.to_series()
    if isinstance(result, list) or (isinstance(result, np.ndarray) and result.ndim == 1):
        result = pl.Series(result, strict=False)
    if not isinstance(result, pl.Series) or len(result) != len(pairs):
        size = f" of shape {result.shape}" if hasattr(result, "shape") else ""
        raise PluginError(
            f"it gave a {type(result).__name__}{size} for {len(pairs):,} pairs. Return a Polars "
            "expression, or a Series or array with one value for each pair."
        )
    if not (result.dtype.is_numeric() or result.dtype in (pl.Boolean, pl.Null)):
        raise PluginError(f"it gave values of type {result.dtype}. Return numbers or flags.")
    return result.cast(pl.Float64)


def attribute_names(catalog: Catalog) -> list[str]:
    return [name for name in catalog.frame.columns if name != c.VALID_FROM]


def attribute(catalog: Catalog, name: str, item: Array, time: Array) -> pl.Series:
    """As it stood at each time. A video that the catalogue lacks has none."""
    if name == c.ITEM:
        return _gather(catalog.ids.series, item)
    found = _gather(catalog.frame[name], catalog.rows(item, time))
    if name not in (edited := catalog.edited):
        return found
    ids = attribute(catalog, c.ITEM, item, time)
    rows = pl.DataFrame([ids.alias(c.ITEM), found])
    return rows.update(edited.select(c.ITEM, name), on=c.ITEM, maintain_order="left")[name]


def _gather(column: pl.Series, index: Array) -> pl.Series:
    """Indexing, unlike `Series.gather`, starts no query, which costs more than the work."""
    at, unknown = pl.Series(index.astype(np.uint32)), np.flatnonzero(index < 0)
    return column[at.scatter(unknown, None) if len(unknown) else at]


def _only(lists: Lists, prefix: str = "") -> pl.Series:
    """Each list's one entry that starts with `prefix`, without it."""
    (values, owner), index = lists.flat(), np.full(len(lists), -1)
    if not len(values):
        return pl.Series(dtype=pl.String).clear(len(lists))
    names = _gather(lists.ids.series, values)
    if not prefix:
        index[owner] = np.arange(len(owner))
        return _gather(names, index)
    wanted = np.flatnonzero(names.str.starts_with(prefix).to_numpy())
    index[owner[wanted]] = wanted
    return _gather(names, index).str.strip_prefix(prefix)


def _number(numbers: Features | None, name: str, count: int) -> pl.Series:
    values = numbers[name] if numbers and name in numbers.names else np.full(count, np.nan)
    return pl.Series(values, dtype=pl.Float64).fill_nan(None)


def _times(micros: Array) -> pl.Series:
    return pl.Series(micros, dtype=pl.Int64).cast(pl.Datetime("us", "UTC"))


def _no_column(name: str, known: list[str]) -> PluginError:
    return PluginError(f"there is no column {name!r}. There are: {', '.join(known)}.")
