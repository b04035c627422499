"""Merges rows that describe one impression. Any order, split or repeat gives the same result."""

from collections.abc import Sequence

import polars as pl

from watchnext.components.data.schema import DESCRIPTIVE, FOLLOWS, event_type
from watchnext.core import columns as c

_KEY_TIME = "__key_time"
_KEY_QUERY = "__key_query"


def merge_events(frame: pl.DataFrame, feedback: Sequence[str]) -> pl.DataFrame:
    """One row for each (request, user, item), or without a request each (user, item, time).

    A row takes its earliest time and context. Each feedback column takes its maximum, with the
    time at which that value first arrived. Merged rows can be merged again with later ones.
    """
    rows = frame.with_columns(
        pl.lit(None).alias(name) for name in (c.ITEM, *feedback) if name not in frame
    )
    rows = rows.cast({n: event_type(n) for n in rows.columns if n in (*DESCRIPTIVE, *feedback)})
    rows = _without_repeats(rows)
    arrivals = {name: c.happened_at(name) for name in feedback}
    rows = rows.with_columns(
        pl.when(pl.col(name).is_not_null())
        .then(pl.coalesce(at, c.TIME) if at in rows else pl.col(c.TIME))
        .alias(at)
        for name, at in arrivals.items()
    )
    rows = _attached(rows.with_columns(pl.col(c.TIME).alias(_KEY_TIME)))
    key = [c.USER, c.ITEM, _KEY_TIME]
    if c.REQUEST in rows:
        rows = rows.with_columns(pl.when(pl.col(c.REQUEST).is_null()).then(_KEY_TIME).name.keep())
        key.append(c.REQUEST)
    if c.QUERY in rows:
        rows = rows.with_columns(pl.when(pl.col(c.ITEM).is_null()).then(c.QUERY).alias(_KEY_QUERY))
        key.append(_KEY_QUERY)

    measured = [column for pair in arrivals.items() for column in pair]
    context = [name for name in rows.columns if name not in (*key, c.TIME, *measured)]
    # Most impressions come as one row, and need no grouping.
    shared = rows.select(key).hash_rows().is_duplicated()
    merged = (
        rows.filter(shared)
        .sort(c.TIME, *context, nulls_last=True)
        .group_by(key)
        .agg(
            pl.col(c.TIME).min(),
            *(pl.col(name).first(ignore_nulls=True) for name in context),
            *(pl.col(name).max() for name in feedback),
            *(
                pl.col(at).filter(pl.col(name) == pl.col(name).max()).min()
                for name, at in arrivals.items()
            ),
        )
    )
    known = [name for name in DESCRIPTIVE if name in rows]
    columns = known + [name for name in context if name not in known] + measured
    order = [n for n in (c.TIME, c.USER, c.REQUEST, c.POSITION, c.ITEM, c.QUERY) if n in rows]
    return pl.concat([rows.filter(~shared).select(columns), merged.select(columns)]).sort(order)


def _without_repeats(rows: pl.DataFrame) -> pl.DataFrame:
    """A retry may be stamped later than the event that it repeats."""
    if c.EVENT not in rows:
        return rows
    # Ids that restart in each export must not make different events one.
    first = pl.col(c.TIME).min().over(c.EVENT, c.USER, c.ITEM)
    return rows.filter(pl.col(c.EVENT).is_null() | (pl.col(c.TIME) == first)).drop(c.EVENT)


def _attached(rows: pl.DataFrame) -> pl.DataFrame:
    """Gives an action with no request the key of the latest impression of its user and item."""
    if FOLLOWS not in rows:
        return rows
    follows = pl.col(FOLLOWS).fill_null(False)
    keys = [name for name in (_KEY_TIME, c.REQUEST) if name in rows]
    loose = follows & pl.col(c.REQUEST).is_null() if c.REQUEST in rows else follows
    impressions = rows.filter(~follows).select(c.USER, c.ITEM, c.TIME, *keys).sort(c.TIME, *keys)
    attached = (
        rows.filter(loose)
        .drop(keys)
        .sort(c.TIME)
        .join_asof(impressions, on=c.TIME, by=[c.USER, c.ITEM], check_sortedness=False)
        .with_columns(pl.col(_KEY_TIME).fill_null(pl.col(c.TIME)))
    )
    return pl.concat([rows.filter(~loose), attached.select(rows.columns)]).drop(FOLLOWS)
