"""The whole log in memory, able to say what was known of any user or item at any time."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl
from numba import njit

from watchnext.core import columns as c
from watchnext.core.settings import Settings
from watchnext.features import context
from watchnext.features import signals as s
from watchnext.features.attributes import Attributes, Catalog
from watchnext.features.clock import FOREVER, NEVER, clock_at, micros
from watchnext.features.definitions import DECAY_RATES, Priors, popularity
from watchnext.features.exposure import Exposure, slots_in
from watchnext.features.expressions import with_expressions
from watchnext.features.history import History, last
from watchnext.features.ids import Array, Ids, Lists
from watchnext.features.state import Items, Queries

_USER, _ITEM, TIE = "user_index__", "item_index__", "tie__"


class Log:
    """`events`, `items` and `users` are as the lake gives them. `rows` are the impressions."""

    def __init__(
        self,
        events: pl.DataFrame,
        items: pl.DataFrame,
        users: pl.DataFrame,
        settings: Settings,
        asked: pl.DataFrame | None = None,
        exposure: Exposure | None = None,
        clock: Callable[[Array], Array] | None = None,
    ) -> None:
        """`asked` names further users and items, which then have an index and no past.

        A partition of a longer log is given the `exposure` and the `clock` of the whole.
        """
        frames = [events, items, users] + ([] if asked is None else [asked])

        def ids(*names: str) -> Ids:
            return Ids.distinct(*(f[name] for f in frames for name in names if name in f.columns))

        self.objectives, self.limits, self._settings = settings.logged, settings.features, settings
        self.kinds = s.kinds_for(self.objectives)
        self.catalog = Catalog(ids(c.ITEM, c.CONTEXT_ITEM), items)
        self.users = Attributes(ids(c.USER), users, c.USER)
        self._searches = s.search_tokens(events)

        self.rows = impressions(events, self.users.ids, self.catalog.ids)
        self.user, self.item = (self.rows[name].to_numpy(writable=True) for name in (_USER, _ITEM))
        self.time = micros(self.rows[c.TIME])
        self._clock = clock or partial(clock_at, self.time)
        self.watched = self.rows.select(s.is_watch(events.columns)).to_series().to_numpy()

        rows = self.rows
        if c.CLICK in rows.columns:
            exposure = exposure or Exposure.fit(
                slots_in(rows), len(self.catalog.ids), [(rows, self.item)]
            )
            rows = rows.with_columns(pl.Series(s.EXPECTED, exposure.expected_clicks(rows)))
        found = s.signals(rows, self.objectives, (_USER, _ITEM, TIE))
        found = found.sort(s.KIND, c.TIME, TIE, maintain_order=True)
        user, item, kind, amount = (found[n].to_numpy() for n in (_USER, _ITEM, s.KIND, s.AMOUNT))
        time, people, videos = micros(found[c.TIME]), self.users.ids, self.catalog.ids
        self.by_user = History.build(
            videos, self.kinds, len(people), user, kind, time, item, amount
        )
        self.by_item = History.build(
            people, self.kinds, len(videos), item, kind, time, user, amount
        )
        self._watch_times = time[kind == self.kinds.index(s.WATCH)]
        latest = max(time.max(initial=0), micros(self._searches[c.TIME]).max(initial=0))
        self.end = int(latest) + 1
        """The first moment at which the whole log is in the past."""

    @cached_property
    def page_time(self) -> Array:
        """When each row's page was made. Its features see nothing from then on."""
        if c.REQUEST not in self.rows.columns:
            return self.time
        first = pl.col(c.TIME).min().over(c.REQUEST, _USER)
        made = pl.when(pl.col(c.REQUEST).is_null()).then(c.TIME).otherwise(first)
        return micros(self.rows.select(made).to_series())

    @cached_property
    def searches(self) -> History:
        tokens, count = Ids.distinct(self._searches[s.TOKEN]), len(self._searches)
        return History.build(
            tokens,
            (s.SEARCH,),
            len(self.users.ids),
            self.users.ids.index(self._searches[c.USER]),
            np.zeros(count, np.int8),
            micros(self._searches[c.TIME]),
            tokens.index(self._searches[s.TOKEN]),
            np.ones(count, np.float32),
        )

    def between(self, start: int, end: int) -> Array:
        """The rows from `start` up to, and not including, `end`."""
        return np.arange(*np.searchsorted(self.time, [start, end]))

    def priors(self, until: int) -> Priors:
        snapshot = self.snapshot(until)
        counts, amounts = snapshot.counts.sum(0, np.float64), snapshot.amounts.sum(0, np.float64)
        rates, means = counts / max(counts[:2].max(), 1), amounts / np.maximum(counts, 1)
        return {k: (float(r), float(m)) for k, r, m in zip(self.kinds, rates, means, strict=True)}

    def queries_at(self, rows: Array) -> Queries:
        """The requests that led to these impressions."""
        given = {name: part.take(rows) for name, part in self._contexts.items()}
        return replace(self.queries(self.user[rows], self.page_time[rows]), **given)

    @cached_property
    def _contexts(self) -> dict[str, Any]:
        return contexts(context.sometimes_absent(self.rows, self._settings), self.catalog.ids)

    @cached_property
    def outcomes(self) -> pl.DataFrame:
        """`rows`, with a column for each objective that is an expression."""
        return with_expressions(self.rows, self.catalog, self._settings)

    def queries(self, user: Array, time: Array) -> Queries:
        """Requests with no context. `user` holds indices."""
        nothing = Lists.single(self.catalog.ids, np.full(len(user), -1))
        start, end = self.by_user.before(user, time)
        row, limit = self.users.rows(user, time), self.limits.history_length
        return Queries(
            user=Lists.single(self.users.ids, user),
            time=time,
            history=self.by_user,
            start=np.maximum(start, end - limit),
            end=end,
            watched=self.by_user.lists(s.WATCH, start, end),
            searches=self.searches.lists(s.SEARCH, *self.searches.before(user, time)).latest(limit),
            traits=self.users.traits.take(row),
            numbers=self.users.numbers.take(row),
            context=nothing,
            device=nothing,
            context_item=nothing,
        )

    def snapshot(self, time: int) -> Items:
        count = len(self.catalog.ids)
        items = self.items(np.arange(count, dtype=np.int32), np.full(count, time))
        return replace(items, as_of=min(time, items.as_of))

    def items(self, item: Array, time: Array) -> Items:
        history, watch = self.by_item, self.kinds.index(s.WATCH)
        start, end = history.before(item, time)
        first = last(history.time, start, np.minimum(start + 1, end), FOREVER)
        clock = self._clock(time)
        ticks, decayed, first_watch = self._decayed
        stop = first_watch[item] + end[:, watch] - start[:, watch]
        everyone = (np.zeros(len(time), np.int64), np.searchsorted(self._watch_times, time))
        all_ticks, all_decayed = self._decayed_traffic
        return Items(
            catalog=self.catalog,
            kinds=self.kinds,
            engaged_users=self.limits.engaged_users,
            index=item,
            row=self.catalog.rows(item, time),
            clock=clock,
            first_seen=first.min(axis=1),
            counts=(end - start).astype(np.float32),
            amounts=last(history.running_amount, start, end, 0),
            last_watched=last(ticks, first_watch[item], stop, NEVER),
            decayed=last(decayed, first_watch[item], stop, 0),
            traffic=popularity(
                last(all_decayed, *everyone, 0), last(all_ticks, *everyone, NEVER), clock
            ).astype(np.float32),
            watchers=history.lists(s.WATCH, start, end),
            likers=history.lists(s.LIKED, start, end),
        )

    @cached_property
    def _decayed(self) -> tuple[Array, Array, Array]:
        """Each item's watches in a run: their clock, the decayed count after each, the offsets."""
        history, count = self.by_item, len(self.catalog.ids)
        watches = history.lists(s.WATCH, *history.before(np.arange(count), np.full(count, FOREVER)))
        times = Lists(watches.ids, history.time, watches.start, watches.end).flat()[0]
        ticks, offsets = self._clock(times), np.append(0, np.cumsum(watches.lengths))
        return ticks, _decay(offsets, ticks, DECAY_RATES), offsets

    @cached_property
    def _decayed_traffic(self) -> tuple[Array, Array]:
        ticks = self._clock(self._watch_times)
        return ticks, _decay(np.array([0, len(ticks)]), ticks, DECAY_RATES)


