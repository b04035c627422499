"""Reads one column of cells, however the source typed them. What cannot be read becomes null."""

from typing import Final

import polars as pl

from watchnext.components.data.schema import Kind
from watchnext.components.data.times import MICROSECONDS, parse_times
from watchnext.core.settings.data import AttributeSource, Source

# "NA" is missing among numbers, but among names it is Namibia or North America.
NO_NAME: Final = ["", "\\N", "NULL", "null", "NaN", "<NA>"]
NO_VALUE: Final = ["", "\\n", "null", "na", "n/a", "#n/a", "nan", "nat", "none", "<na>", "-"]
FLAGS: Final = {
    **dict.fromkeys(["true", "t", "yes", "y"], "1"),
    **dict.fromkeys(["false", "f", "no", "n"], "0"),
}
LARGEST: Final = 1e30
"""Numbers are stored in 32 bits."""


def parse(cells: pl.Series, kind: Kind, source: Source | None = None) -> pl.Series:
    """`cells` is named as the lake names it; `source` gives units, marks and value maps."""
    source = source or Source()
    if isinstance(cells.dtype, pl.Categorical | pl.Enum | pl.Null | pl.Binary):
        cells = cells.cast(pl.String)
    if kind == "tags":
        return _tags(cells, source)
    if kind == "vector":
        return _vectors(cells)
    if cells.dtype.is_nested():
        cells = pl.Series(cells.name, dtype=pl.String).extend_constant(None, len(cells))
    match kind:
        case "id":
            parsed = _ids(cells)
        case "category":
            parsed = _categories(cells)
        case "text":
            parsed = cells.cast(pl.String).str.replace_all("\r\n", "\n", literal=True)
            parsed = parsed.str.strip_chars().replace(["", "\\N"], None)
        case "time":
            parsed = parse_times(cells, source)
        case "position":
            number = _numbers(cells, source) + (1 - getattr(source, "first_position", 1))
            parsed = keep(number, (number >= 1) & (number % 1 == 0)).cast(pl.Int32, strict=False)
        case "flag":
            parsed = _flags(cells, source)
        case "seconds":
            parsed = _seconds(cells, source)
        case "number":
            parsed = _numbers(cells, source)
        case "feedback":
            parsed = _numbers(cells, source).fill_null(_flags(cells, source))
    return parsed.alias(cells.name)


def replaced(cells: pl.Series, source: Source) -> pl.Series:
    """Applies the column's value map, whose keys match in any case."""
    values = source.values.get(cells.name)
    if not values or cells.dtype.is_nested():
        return cells
    text = cells.cast(pl.String).str.strip_chars()
    lowered = {key.lower(): value for key, value in values.items()}
    keys = _categories(text).fill_null(text).fill_null("").str.to_lowercase()
    return keys.replace_strict(lowered, default=text, return_dtype=pl.String)


def unreadable(cells: pl.Series, parsed: pl.Series, kind: Kind) -> pl.Series:
    """True where a cell held something and `parse` could not read it."""
    lost = parsed.is_null() & cells.is_not_null()
    if not lost.any():
        return lost
    if cells.dtype.is_nested():
        return lost & (cells.list.len() > 0) if isinstance(cells.dtype, pl.List) else lost
    if cells.dtype.is_float():
        return lost & cells.is_not_nan()
    text = cells.cast(pl.String).str.strip_chars().str.to_lowercase()
    return lost & ~text.is_in([*NO_VALUE, "[]", "{}"]) if kind != "tags" else lost & False


def expected(name: str, kind: Kind, table: str) -> str:
    """Ends the sentence "this value is not ...", with the setting that would make it so."""
    key = f"data.{table}"
    number = f"(see {key}.decimal and .thousands, or map it in {key}.values.{name})"
    return {
        "id": "a whole id: it was saved as a rounded number, so export it again as text",
        "time": f"a time (see {key}.date_order, .time_format and .units.{name})",
        "position": f"a place in a list (see {key}.first_position)",
        "flag": f"yes or no (map it in {key}.values.{name})",
        "seconds": f"a duration of zero or more {number}",
        "number": f"a number {number}",
        "feedback": f"a number, yes or no {number}",
        "vector": "a list of numbers",
    }.get(kind, "text")


def keep(values: pl.Series, mask: pl.Series) -> pl.Series:
    return pl.select(pl.when(mask).then(values)).to_series().alias(values.name)


def _categories(cells: pl.Series) -> pl.Series:
    if cells.dtype.is_float():
        cells = cells.fill_nan(None)
    text = cells.cast(pl.String).str.strip_chars()
    if cells.dtype.is_integer():
        return text
    # A column of integers with one gap is written by pandas as 1.0, 2.0, ...
    if text.str.ends_with(".0").any() or text.str.ends_with(".00").any():
        text = text.str.replace(r"^(-?[1-9][0-9]*|0)\.0+$", "${1}")
    return keep(text, ~text.is_in(NO_NAME))


