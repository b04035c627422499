"""Reads times as UTC microseconds. Day and month are never guessed."""

from typing import Final

import polars as pl

from watchnext.components.data.schema import TIME_TYPE
from watchnext.core.settings.data import Source, Unit

MICROSECONDS: Final[dict[Unit, float]] = {
    "hours": 3_600_000_000,
    "minutes": 60_000_000,
    "seconds": 1_000_000,
    "milliseconds": 1_000,
    "microseconds": 1,
    "nanoseconds": 0.001,
}
SMALLEST_EPOCH: Final = 1e8
"""March 1973. A smaller number is a placeholder, a date such as 20240131, or a day count."""
EPOCH_BELOW: Final[dict[Unit, float]] = {
    "seconds": 1e11,
    "milliseconds": 1e14,
    "microseconds": 1e17,
    "nanoseconds": 1e19,
}
YEAR_LAST: Final = r"^(\d{1,2})[-/.](\d{1,2})[-/.](\d{4})\b"
_DATES: Final = ("%Y-%m-%d", "%d %B %Y", "%B %d %Y", "%d-%B-%Y", "%a %d %B %Y")
_CLOCKS: Final = (" %H:%M:%S%.f", "", " %H:%M", " %I:%M:%S%.f %p", " %I:%M %p")
_FORMATS: Final = [
    date + clock + offset
    for date in _DATES
    for clock in _CLOCKS
    for offset in (("%#z", "") if clock else ("",))
] + ["%Y%m%dT%H%M%S%.f%#z", "%Y%m%dT%H%M%S%.f"]


def parse_times(cells: pl.Series, source: Source) -> pl.Series:
    if isinstance(cells.dtype, pl.Datetime | pl.Date):
        return _in_utc(cells.cast(pl.Datetime("us")) if cells.dtype == pl.Date else cells, source)
    if cells.dtype.is_numeric() and not source.time_format:
        return _from_epoch(cells, source)
    text = cells.cast(pl.String).str.strip_chars()
    times = _formatted(text, source.time_format, source) if source.time_format else None
    epochs = _from_epoch(text, source)
    times = epochs if times is None else times.fill_null(epochs)
    if times.null_count() == text.null_count():
        return times
    text = _regular(text, source)
    for form in _FORMATS:
        left = (times.is_null() & text.is_not_null()).arg_true()
        if left.is_empty():
            break
        times = times.scatter(left, _formatted(text.gather(left), form, source))
    return times


def _regular(text: pl.Series, source: Source) -> pl.Series:
    """Evens out punctuation, so that a few formats cover the many spellings."""
    if source.date_order:
        order = "${3}-${2}-${1}" if source.date_order == "day_first" else "${3}-${1}-${2}"
        text = text.str.replace(YEAR_LAST, order)
    if text.str.contains(r"^\d{4}-\d\d-\d\d[T ][\d:.]+(Z|[-+][\d:]+)?$").all():
        return text.str.replace("T", " ", literal=True)
    return (
        text.str.replace(r"^(\d{4})[-/.](\d{1,2})[-/.](\d{1,2})T?", "${1}-${2}-${3} ")
        .str.replace(r"(:\d\d),(\d)", "${1}.${2}")
        .str.replace_all(r"[,\s]+", " ")
        .str.replace(r" ?(UTC|GMT)$", "Z")
        .str.replace(r" ?(?:UTC|GMT)?([-+]\d\d:?\d\d)$", "${1}")
        .str.strip_chars()
    )


def _formatted(text: pl.Series, form: str, source: Source) -> pl.Series:
    times = text.str.to_datetime(form, time_unit="us", strict=False, cache=False)
    # %Y would take the 01 of 01-02-03 for a year.
    plausible = pl.select(pl.when(times.dt.year() >= 1000).then(times)).to_series()
    return _in_utc(plausible, source)


def _in_utc(times: pl.Series, source: Source) -> pl.Series:
    if getattr(times.dtype, "time_zone", None) is None:
        times = times.dt.replace_time_zone(
            source.time_zone, ambiguous="earliest", non_existent="null"
        )
    return times.dt.convert_time_zone("UTC").dt.cast_time_unit("us")


def _from_epoch(cells: pl.Series, source: Source) -> pl.Series:
    unit = source.units.get(cells.name)
    if cells.dtype == pl.String and source.decimal == ",":
        cells = cells.str.replace(",", ".", literal=True)
    if cells.dtype == pl.String:
        # A spreadsheet's 1.65081E+12 has lost the minutes.
        cells = cells.set(cells.str.contains("+", literal=True).fill_null(False), None)
    number, whole = pl.col("number"), pl.col("whole")

    def microseconds(unit: Unit) -> pl.Expr:
        scaled = (number * MICROSECONDS[unit]).round().cast(pl.Int64, strict=False)
        # Nanoseconds have more digits than a float holds.
        return (whole // 1000).fill_null(scaled) if unit == "nanoseconds" else scaled

    by_size = pl.coalesce(
        pl.when(number.is_between(SMALLEST_EPOCH, limit)).then(microseconds(size))
        for size, limit in EPOCH_BELOW.items()
    )
    count = microseconds(unit) if unit else by_size
    frame = pl.DataFrame(
        {
            "number": cells.cast(pl.Float64, strict=False),
            "whole": cells.cast(pl.Int64, strict=False),
        }
    )
    years_1000_to_9999 = count.is_between(-3 * 10**16, 25 * 10**16)
    return frame.select(pl.when(years_1000_to_9999).then(count).cast(TIME_TYPE)).to_series()
