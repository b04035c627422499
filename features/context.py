"""A workspace's own context columns, from the lake's rows or from a request."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from watchnext.core import columns as c
from watchnext.core.settings import Settings
from watchnext.features.attributes import Features

Values = Mapping[str, str | float]
"""A request's values: text for a categorical column, a number for a numeric one."""

# Callers may leave these columns out, so one page in this many is learnt without them.
ONE_IN = 10


def only_used(rows: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Without the context columns that the settings do not name."""
    used = settings.features.context_columns.values()
    return rows.drop(name for name in rows.columns if c.is_context(name) and name not in used)


def sometimes_absent(rows: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    rows = only_used(rows, settings)
    if not (names := list(filter(c.is_context, rows.columns))):
        return rows
    page = pl.col(c.TIME).hash()
    if c.REQUEST in rows:
        page = pl.when(pl.col(c.REQUEST).is_null()).then(page).otherwise(pl.col(c.REQUEST).hash())
    kept = page.xor(pl.col(c.USER).hash()) % ONE_IN > 0
    return rows.with_columns(pl.when(kept).then(pl.col(name)) for name in names)


def tokens(columns: Sequence[str]) -> list[pl.Expr]:
    """`name=value` for each categorical context column among these, the standard ones too."""
    named = [
        *(n for n in c.CONTEXT if n in columns),
        *(n for n in columns if n.endswith(c.CATEGORY)),
    ]
    return [pl.lit(f"{name.removesuffix(c.CATEGORY)}=") + pl.col(name) for name in named]


def numbers_in(rows: pl.DataFrame) -> Features | None:
    if not (names := [name for name in rows.columns if name.endswith(c.NUMBER)]):
        return None
    values = rows.select(pl.col(names).cast(pl.Float32)).to_numpy(order="c")
    return Features(tuple(name.removesuffix(c.NUMBER) for name in names), values)


def numbers_of(requests: Sequence[Values]) -> Features | None:
    names = sorted(
        {n for row in requests for n, value in row.items() if not isinstance(value, str)}
    )
    if not names:
        return None
    values = [[row.get(name, np.nan) for name in names] for row in requests]
    return Features(tuple(names), np.array(values, np.float32))
