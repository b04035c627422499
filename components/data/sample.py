"""Works out from a source's first rows which column is which, and how its values are written."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

import polars as pl

from watchnext.components.data import names, values
from watchnext.components.data.database import Query, is_database
from watchnext.components.data.files import (
    FAULT,
    LINE,
    find_files,
    first_lines,
    likeliest_separator,
    read_chunks,
    split,
)
from watchnext.components.data.schema import KINDS, REQUIRED, SESSION, Table, plain, squashed
from watchnext.components.data.times import EPOCH_BELOW, SMALLEST_EPOCH, YEAR_LAST
from watchnext.core import columns as c
from watchnext.core.errors import DataError
from watchnext.core.settings.data import Source

SAMPLE_ROWS: Final = 1_000_000
LONGEST_SECONDS: Final = 30_000
"""When one duration in twenty is over eight hours as seconds, they are milliseconds."""
LONG_SECONDS: Final = 12_000
"""From here to there, they could be long streams in seconds or short clips in milliseconds."""
_HEADERLESS: Final[dict[tuple[Table, int], list[str]]] = {
    ("events", 4): [c.USER, c.ITEM, c.RATING, c.TIME],
    ("events", 3): [c.USER, c.ITEM, c.TIME],
    ("items", 3): [c.ITEM, c.TITLE, c.TAGS],
    ("users", 5): [c.USER, "gender", "age", "occupation", "zip_code"],
    ("users", 2): [c.USER, "external_id"],
}


@dataclass
class Sample:
    table: Table
    origin: str
    cells: pl.DataFrame
    settings: dict[str, Any]
    """The table's settings so far. What the user set is never replaced."""
    ignored: dict[str, str] = field(default_factory=dict)
    """The source's columns that are left out, and why."""

    @property
    def columns(self) -> dict[str, str]:
        mapped: dict[str, str] = self.settings["columns"]
        return mapped

    @property
    def unmapped(self) -> list[str]:
        taken = (*self.columns.values(), *self.ignored, LINE, FAULT)
        return [name for name in self.cells.columns if name not in taken]

    def text(self, column: str) -> pl.Series:
        cells = self.cells[column]
        return values.parse(cells, "category").drop_nulls()

    def unsettled(self, problem: str, *choices: str) -> DataError:
        options = " or ".join(f"`--set data.{self.table}.{choice}`" for choice in choices)
        return DataError(f"{self.origin}: {problem}. Run init again with {options}.")

    def settle_marks(self, columns: list[str]) -> None:
        """Finds the decimal and thousands marks from the values that can be read only one way."""
        if {"decimal", "thousands"} & self.settings.keys():
            return
        texts = [self.text(n).unique() for n in columns if self.cells[n].dtype == pl.String]
        text = pl.concat([pl.Series(dtype=pl.String), *texts])

        def count(pattern: str) -> int:
            return int(text.str.contains(rf"^[-+]?({pattern})$").sum())

        def grouped(mark: str, decimal: str) -> str:
            return rf"[1-9]\d{{0,2}}({mark}\d{{3}})+({decimal}\d+)?"

        either = {mark: count(rf"[1-9]\d{{0,2}}[{mark}]\d{{3}}") for mark in ",."}
        proof = {
            mark: count(rf"\d*[{mark}]\d+|{grouped(f'[{other} ]', f'[{mark}]')}")
            - count(r"[1-9]\d{0,2}( \d{3})+")
            - sum(either.values())
            for mark, other in (",.", ".,")
        }
        if proof[","] > proof["."]:
            self.settings["decimal"] = ","
        elif either[","] and not proof["."]:
            example = text.filter(text.str.contains(r"^\d+,\d{3}$")).min()
            problem = f"the comma in {example!r} could mark decimals or thousands"
            raise self.unsettled(problem, "decimal=,", "thousands=,")
        decimal = self.settings.get("decimal", ".")
        for mark in ("." if decimal == "," else ",", " ", "'"):
            if count(grouped(r"\s" if mark == " " else f"[{mark}]", f"[{decimal}]")):
                self.settings["thousands"] = mark

    def settle_time(self, name: str) -> None:
        column, units = self.columns[name], self.settings.setdefault("units", {})
        if (
            self.cells[column].dtype.is_temporal()
            or "time_format" in self.settings
            or name in units
        ):
            return
        text = self.text(column)
        if text.is_empty():
            return
        parts = text.str.extract_groups(YEAR_LAST).struct.unnest().drop_nulls().cast(pl.Int32)
        if parts.height * 2 > len(text) and "date_order" not in self.settings:
            first, second = ((part > 12).any() for part in parts.get_columns()[:2])
            if first == second:
                problem = f"{column} has dates like {text[0]!r}, with day and month in either order"
                raise self.unsettled(problem, "date_order=day_first", "date_order=month_first")
            self.settings["date_order"] = "day_first" if first else "month_first"
        day = r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d"
        for pattern, form in ((f"{day}$", "%Y%m%d"), (day + r"\d{6}$", "%Y%m%d%H%M%S")):
            if text.str.contains(pattern).sum() > 0.9 * len(text):
                self.settings["time_format"] = form
                return
        numbers = text.str.replace(",", ".").cast(pl.Float64, strict=False).drop_nulls()
        if len(numbers) * 2 < len(text):
            return
        typical = float(numbers.abs().median())  # type: ignore[arg-type]
        if name == c.PUBLISHED and typical < 100_000:
            self.ignored[self.columns.pop(name)] = "years or day counts; export it as ISO dates"
        elif numbers.is_between(30_000, 60_000).all():
            problem = f"{column} has numbers like {text[0]}, which look like a spreadsheet's days"
            problem += "; export them as ISO times, unless they are seconds"
            raise self.unsettled(problem, f"units.{name}=seconds")
        elif typical < SMALLEST_EPOCH and name == c.TIME and plain(column) != c.TIME:
            problem = f"{column} has numbers like {text[0]}, too small to be recent times"
            raise self.unsettled(problem, f"columns.{name}=COLUMN", f"units.{name}=seconds")
        elif typical < SMALLEST_EPOCH or name == c.PUBLISHED:
            # Size alone cannot tell the unit of a time near or before 1970.
            by_size = next((unit for unit, top in EPOCH_BELOW.items() if typical < top), "seconds")
            units[name] = names.split_unit(column)[1] or by_size

    def settle_duration(self, name: str, column: str, cells: pl.Series) -> None:
        stem, unit = names.split_unit(column)
        if unit is None and name not in self.settings.get("units", {}):
            marks = Source(
                **{k: v for k, v in self.settings.items() if k in ("decimal", "thousands")}
            )
            long = values.parse(cells, "seconds", marks).quantile(0.95) or 0
            if long > LONGEST_SECONDS:
                unit = "milliseconds"
            elif long > LONG_SECONDS:
                problem = f"{column} reaches {long:.0f}, in seconds or in milliseconds"
                raise self.unsettled(problem, f"units.{name}=seconds", f"units.{name}=milliseconds")
            elif stem == "runtime" and long < 400:
                unit = "minutes"
        self.settings.setdefault("units", {}).setdefault(name, unit or "seconds")