def impressions(events: pl.DataFrame, users: Ids, items: Ids) -> pl.DataFrame:
    """The rows that name an item, with their indices, in the log's order."""
    rows = events.filter(pl.col(c.ITEM).is_not_null())
    user, item = users.index(rows[c.USER]), items.index(rows[c.ITEM])
    # Events of one moment are ordered by a hash, since ids and file order can carry signal.
    tie = (users.keys[user] ^ items.keys[item]) * 0x2545F4914F6CDD1D
    rows = rows.hstack(pl.DataFrame({_USER: user, _ITEM: item, TIE: tie}))
    return rows.sort(c.TIME, TIE, maintain_order=True)


def contexts(frame: pl.DataFrame, items: Ids) -> dict[str, Any]:
    """The fields of `Queries` that these rows' context columns fill."""
    found: dict[str, Any] = {}
    if (numbers := context.numbers_in(frame)) is not None:
        found["context_numbers"] = numbers
    if named := context.tokens(frame.columns):
        # Contexts are few, so each is spelt out once.
        columns = frame.select(sorted({name for one in named for name in one.meta.root_names()}))
        kinds = columns.unique(maintain_order=True)
        numbered = kinds.with_row_index(TIE)
        kind = columns.join(numbered, on=kinds.columns, nulls_equal=True, maintain_order="left")[
            TIE
        ]
        spelt = Lists.of(kinds.select(pl.concat_list(named).list.drop_nulls()).to_series())
        found["context"] = spelt.take(kind.to_numpy())
    if c.DEVICE in frame.columns:
        devices = Ids.distinct(frame[c.DEVICE])
        found["device"] = Lists.single(devices, devices.index(frame[c.DEVICE]))
    if c.CONTEXT_ITEM in frame.columns:
        found["context_item"] = Lists.single(items, items.index(frame[c.CONTEXT_ITEM]))
    return found


@njit(cache=True)
def _decay(offsets: Array, ticks: Array, rates: Array) -> Array:
    decayed = np.empty((len(ticks), len(rates)), np.float32)
    for run in range(len(offsets) - 1):
        for column, rate in enumerate(rates):
            total = 0.0
            for entry in range(offsets[run], offsets[run + 1]):
                if entry > offsets[run]:
                    total *= np.exp(-rate * (ticks[entry] - ticks[entry - 1]))
                total += 1
                decayed[entry, column] = total
    return decayed
