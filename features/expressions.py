"""Objectives that are SQL expressions over an impression and its video."""

import numpy as np
import polars as pl

from watchnext.core import columns as c
from watchnext.core.errors import SettingsError
from watchnext.core.settings import Settings
from watchnext.core.settings.objectives import Objective, words
from watchnext.features.attributes import Catalog
from watchnext.features.clock import micros
from watchnext.features.signals import is_watch

# An expression must give these many rows the same value alone as it does among the others.
TRIED_ALONE = 12


def with_expressions(rows: pl.DataFrame, catalog: Catalog, settings: Settings) -> pl.DataFrame:
    """Impressions with a column for each such objective. Videos are as they were at the time."""
    wanted = {name: each for name, each in settings.objectives.items() if each.expression}
    if not wanted:
        return rows
    inputs = _inputs(rows, catalog, settings)
    return rows.with_columns(_values(name, each, inputs) for name, each in wanted.items())


def _inputs(rows: pl.DataFrame, catalog: Catalog, settings: Settings) -> pl.DataFrame:
    own = {column: name for name, column in settings.features.context_columns.items()}
    inputs = rows.select(
        pl.col(n).alias(own.get(n, n)) for n in rows.columns if n in own or "__" not in n
    )
    for name, objective in settings.logged.items():
        if name not in inputs:
            inputs = inputs.with_columns(pl.lit(None, pl.Float32).alias(name))
        elif objective.observed == "click" and objective.kind != "regression" and c.CLICK in rows:
            # With no click there was none of it, whether or not the log says so.
            unseen = pl.when(~is_watch(rows.columns) & pl.col(c.CLICK).is_not_null()).then(0)
            inputs = inputs.with_columns(pl.col(name).fill_null(unseen))
    named = {word for each in settings.objectives.values() for word in words(each.expression)}
    attributes = [n for n in catalog.frame.columns if n in named and n not in inputs]
    if attributes:
        version = pl.Series(catalog.rows(catalog.ids.index(rows[c.ITEM]), micros(rows[c.TIME])))
        version = version.set(version < 0, None)
        inputs = inputs.with_columns(catalog.frame[name].gather(version) for name in attributes)
    if c.DURATION in inputs:  # Catalogues write 0 for an unknown length, and 0 / 0 exceeds all.
        inputs = inputs.with_columns(pl.when(pl.col(c.DURATION) > 0).then(c.DURATION))
    # Or 0.8 in 64 bits would exceed the same ratio in 32.
    return inputs.cast({pl.Float32: pl.Float64})


def _values(name: str, objective: Objective, inputs: pl.DataFrame) -> pl.Series:
    where = f"objectives.{name}.expression"

    def evaluate(rows: pl.DataFrame) -> pl.Series:
        return rows.sql(f"SELECT ({objective.expression}\n) AS outcome FROM self")["outcome"]

    try:
        found = evaluate(inputs)
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n")[0].partition("; valid columns")[0]
        raise SettingsError(
            f"{where}: {cause}. It can use {', '.join(inputs.columns)} and attributes of videos."
        ) from None
    if len(found) != len(inputs) or not all(
        evaluate(inputs[row]).equals(found[row : row + 1]) for row in _tried(found)
    ):
        raise SettingsError(
            f"{where} must give each impression a value from its own row. An aggregate or a "
            "window would label it with what happened later."
        )
    if not (found.dtype.is_numeric() or found.dtype == pl.Boolean):
        raise SettingsError(f"{where} gives {found.dtype}. Make it a condition or a number.")
    values = found.cast(pl.Float32)
    values = values.set(~values.is_finite().fill_null(True), None)
    if objective.kind == "binary" and not values.drop_nulls().is_in([0.0, 1.0]).all():
        raise SettingsError(f"{where} gives numbers. Set objectives.{name}.kind to regression.")
    if objective.kind == "watch_time" and (values < 0).any():
        raise SettingsError(f"{where} goes below 0. Set objectives.{name}.kind to regression.")
    return values.alias(name)


def _tried(values: pl.Series) -> list[int]:
    """Rows from across the range of values, so that a rare outcome is among them."""
    order = values.arg_sort(nulls_last=True)[: values.count()]
    return order.gather(
        np.linspace(0, len(order) - 1, min(TRIED_ALONE, len(order)), dtype=int)
    ).to_list()
