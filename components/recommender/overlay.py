"""Lays the inbox's changes over Feast's rows, for what has happened since the last ingest."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from watchnext.components.data.inbox import RECEIVED, Change
from watchnext.core import columns as c
from watchnext.features import signals as s
from watchnext.features.clock import FOREVER, NEVER
from watchnext.features.definitions import popularity
from watchnext.features.rows import ATTRIBUTE, DECAYED, USER_LISTS, Layout, UserRow

_ENGAGED = {"watched_by": s.WATCH, "liked_by": s.LIKED}


def changed_user(row: UserRow, changes: Sequence[Change], impression_amount: float) -> UserRow:
    """Changes that the row already has do nothing, since an ingest may have just rewritten it."""
    if not changes:
        return row
    old = {name: list(row.get(name) or ()) for name in USER_LISTS}
    untimed = len(old["watched_item_ids"]) - len(old["watched_at"])
    watches = dict.fromkeys(zip(old["watched_at"], old["watched_item_ids"][untimed:], strict=True))
    searches = dict.fromkeys(zip(old["search_times"], old["search_tokens"], strict=True))
    keys = zip(old["signal_times"], old["signal_kinds"], old["signal_item_ids"], strict=True)
    others = dict(zip(keys, old["signal_amounts"], strict=True))
    for kind, item, time, amount, sign in changes:
        if kind in (s.WATCH, s.SEARCH):
            entries = watches if kind == s.WATCH else searches
            entries.setdefault((time, item)) if sign > 0 else entries.pop((time, item), None)
        elif sign > 0:
            others.setdefault(
                (time, kind, item), impression_amount if kind == s.IMPRESSION else amount
            )
        else:
            others.pop((time, kind, item), None)
    watched_at, watched = _columns(list(watches), 2)
    search_times, tokens = _columns(list(searches), 2)
    times, kinds, items, amounts = _columns([(*key, value) for key, value in others.items()], 4)
    return {
        **old,
        "watched_item_ids": [*old["watched_item_ids"][:untimed], *watched],
        "watched_at": watched_at,
        "search_tokens": tokens,
        "search_times": search_times,
        "signal_kinds": kinds,
        "signal_item_ids": items,
        "signal_times": times,
        "signal_amounts": amounts,
    }


def _columns(entries: list[tuple[object, ...]], width: int) -> list[tuple[object, ...]]:
    """In time order. Entries of one moment keep the order that they had."""
    entries.sort(key=lambda entry: entry[0])  # type: ignore[arg-type, return-value]
    return list(zip(*entries, strict=True)) or [()] * width


def blank_items(item_ids: pl.Series, like: pl.DataFrame) -> pl.DataFrame:
    """Rows for videos that nobody has met."""
    numbers = pl.selectors.float() - pl.selectors.starts_with(ATTRIBUTE)
    return like.clear(len(item_ids)).with_columns(
        item_ids.alias(c.ITEM),
        item_ids.alias(ATTRIBUTE + c.ITEM),
        numbers.fill_null(0),
        pl.col("first_seen").fill_null(FOREVER),
        pl.col("last_watched").fill_null(NEVER),
        pl.col(*_ENGAGED).fill_null([]),
    )


def with_attributes(rows: pl.DataFrame, posted: pl.DataFrame) -> pl.DataFrame:
    """A column that a post leaves out keeps its value. A new video's age starts at its post."""
    if posted.is_empty():
        return rows
    latest = posted.group_by(c.ITEM).agg(pl.all().last(ignore_nulls=True).name.prefix("new."))
    names = [name for name in posted.columns if name not in (c.ITEM, RECEIVED)]

    def value(name: str) -> pl.Expr:
        old, new = ATTRIBUTE + name, pl.col(f"new.{name}")
        if old not in rows:
            return new.alias(old)
        return pl.coalesce(new.cast(rows.schema[old], strict=False), old).alias(old)

    joined = rows.join(latest, on=c.ITEM, how="left", maintain_order="left")
    first_seen = pl.min_horizontal("first_seen", f"new.{RECEIVED}")
    return joined.with_columns(first_seen, *map(value, names)).drop(latest.columns[1:])


def with_activity(
    rows: pl.DataFrame, changes: pl.DataFrame, layout: Layout, impression_amount: float
) -> pl.DataFrame:
    """Live watches count as of the snapshot's clock, which only an ingest moves."""
    if changes.is_empty():
        return rows
    kind, sign = pl.col(s.KIND), pl.col("sign")
    amount = pl.when(kind == s.IMPRESSION).then(impression_amount).otherwise(s.AMOUNT)
    changes = changes.with_columns(amount=amount * sign)
    # An entry that only moved in time is taken back and added again, and is no new user.
    arrived = (sign > 0) & (sign.sum().over(c.ITEM, c.USER, s.KIND) > 0)
    totals = (
        changes.with_columns(arrived=arrived)
        .group_by(c.ITEM)
        .agg(
            pl.min(c.TIME).alias("first_seen"),
            *(sign.filter(kind == k).sum().alias(f"{k}_count") for k in layout.kinds),
            *(pl.col(s.AMOUNT).filter(kind == k).sum().alias(f"{k}_amount") for k in layout.kinds),
            *(pl.col(c.USER).filter(kind == k, "arrived").alias(n) for n, k in _ENGAGED.items()),
        )
    )
    added = rows.select(c.ITEM).join(totals, on=c.ITEM, how="left", maintain_order="left")
    watches = added[f"{s.WATCH}_count"].fill_null(0).clip(0).to_numpy()
    last_watched, decayed = rows["last_watched"].to_numpy(), rows.select(DECAYED).to_numpy()
    clock = np.where(watches > 0, np.maximum(last_watched, layout.clock), last_watched)
    decayed = popularity(decayed, last_watched, clock) + watches[:, None]
    return rows.with_columns(
        pl.min_horizontal("first_seen", added["first_seen"]),
        pl.Series("last_watched", clock),
        *pl.DataFrame(decayed.astype(np.float32), list(DECAYED), orient="row"),
        *(
            (pl.col(name) + added[name].fill_null(0).cast(pl.Float32)).clip(
                0 if name.endswith("_count") else None
            )
            for name in added.columns[2 : -len(_ENGAGED)]
        ),
        *(
            pl.concat_list(name, added[name].fill_null([])).list.tail(2 * layout.engaged_users)
            for name in _ENGAGED
        ),
    )