def _ids(cells: pl.Series) -> pl.Series:
    if cells.dtype.is_float():
        exact = 2**24 if cells.dtype == pl.Float32 else 2**53
        whole = keep(cells, (cells % 1 == 0) & (cells.abs() < exact))
        return whole.cast(pl.Int64).cast(pl.String)
    text = _categories(cells)
    if cells.dtype == pl.String and text.str.contains("+", literal=True).any():
        return keep(text, ~text.str.contains(r"^[0-9]([.,][0-9]+)?[eE]\+[0-9]+$"))
    return text


def _numbers(cells: pl.Series, source: Source) -> pl.Series:
    if cells.dtype.is_temporal():
        cells = cells.cast(pl.String)
    numbers = cells.cast(pl.Float64, strict=False)
    marked = source.decimal != "." or source.thousands is not None
    if cells.dtype == pl.String and (marked or numbers.null_count() > cells.null_count()):
        text = cells.str.strip_chars().str.replace("\u2212", "-", literal=True)
        if source.thousands:
            mark = r"\s" if source.thousands == " " else f"[{source.thousands}]"
            grouped = text.str.contains(rf"^[-+]?[1-9]\d{{0,2}}({mark}\d{{3}})+([.,]\d+)?$")
            text = text.str.replace_all(mark, "").zip_with(grouped.fill_null(False), text)
        if source.decimal == ",":
            # Beside decimal commas, 1.5 can only be one and a half, but 1.500 could be either.
            text = keep(text, ~text.str.contains(r"^[-+]?[1-9]\d{0,2}\.\d{3}$"))
            text = text.str.replace(",", ".", literal=True)
        numbers = text.cast(pl.Float64, strict=False)
    return keep(numbers, numbers.abs() < LARGEST)


def _flags(cells: pl.Series, source: Source) -> pl.Series:
    numbers = _numbers(cells, source)
    if cells.dtype == pl.String and numbers.null_count() > cells.null_count():
        numbers = _numbers(cells.str.strip_chars().str.to_lowercase().replace(FLAGS), source)
    return keep(numbers, (numbers == 0) | (numbers == 1))


def _seconds(cells: pl.Series, source: Source) -> pl.Series:
    if isinstance(cells.dtype, pl.Duration):
        seconds = cells.dt.total_microseconds() / 1e6
    else:
        seconds = _numbers(cells, source) * MICROSECONDS[source.units.get(cells.name, "seconds")]
        seconds = (seconds / 1e6).round(6)
    if cells.dtype == pl.String and seconds.null_count() > cells.null_count():
        # 1:02:03, and PT1H2M3S as video APIs give it. 1:02 alone could be minutes or hours.
        for form in (r"^(\d+):(\d\d):([\d.]+)$", r"^PT(?:(\d+)H)?(?:(\d+)M)?(?:([\d.]+)S)?$"):
            text = cells.str.strip_chars()
            parts = text.str.extract_groups(form).struct.unnest().cast(pl.Float64, strict=False)
            hours, minutes, rest = parts.fill_null(0)
            total = keep(hours * 3600 + minutes * 60 + rest, text.str.contains(form))
            seconds = seconds.fill_null(total)
    return keep(seconds, seconds >= 0)


def _tags(cells: pl.Series, source: Source) -> pl.Series:
    if isinstance(cells.dtype, pl.List | pl.Array):
        lists = cells.cast(pl.List(pl.String))
    else:
        text = pl.lit(_categories(cells))
        separator = source.list_separator if isinstance(source, AttributeSource) else None
        split = (
            text.str.split(separator)
            if separator
            else text.str.replace_all(",", "|", literal=True).str.split("|")
        )
        # A list as JSON, Python or PostgreSQL prints it.
        members = text.str.extract_all(r""""(?:[^"\\]|\\.)*"|'[^']*'|[^\[\]{},\s][^\[\]{},]*""")
        unquoted = pl.element().str.replace(r"""(?s)^"(.*)"$|^'(.*)'$""", "${1}${2}")
        lists = pl.select(
            pl.when(text.str.contains(r"(?s)^(\[.*\]|\{.*\})$"))
            .then(members.list.eval(unquoted.str.replace_all(r'\\(["\\])', "${1}")))
            .otherwise(split)
        ).to_series()
    tag = pl.element().str.strip_chars()
    lists = lists.list.eval(tag.filter(tag != "")).alias(cells.name)
    return keep(lists, lists.list.len() > 0)


def _vectors(cells: pl.Series) -> pl.Series:
    if not isinstance(cells.dtype, pl.List | pl.Array):
        cells = cells.cast(pl.String).str.extract_all(r"[^\[\]{}(),;|\s]+")
    vectors = cells.cast(pl.List(pl.Float32), strict=False)
    finite = vectors.list.eval(pl.element().is_finite().fill_null(False)).list.all()
    return keep(vectors, finite & (vectors.list.len() > 0))
