"""A request's `filter`, as a test of the catalogue's rows."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from watchnext.components.data import values
from watchnext.components.data.schema import Kind
from watchnext.core import columns as c
from watchnext.core.errors import DataError


def matching(conditions: Mapping[str, Any], schema: pl.Schema) -> pl.Expr:
    """Every attribute must equal its value, be one of its list, or lie within `min` and `max`."""
    known = [name for name in schema if name not in (c.VALID_FROM, c.EMBEDDING, c.AVAILABLE)]
    tests = []
    for name, wanted in conditions.items():
        if name not in known:
            raise DataError(f"filter: videos have no {name!r}. They have: {', '.join(known)}.")
        column, kind = pl.col(name), schema[name]
        if isinstance(wanted, dict):
            if not (kind.is_numeric() or kind.is_temporal()):
                raise DataError(f"filter.{name}: min and max are for numbers and times.")
            for bound, value in wanted.items():
                limit = _typed(name, [value], kind)
                tests.append(column >= limit[0] if bound == "min" else column <= limit[0])
        else:
            listed = _typed(name, wanted if isinstance(wanted, list) else [wanted], kind).implode()
            member = (pl.element() if name == c.TAGS else column).is_in(listed)
            tests.append(column.list.eval(member).list.any() if name == c.TAGS else member)
    return pl.all_horizontal(True, *tests).fill_null(False)


def _typed(name: str, given: list[Any], column: pl.DataType) -> pl.Series:
    text = pl.Series(
        name, [str(v).lower() if isinstance(v, bool) else str(v) for v in given], pl.String
    )
    if not (column.is_numeric() or column.is_temporal()):
        return text
    kind: Kind = "number" if column.is_numeric() else "time"
    if (parsed := values.parse(text, kind)).has_nulls():
        raise DataError(f"filter.{name}: {text.filter(parsed.is_null())[0]!r} is not a {kind}.")
    return parsed.cast(column)
