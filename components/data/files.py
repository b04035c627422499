"""Finds a source's files and opens each as a table of cells."""

import csv
import glob
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

import polars as pl

from watchnext.core.errors import DataError
from watchnext.core.settings.data import Source

LINE: Final = "__line"
FAULT: Final = "__fault"
"""Why a whole row cannot be read, or null."""

CHUNK_ROWS: Final = 250_000
HEADER_WITHIN: Final = 50
SEPARATORS: Final = (",", "\t", ";", "::", "|")
PARQUET: Final = (".parquet", ".pq")
JSON_LINES: Final = (".jsonl", ".ndjson", ".json")
DELIMITED: Final = (".csv", ".tsv", ".dat", ".txt")

IsHeader = Callable[[list[str]], bool]


def find_files(path: str | Path, root: Path) -> list[Path]:
    """A file, the data files under a folder, or the matches of a glob, in order of name."""
    place = root / Path(path).expanduser()
    if place.is_file():
        return [place]
    if place.is_dir():
        # Writers such as Spark keep unfinished work under names that start with _ or a dot.
        found = [
            file
            for file in place.rglob("*")
            if _suffix(file) in PARQUET + JSON_LINES + DELIMITED
            and not any(part[0] in "._" for part in file.relative_to(place).parts)
            and not file.name.lower().startswith(("readme", "license"))
        ]
    else:
        pattern = str(Path(path).expanduser())
        found = [root / name for name in glob.glob(pattern, root_dir=root, recursive=True)]  # noqa: PTH207
    files = sorted(file for file in found if file.is_file())
    if not files:
        raise DataError(f"{place} is not a file, and no CSV, Parquet or JSON Lines file matches.")
    return files


def read_chunks(path: Path, source: Source, is_header: IsHeader) -> Iterator[pl.DataFrame]:
    """At least one frame, with `LINE` and `FAULT` beside the file's own columns."""
    with _explained(path):
        if _suffix(path) in PARQUET:
            table = pl.scan_parquet(path, glob=False, hive_partitioning=False)
            table = numbered(table)
        elif _suffix(path) in JSON_LINES:
            table = _json_lines(path)
        else:
            table = _delimited(path, source, is_header)
        empty = True
        for chunk in table.collect_batches(chunk_size=CHUNK_ROWS):
            empty = False
            yield chunk
        if empty:
            yield pl.DataFrame(schema=table.collect_schema())


def numbered(table: pl.LazyFrame, first: int = 1) -> pl.LazyFrame:
    return table.with_row_index(LINE, first).with_columns(pl.lit(None, pl.String).alias(FAULT))


def first_lines(path: Path) -> list[str]:
    """Empty for a file that is not delimited text."""
    if _suffix(path) in PARQUET + JSON_LINES:
        return []
    with _explained(path):
        return _lines(path).head(HEADER_WITHIN).collect()["text"].to_list()


def split(line: str, separator: str) -> list[str]:
    if len(separator) > 1:
        return line.split(separator)
    return next(
        csv.reader([line[: csv.field_size_limit()].replace("\r", " ")], delimiter=separator)
    )


def likeliest_separator(lines: list[str]) -> str:
    return max(SEPARATORS, key=lambda mark: sum(len(split(line, mark)) > 1 for line in lines))


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, OSError) as error:
        cause = str(error).strip().splitlines()[0][:200]
        if re.search("utf-?8", cause, re.IGNORECASE):
            advice = "Save it as UTF-8 text (CSV, TSV or JSON Lines) or as Parquet."
        elif re.search("malformed|could not parse", cause):
            advice = (
                "A double quote is left open. If quotes are ordinary characters in this file, "
                "set `quoted: false` for its table under `data`."
            )
        else:
            advice = "If it is damaged or still being written, export it again."
        raise DataError(f"{path} cannot be read: {cause}. {advice}") from None


def _lines(path: Path) -> pl.LazyFrame:
    lines = pl.scan_lines(path, name="text", glob=False).with_row_index(LINE, 1)
    return lines.with_columns(pl.col("text").str.strip_prefix("\ufeff"))


