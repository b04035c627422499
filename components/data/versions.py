"""The versions of item and user rows, each with the time from which it holds."""

from typing import Literal

import polars as pl

from watchnext.components.data.schema import TIME_TYPE
from watchnext.core.columns import VALID_FROM

Form = Literal["current", "dated", "partial"]
"""Rows as they are now, rows with their own history, or rows with only what changed."""


def no_versions(key: str) -> pl.DataFrame:
    return pl.DataFrame(schema={key: pl.String(), VALID_FROM: TIME_TYPE})


def upsert(versions: pl.DataFrame, rows: pl.DataFrame, key: str, form: Form) -> pl.DataFrame:
    """Adds the rows that change something.

    A column that `rows` lacks keeps its earlier value; in `partial` rows, so does a null.
    """
    partial = form == "partial"
    given = [name for name in rows.columns if name not in (key, VALID_FROM)]
    shared = [name for name in given if name in versions]
    if partial:
        rows = rows.cast({name: versions.schema[name] for name in shared}, strict=False)
    else:
        versions = versions.cast({name: rows.schema[name] for name in shared}, strict=False)
    rows = rows.sort(key, VALID_FROM, maintain_order=True)
    latest = versions.unique(key, keep="last").join(rows, on=key, how="semi")
    if not partial:
        rows = rows.unique([key, VALID_FROM], keep="last", maintain_order=True)
    if form == "dated":
        # Such a table repeats its history in every export.
        newest = latest.select(key, __newest=VALID_FROM)
        rows = rows.join(newest, on=key, how="left", maintain_order="left")
        rows = rows.remove(pl.col(VALID_FROM) < pl.col("__newest")).drop("__newest")
    chain = pl.concat([latest.with_columns(__old=True), rows], how="diagonal")
    chain = chain.sort(key, maintain_order=True)
    attributes = [name for name in chain.columns if name not in (key, VALID_FROM, "__old")]
    first = pl.col(key).ne_missing(pl.col(key).shift())
    index = pl.int_range(pl.len())
    chain = chain.with_columns(
        pl.col(name).gather(pl.when(first | pl.col(name).is_not_null()).then(index).forward_fill())
        for name in attributes
        if partial or name not in given
    )
    changed = pl.any_horizontal(
        first, *(pl.col(n).ne_missing(pl.col(n).shift()) for n in attributes)
    )
    # Each version starts after the one before it. Taking its place would rewrite the past.
    step = pl.int_range(pl.len())
    start = ((pl.col(VALID_FROM).dt.epoch("us") - step).cum_max() + step).over(key)
    added = chain.filter(changed).with_columns(start.cast(TIME_TYPE).alias(VALID_FROM))
    added = added.filter(pl.col("__old").is_null()).drop("__old")
    return pl.concat([versions, added], how="diagonal").sort(key, VALID_FROM)
