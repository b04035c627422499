"""The rows that Feast holds for each user and item, and the way back from them to features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from watchnext.core import columns as c
from watchnext.features import signals as s
from watchnext.features.attributes import Catalog, Features
from watchnext.features.clock import FOREVER, NEVER
from watchnext.features.context import Values, numbers_of
from watchnext.features.definitions import HALF_LIVES, popularity
from watchnext.features.history import History, last
from watchnext.features.ids import Array, Ids, Lists, entries, nested
from watchnext.features.log import Log
from watchnext.features.state import Items, Queries

# How many of a user's watches are remembered in order not to recommend them again.
WATCHED_LIMIT = 20_000
CHANGED_AT = "changed_at"
USER_LISTS: dict[str, type] = {
    "watched_item_ids": str,  # oldest first
    "watched_at": int,  # this and the next cover the last `history_length` of them
    "watched_channel_ids": str,
    "signal_kinds": str,
    "signal_item_ids": str,
    "signal_times": int,
    "signal_amounts": float,
    "search_tokens": str,
    "search_times": int,
    "traits": str,
    "numbers": float,
}
DECAYED = tuple(f"decayed_watches_{name}" for name in HALF_LIVES)
# The catalogue's own columns ride along under this prefix, clear of the features' names.
ATTRIBUTE = "attribute."

UserRow = Mapping[str, Any]


@dataclass(frozen=True)
class Layout:
    """What is needed to read the rows of one refresh."""

    kinds: tuple[str, ...]
    user_numbers: tuple[str, ...]
    engaged_users: int
    clock: int
    end: int


@dataclass(frozen=True)
class Context:
    """Where and when one user asks."""

    user_id: str | None
    time: int
    device: str | None = None
    surface: str | None = None
    region: str | None = None
    context_item_id: str | None = None
    own: Values = field(default_factory=dict)


def user_rows(log: Log) -> pl.DataFrame:
    count, history = len(log.users.ids), log.by_user
    everyone = np.arange(count, dtype=np.int32)
    users, videos = log.queries(everyone, np.full(count, FOREVER)), log.catalog.ids.series
    watches = users.recent(s.WATCH)
    at, _ = entries(watches.start, watches.end)
    channels = log.catalog.frame.get_column(c.CHANNEL, default=None)
    channels = videos.clear(len(videos)) if channels is None else channels
    others = [k for k, kind in enumerate(log.kinds) if kind != s.WATCH]
    start, end = users.start[:, others], users.end[:, others]
    signal, owner = entries(start.ravel(), end.ravel())
    kinds, sizes = pl.Series([log.kinds[k] for k in others]), (end - start).sum(axis=1)
    searches, numbers = users.searches, users.numbers.values
    changed = np.maximum.reduce(
        [
            last(history.time, users.start, users.end, NEVER).max(axis=1),
            last(log.searches.time, searches.start, searches.end, NEVER),
            np.where(log.users.previous[:count] >= 0, log.users.valid_from[:count] - 1, NEVER),
        ]
    )
    return pl.DataFrame(
        {
            c.USER: log.users.ids.series,
            CHANGED_AT: _just_after(changed),
            "watched_item_ids": users.watched.latest(WATCHED_LIMIT).to_series(),
            "watched_at": nested(pl.Series(history.time[at]), watches.lengths),
            "watched_channel_ids": nested(
                channels.fill_null("").gather(history.value[at]), watches.lengths
            ),
            "signal_kinds": nested(kinds.gather(owner % len(others)), sizes),
            "signal_item_ids": nested(videos.gather(history.value[signal]), sizes),
            "signal_times": nested(pl.Series(history.time[signal]), sizes),
            "signal_amounts": nested(pl.Series(history.amount[signal], dtype=pl.Float64), sizes),
            "search_tokens": searches.to_series(),
            "search_times": nested(
                pl.Series(log.searches.time[entries(searches.start, searches.end)[0]]),
                searches.lengths,
            ),
            "traits": users.traits.to_series(),
            "numbers": nested(
                pl.Series(numbers.ravel(), dtype=pl.Float64), np.full(count, numbers.shape[1])
            ),
        }
    )


def item_rows(log: Log) -> tuple[pl.DataFrame, Layout]:
    items, catalog = log.snapshot(FOREVER), log.catalog
    count, history = len(items), log.by_item
    changed = np.maximum(
        last(history.time, *history.before(items.index, np.full(count, FOREVER)), NEVER).max(1),
        np.where(catalog.previous[:count] >= 0, catalog.valid_from[:count] - 1, NEVER),
    )
    frame = pl.DataFrame(
        {
            c.ITEM: catalog.ids.series,
            CHANGED_AT: _just_after(changed),
            c.CHANNEL: catalog.channels.take(items.row).to_series().list.first().fill_null(""),
            "published": catalog.published[:count],
            "first_seen": items.first_seen,
            "last_watched": items.last_watched,
            **dict(zip(DECAYED, items.decayed.T, strict=True)),
            **{f"{kind}_count": items.counts[:, k] for k, kind in enumerate(log.kinds)},
            **{f"{kind}_amount": items.amounts[:, k] for k, kind in enumerate(log.kinds)},
            "watched_by": items.engaged(s.WATCH).to_series(),
            "liked_by": items.engaged(s.LIKED).to_series(),
        }
    ).hstack(catalog.frame.head(count).drop(c.VALID_FROM).select(pl.all().name.prefix(ATTRIBUTE)))
    clock = int(items.clock.max(initial=0))
    return frame, Layout(log.kinds, log.users.numbers.names, items.engaged_users, clock, log.end)


def items_from(rows: pl.DataFrame, layout: Layout, ids: Ids | None = None) -> Items:
    """The snapshot that the request path works from."""
    attributes = rows.select(pl.selectors.starts_with(ATTRIBUTE))
    attributes = attributes.rename(lambda name: name.removeprefix(ATTRIBUTE))
    index = np.arange(len(rows), dtype=np.int32)

    def matrix(names: Sequence[str]) -> Array:
        return rows.select(names).to_numpy(order="c", writable=True)

    decayed, last_watched = matrix(DECAYED), rows["last_watched"].to_numpy()
    clock = np.full(len(rows), layout.clock)
    traffic = popularity(decayed, last_watched, clock).sum(axis=0).astype(np.float32)
    return Items(
        catalog=Catalog(ids or Ids(rows[c.ITEM].to_list()), attributes),
        kinds=layout.kinds,
        engaged_users=layout.engaged_users,
        index=index,
        row=index,
        clock=clock,
        first_seen=rows["first_seen"].to_numpy(),
        counts=matrix([f"{kind}_count" for kind in layout.kinds]),
        amounts=matrix([f"{kind}_amount" for kind in layout.kinds]),
        last_watched=last_watched,
        decayed=decayed,
        traffic=np.broadcast_to(traffic, decayed.shape),
        watchers=Lists.of(rows["watched_by"]),
        likers=Lists.of(rows["liked_by"]),
    )


def queries_from(
    rows: Sequence[UserRow], contexts: Sequence[Context], items: Ids, layout: Layout, limit: int
) -> Queries:
    """An unknown user's row is empty. `limit` is the model's `history_length`."""
    count = len(rows)
    now = np.array([context.time for context in contexts], np.int64)

    def column(name: str) -> list[Sequence[Any]]:
        return [row.get(name) or () for row in rows]

    def flat(name: str) -> list[Any]:
        return list(chain.from_iterable(column(name)))

    watched, signals = Lists.of(column("watched_item_ids"), items), column("signal_item_ids")
    # Watches past the cap keep no time: they only stop a video from being recommended again.
    watched_at = np.zeros(len(watched.values), np.int64)
    timed = np.array([len(times) for times in column("watched_at")], np.int64)
    watched_at[entries(watched.end - timed, watched.end)[0]] = flat("watched_at")
    codes = {kind: k for k, kind in enumerate(layout.kinds)}
    kind = np.array(
        [codes[s.WATCH]] * len(watched_at) + [codes.get(k, -1) for k in flat("signal_kinds")],
        np.int64,
    )
    sizes = [*watched.lengths.tolist(), *map(len, signals)]
    parts = (
        np.repeat(np.arange(2 * count) % max(count, 1), sizes),
        kind,
        np.append(watched_at, np.array(flat("signal_times"), np.int64)),
        np.append(watched.values, items.index(chain.from_iterable(signals))),
        np.array([1.0] * len(watched_at) + flat("signal_amounts"), np.float32),
    )
    history = History.build(items, layout.kinds, count, *(part[kind >= 0] for part in parts))
    start, end = history.before(np.arange(count), now)
    searches = [
        [token for token, time in zip(tokens, times, strict=True) if time < context.time][-limit:]
        for tokens, times, context in zip(
            column("search_tokens"), column("search_times"), contexts, strict=True
        )
    ]
    width = len(layout.user_numbers)
    numbers = [row if len(row) == width else [np.nan] * width for row in column("numbers")]
    named = [[*((name, getattr(x, name)) for name in c.CONTEXT), *x.own.items()] for x in contexts]
    return Queries(
        user=Lists.of([[x.user_id] if x.user_id is not None else [] for x in contexts]),
        time=now,
        history=history,
        start=np.maximum(start, end - limit),
        end=end,
        watched=history.lists(s.WATCH, start, end),
        searches=Lists.of(searches),
        traits=Lists.of(column("traits")),
        numbers=Features(layout.user_numbers, np.array(numbers, np.float32).reshape(count, width)),
        context=Lists.of([[f"{n}={v}" for n, v in row if isinstance(v, str)] for row in named]),
        device=Lists.of([[x.device] if x.device is not None else [] for x in contexts]),
        context_item=Lists.single(items, items.index(x.context_item_id for x in contexts)),
        context_numbers=numbers_of([x.own for x in contexts]),
    )


def _just_after(times: Array) -> pl.Series:
    # Feast joins a value stamped exactly at a row's time, which would hand an event its own label.
    return pl.Series(np.where(times > NEVER, times + 1, 0)).cast(pl.Datetime("us", "UTC"))