def _json_lines(path: Path) -> pl.LazyFrame:
    text = pl.col("text").str.strip_chars()
    valid = text.str.starts_with("{") & text.str.json_path_match("$").is_not_null()
    # Python writes a missing number as NaN, which is not JSON.
    standard = text.str.replace_all(r'([^\\]":\s*)NaN(\s*[,}])', "${1}null${2}")
    lines = (
        _lines(path).filter(text != "").with_columns(standard).with_columns(valid=valid).collect()
    )
    if not lines["valid"].any():
        raise DataError(f"{path} has no line that is a whole JSON object. Export one a line.")
    buffer = io.BytesIO()
    objects = lines.select(pl.when("valid").then(text).otherwise(pl.lit("{}")))
    objects.write_csv(buffer, include_header=False, quote_style="never")
    found = pl.scan_ndjson(buffer.getvalue(), infer_schema_length=None).collect_schema()
    # As text, a long id keeps its digits even when another row holds a float.
    schema = {name: kind if kind.is_nested() else pl.String() for name, kind in found.items()}
    fault = pl.when(~pl.col("valid")).then(pl.lit("the line is not a JSON object")).alias(FAULT)
    return pl.read_ndjson(buffer.getvalue(), schema=schema).hstack(lines.select(LINE, fault)).lazy()


def _delimited(path: Path, source: Source, is_header: IsHeader) -> pl.LazyFrame:
    above, separator, names = _layout(path, source, is_header)
    fields = [f"__field{index}" for index in range(len(names) + 1)]
    if len(separator.encode()) > 1:
        cells = pl.col("text").str.splitn(separator, len(fields)).struct.rename_fields(fields)
        table = _lines(path).slice(above).select(LINE, cells.struct.unnest())
    else:
        breaks = pl.sum_horizontal(pl.col(fields).str.count_matches("\n", literal=True))
        table = pl.scan_csv(
            path,
            has_header=False,
            separator=separator,
            quote_char='"' if source.quoted and _uses_quotes(path, separator) else None,
            skip_lines=above,
            schema=dict.fromkeys(fields, pl.String),
            truncate_ragged_lines=True,
            missing_columns="insert",
            extra_columns="ignore",
            raise_if_empty=False,
            glob=False,
        )
        table = table.with_row_index(LINE, above + 1).with_columns(__breaks=breaks)
        table = table.with_columns(pl.col(LINE) + pl.col("__breaks").cum_sum() - pl.col("__breaks"))
    columns: dict[str, pl.Expr] = {}
    for field, name in zip(fields, names, strict=False):
        if name.strip():
            # A second column of one name keeps a distinct label; using either is refused later.
            while name in columns:
                name += " "
            columns[name] = pl.col(field).alias(name)
    too_long = pl.col(fields[-1]).str.strip_chars() != ""
    fault = pl.when(too_long).then(pl.lit(f"the row has more than {len(names)} fields"))
    # Files joined with `cat` repeat their header.
    header = pl.all_horizontal(
        pl.col(field).str.strip_prefix("\ufeff").eq_missing(name)
        for field, name in zip(fields, names, strict=False)
        if name
    )
    return table.filter(~header).select(*columns.values(), LINE, fault.alias(FAULT))


def _layout(path: Path, source: Source, is_header: IsHeader) -> tuple[int, str, list[str]]:
    """How many lines precede the rows, the separator, and the names of the columns."""
    lines = first_lines(path)
    if not any(line.strip() for line in lines):
        raise DataError(f"{path} is empty. Export it again, or remove it.")
    if len(lines) == 1 and "\r" in lines[0].strip():
        raise DataError(
            f"{path} ends its lines with a carriage return alone. Save it with LF or CRLF."
        )
    marks = [source.separator] if source.separator else []
    for number, line in enumerate(lines, 1):
        splits = {mark: split(line, mark) for mark in (*marks, *SEPARATORS)}
        headers = [mark for mark, names in splits.items() if is_header(names)]
        if headers:
            mark = max(headers, key=lambda mark: len(splits[mark]))
            return number, mark, splits[mark]
    separator = source.separator or likeliest_separator(lines)
    if source.names:
        return 0, separator, source.names
    # The caller says which column it misses.
    number, line = max(enumerate(lines, 1), key=lambda pair: len(split(pair[1], separator)))
    return number, separator, split(line, separator)


def _uses_quotes(path: Path, separator: str) -> bool:
    """Databases write TSV with no quoting, so that a quote in a title is only a quote."""
    if separator != "\t":
        return True
    enclosed = pl.col("text").str.contains(r'(^|\t)"([^"]|"")*("\t|"?$)')
    return bool(_lines(path).select(enclosed.any()).collect().item())