def share(mask: pl.Series) -> float:
    return float(mask.sum()) / len(mask) if len(mask) else 0


def take_sample(table: Table, source: Source, root: Path) -> Sample:
    settings = source.model_dump(exclude_unset=True)
    path = str(source.path)

    def is_header(header: list[str]) -> bool:
        return set(REQUIRED[table]) <= _recognise(table, header, source.columns).keys()

    def chunks() -> Iterator[pl.DataFrame]:
        if is_database(path):
            yield from Query(source, root, table).chunks()
            return
        files = find_files(path, root)
        files = [file for file in files if file.stat().st_size] or files
        settings.update(_headerless(table, first_lines(files[0]), source))
        # The newest export has every column that is in use today.
        for file in reversed(files):
            yield from read_chunks(file, type(source)(**settings), is_header)

    parts, spellings = [], dict[str, str]()
    for chunk in chunks():
        known = {n: spellings[squashed(n)] for n in chunk.columns if squashed(n) in spellings}
        if len(set(known.values())) == len(known):
            chunk = chunk.rename(known)
        spellings = {squashed(n): n for n in chunk.columns if n[:2] != "__"} | spellings
        parts.append(chunk)
        if sum(map(len, parts)) >= SAMPLE_ROWS:
            break
    if len({tuple(part.schema.items()) for part in parts}) > 1:
        parts = [part.with_columns((~pl.selectors.nested()).cast(pl.String)) for part in parts]
    cells = pl.concat(parts, how="diagonal_relaxed")
    header = [name for name in cells.columns if name not in (LINE, FAULT)]
    settings["columns"] = _recognise(table, header, source.columns)
    sample = Sample(table, path, cells.filter(pl.col(FAULT).is_null()), settings)
    for name in (*REQUIRED[table], *source.columns):
        if sample.columns.get(name) not in header:
            shown = ", ".join(column.strip()[:40] for column in header[:40])
            problem = f"found no column for {name} among: {shown}"
            raise sample.unsettled(problem, f"columns.{name}=COLUMN", "names=[...]")
    if (
        sample.cells[sample.columns[REQUIRED[table][0]]].count() == 0
        and SESSION not in sample.columns
    ):
        if any(sample.cells[name].count() for name in header):
            key = REQUIRED[table][0]
            problem = f"the column {sample.columns[key].strip()} is empty in every row"
            raise sample.unsettled(problem, f"columns.{key}=COLUMN")
        raise DataError(f"{path} has no rows under its header. Export it again.")
    if is_database(path) and table == "events":
        rising = [n for wanted in names.INCREMENTAL for n in header if plain(n) == wanted]
        rising = [n for n in rising if plain(n).endswith("_at") or cells[n].dtype.is_integer()]
        if rising:
            settings.setdefault("incremental", rising[0])
    return sample


def _recognise(table: Table, header: list[str], chosen: dict[str, str]) -> dict[str, str]:
    by_spelling = {squashed(column): column for column in reversed(header)}
    found = {name: by_spelling.get(squashed(column), column) for name, column in chosen.items()}
    found = {name: column for name, column in found.items() if column in header}
    stems = {squashed(names.split_unit(column)[0]): column for column in reversed(header)}
    for name, spellings in names.COLUMNS[table].items():
        measured = KINDS[table].get(name) in ("time", "seconds")
        for spelling in map(squashed, (name, *spellings.split())):
            column = by_spelling.get(spelling) or (stems.get(spelling) if measured else None)
            if name not in chosen and name not in found and column not in (None, *found.values()):
                found[name] = str(column)
    if SESSION in found and c.USER not in found:
        found = {c.USER: found.pop(SESSION), **found}
    return found


def _headerless(table: Table, lines: list[str], source: Source) -> dict[str, Any]:
    """MovieLens and its kin have no header, and a known order of columns."""
    rows = [line for line in lines if line.strip()]
    if source.names or not rows:
        return {}
    separator = source.separator or ("::" if "::" in rows[0] else likeliest_separator(rows))
    first = split(rows[0], separator)
    numeric = all(re.fullmatch(r"[\d.]+", cell) for cell in first)
    order = _HEADERLESS.get((table, len(first)))
    if order and not _recognise(table, first, source.columns) and (separator == "::" or numeric):
        return {"names": order, "separator": separator}
    return {}
