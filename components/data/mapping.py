"""Turns a source's cells into the lake's columns, and sets aside the rows that cannot be read."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Final

import polars as pl

from watchnext.components.data import actions, values
from watchnext.components.data.files import FAULT, LINE
from watchnext.components.data.schema import (
    EVENT_TYPE,
    KINDS,
    READ_ONLY,
    REQUIRED,
    SESSION,
    Kind,
    Table,
    event_type,
    feedback_in,
    plain,
    squashed,
)
from watchnext.core import columns as c
from watchnext.core.errors import DataError, SettingsError
from watchnext.core.settings import Settings
from watchnext.core.settings.data import AttributeSource, EventSource, Source

CLOCK_SKEW: Final = timedelta(minutes=10)
REASON: Final = "reason"


@dataclass(frozen=True)
class Mapping:
    table: Table
    source: Source
    columns: dict[str, str]
    """The lake's name for each column, and the source's."""
    kinds: dict[str, Kind]
    required: tuple[str, ...]
    watches_click: bool = False
    context: dict[str, str] = field(default_factory=dict)
    """For each of the workspace's own context columns, the name under which it is stored."""

    @classmethod
    def of(cls, settings: Settings, table: Table, standard: bool = False) -> "Mapping":
        """With `standard`, columns under watchnext's own names are read even when not mapped."""
        source: Source = getattr(settings.data, table)
        kinds, columns = dict(KINDS[table]), dict(source.columns)
        unmapped = [name for name in kinds if name not in READ_ONLY]
        for name in unmapped if standard or not columns else REQUIRED[table]:
            columns.setdefault(name, name)
        if isinstance(source, AttributeSource):
            if unknown := sorted(columns.keys() - kinds.keys()):
                raise SettingsError(
                    f"data.{table}.columns.{unknown[0]} is not one of {', '.join(kinds)}. "
                    f"List other columns under data.{table}.categorical or .numeric."
                )
            for name in (*source.categorical, *source.numeric):
                columns.setdefault(plain(name), name)
                kinds.setdefault(plain(name), "number" if name in source.numeric else "category")
        elif isinstance(source, EventSource):
            by_kind: dict[str, Kind] = {"binary": "flag", "watch_time": "seconds"}
            for name, objective in settings.logged.items():
                if name != plain(name):
                    raise SettingsError(
                        f"objectives.{name}: call it {plain(name)}, and map that to the column "
                        "under data.events.columns."
                    )
                kinds.setdefault(name, by_kind.get(objective.kind, "number"))
                if name not in source.event_types.values():
                    columns.setdefault(name, name)
            for name, kind in settings.features.context.items():
                if name in kinds:
                    raise SettingsError(
                        f"features.context.{name}: that name is taken; map it to another."
                    )
                kinds[name] = "number" if kind == "numeric" else "category"
                columns.setdefault(name, name)
            if source.event_types:
                columns.setdefault(EVENT_TYPE, EVENT_TYPE)
            for name in columns:
                kinds.setdefault(name, "feedback")
        clicks = standard and table == "events" and c.CLICK in settings.objectives
        context = settings.features.context_columns if table == "events" else {}
        return cls(table, source, columns, kinds, REQUIRED[table], clicks, context)

    def is_header(self, names: list[str]) -> bool:
        present = set(map(squashed, names))
        return all({squashed(self.columns[n]), squashed(n)} & present for n in self.required)

    def locate(self, names: list[str], origin: str) -> dict[str, str]:
        """Which of a file's columns each of the lake's comes from: the mapped, else its own."""
        found = {}
        for name, mapped in self.columns.items():
            for wanted in (mapped, name):
                matches = [n for n in names if squashed(n) == squashed(wanted) and n[:2] != "__"]
                if len(matches) > 1 and (wanted not in matches or f"{wanted} " in matches):
                    raise DataError(f"{origin} has two columns called {wanted}. Rename one.")
                if matches:
                    found[name] = wanted if wanted in matches else matches[0]
                    break
            else:
                if name in self.required:
                    raise self.missing(name, names, origin)
        return found

    def missing(self, name: str, names: list[str], origin: str) -> DataError:
        shown = ", ".join(n.strip()[:40] for n in names[:40] if n not in (LINE, FAULT))
        return DataError(
            f"{origin} has no column {self.columns[name]}. It has: {shown}. "
            f"Name the right one in data.{self.table}.columns.{name}."
        )

    def read(
        self, chunks: Iterable[pl.DataFrame], origin: str
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The rows that could be read, and the line and reason of each that could not."""
        parts = [self._convert(chunk, origin) for chunk in chunks]
        rows, rejected = (
            pl.concat(side, how="vertical_relaxed") for side in zip(*parts, strict=True)
        )
        return rows, rejected

    def parse(self, cells: pl.DataFrame, origin: str) -> tuple[pl.DataFrame, list[pl.Expr]]:
        """Typed columns, and expressions over them that give a reason where a cell is bad."""
        parsed, reasons = [], list[pl.Expr]()
        for name, column in self.locate(cells.columns, origin).items():
            source, kind = self.source, self.kinds[name]
            if squashed(column) != squashed(self.columns[name]):
                # Under watchnext's name, a column is in watchnext's units.
                source = Source(**source.model_dump(include={"decimal", "time_zone", "date_order"}))
            raw = values.replaced(cells[column].alias(name), source)
            parsed.append(values.parse(raw, kind, source))
            bad = values.unreadable(raw, parsed[-1], kind)
            if bad.any():
                shown = pl.lit("...") if raw.dtype.is_nested() else pl.lit(raw.cast(pl.String))
                advice = values.expected(name, kind, self.table)
                reason = pl.concat_str(
                    pl.lit(f"{name} (column {column.strip()}): '"),
                    shown.str.slice(0, 60),
                    pl.lit(f"' is not {advice}"),
                )
                reasons.append(pl.when(pl.lit(bad)).then(reason))
        return pl.DataFrame(parsed), reasons

    def _convert(self, cells: pl.DataFrame, origin: str) -> tuple[pl.DataFrame, pl.DataFrame]:
        rows, reasons = self.parse(cells, origin)
        rows = rows.rename(self.context, strict=False)
        blank = rows.select(pl.all_horizontal(pl.all().is_null())).to_series()
        unread = pl.coalesce(pl.lit(cells[FAULT]), *reasons)
        ignored = pl.lit(blank) & unread.is_null()
        if SESSION in rows:
            visitor = pl.lit("session:") + pl.col(SESSION)
            rows = rows.with_columns(pl.col(c.USER).fill_null(visitor)).drop(SESSION)
        rules = self._rules(rows)
        if self._lists_watches(rows):
            rows = rows.with_columns(pl.when(pl.col(c.ITEM).is_not_null()).then(1).alias(c.CLICK))
        if isinstance(self.source, EventSource) and EVENT_TYPE in rows:
            rows, unknown, skipped = actions.spread(rows, self.source)
            ignored, rules = ignored | pl.lit(skipped), [pl.lit(unknown), *rules]
        rows = rows.with_columns(
            cells[LINE], pl.coalesce(unread, *rules).alias(REASON), ignored.alias("__ignored")
        ).filter(~pl.col("__ignored"))
        rejected = rows.filter(pl.col(REASON).is_not_null()).select(LINE, REASON)
        rows = rows.filter(pl.col(REASON).is_null()).drop(LINE, REASON, "__ignored")
        return self._typed(rows), rejected

    def _lists_watches(self, rows: pl.DataFrame) -> bool:
        """A file with no click column, given to a log that has one, is of watches."""
        pieces = {c.REQUEST, EVENT_TYPE, *feedback_in(rows.columns)} - {c.WATCH_SECONDS, c.RATING}
        return self.watches_click and not pieces & {*rows.columns}

    def _rules(self, rows: pl.DataFrame) -> list[pl.Expr]:
        rules: list[pl.Expr] = []
        for name in self.required:
            empty = pl.col(name).is_null()
            if name == c.ITEM and c.QUERY in rows:
                empty &= pl.col(c.QUERY).is_null()
            rules.append(pl.when(empty).then(pl.lit(f"{name} is empty")))
        if self.table != "events" and rows.width > 1:
            # It would become a video with no past, which the sources of fresh ones recommend.
            key = pl.col(self.required[0])
            words = (name for name in rows.columns if not rows[name].dtype.is_numeric())
            said = pl.sum_horizontal(pl.col(name).is_not_null() for name in words)
            total = key.str.contains(r"(?i)^(grand |sub-?)?totals?:?$") & (said == 1)
            rules.append(pl.when(total).then(pl.lit("it is a spreadsheet's row of totals")))
        for name in {c.TIME, c.VALID_FROM} & set(rows.columns):
            reason = pl.concat_str(
                pl.lit(f"{name}: "),
                pl.col(name).dt.to_string("%Y-%m-%d %H:%M UTC"),
                pl.lit(f" is in the future (see data.{self.table}.time_zone and .units.{name})"),
            )
            future = rows[name] > datetime.now(UTC) + CLOCK_SKEW
            if future.any():
                rules.append(pl.when(pl.lit(future)).then(reason))
        return rules

    def _typed(self, rows: pl.DataFrame) -> pl.DataFrame:
        if self.table == "events":
            return rows.cast({name: event_type(name) for name in rows.columns})
        return rows.cast({c.AVAILABLE: pl.Boolean}) if c.AVAILABLE in rows else rows
