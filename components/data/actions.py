"""Turns a log with a row per action into rows with feedback columns, which then merge."""

from typing import Final

import polars as pl

from watchnext.components.data.schema import EVENT_TYPE, EVENT_VALUE, FOLLOWS
from watchnext.components.data.times import MICROSECONDS
from watchnext.core import columns as c
from watchnext.core.settings.data import EventSource

IMPRESSION: Final = "impression"
SEARCH: Final = "search"
IGNORE: Final = "ignore"
AMOUNTS: Final = (c.WATCH_SECONDS, c.RATING)


def spread(rows: pl.DataFrame, source: EventSource) -> tuple[pl.DataFrame, pl.Series, pl.Series]:
    """The rows, a reason for each whose type is unknown, and whether each is to be ignored."""
    types = {name.lower(): meaning for name, meaning in source.event_types.items()}
    meanings = set(types.values())
    names = rows[EVENT_TYPE].str.to_lowercase()
    meaning = names.replace_strict(types, default=None, return_dtype=pl.String)
    unknown = pl.when(meaning.is_null()).then(
        pl.format(
            "event_type: '{}' is not in data.events.event_types (give it a meaning, or `ignore`)",
            pl.lit(names.fill_null("").str.slice(0, 60)),
        )
    )
    # A log that reports every like also tells which impressions got none.
    columns = {
        name: meaning == name
        for name in meanings - {IMPRESSION, SEARCH, IGNORE, c.CLICK, *AMOUNTS, *rows.columns}
    }
    watch = c.CLICK if c.CLICK in meanings else c.WATCH_SECONDS
    if IMPRESSION in meanings and c.CLICK not in rows:
        columns[c.CLICK] = meaning == watch
    on_item = pl.col(c.ITEM).is_not_null()
    derived = [pl.when(on_item).then(flag).alias(name) for name, flag in columns.items()]
    if EVENT_VALUE in rows:
        seconds = MICROSECONDS[source.units.get(c.WATCH_SECONDS, "seconds")] / 1e6
        for name in meanings & set(AMOUNTS) - set(rows.columns):
            amount = pl.col(EVENT_VALUE) * (seconds if name == c.WATCH_SECONDS else 1)
            derived.append(pl.when(meaning == name).then(amount).alias(name))
    opening = IMPRESSION if IMPRESSION in meanings else watch
    derived.append(pl.when(~meaning.is_in([opening, SEARCH])).then(True).alias(FOLLOWS))
    spread_out = rows.with_columns(derived).drop(EVENT_TYPE, EVENT_VALUE, strict=False)
    ordered = spread_out.select(sorted(spread_out.columns))
    return ordered, pl.select(unknown).to_series(), meaning.eq_missing(IGNORE)
