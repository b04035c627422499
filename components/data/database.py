"""Reads a SQL query, from where the last batch stopped."""

import heapq
import os
import re
from collections.abc import Iterator
from datetime import date, datetime
from pathlib import Path
from typing import Any, Final

import polars as pl

from watchnext.components.data.files import CHUNK_ROWS, numbered
from watchnext.core.addresses import has_password
from watchnext.core.errors import DataError, SettingsError
from watchnext.core.settings.data import Source

Mark = int | float | str
OVERLAP: Final = 1_000
"""The last rows are read again, since a slow transaction can commit behind a faster one."""


def is_database(path: str) -> bool:
    return bool(re.match(r"(sqlite|postgres(ql)?)(\+\w+)?://|\$\{?\w+\}?$", path))


class Query:
    def __init__(self, source: Source, root: Path, table: str) -> None:
        self.source, self.root, self.key = source, root, f"data.{table}"
        self._highest: list[Any] = []
        if has_password(source.path or ""):
            raise SettingsError(
                f"{self.key}.path holds a password. Put it in the environment: set PGPASSWORD, "
                "or write $NAME in its place."
            )
        if not source.query:
            raise SettingsError(f"Set {self.key}.query to the SELECT statement for {source.path}.")

    def marks(self) -> tuple[Mark, Mark] | None:
        """After a read: the incremental column's value to resume from, and its highest."""
        if not self._highest:
            return None
        low, high = (
            value if isinstance(value, int | float) else str(value)
            for value in (self._highest[-1], self._highest[0])
        )
        return low, high

    def chunks(
        self, since: Mark | None = None, after: Mark | None = None
    ) -> Iterator[pl.DataFrame]:
        """The rows whose incremental column is at least `since` and more than `after`."""
        import sqlalchemy as sql

        engine = self._engine()
        # A colon in the user's statement is text, not a parameter.
        statement = str(self.source.query).strip().rstrip(";").replace(":", r"\:")
        statement = f"SELECT * FROM ({statement}\n) AS source"
        column = self.source.incremental
        name = f"source.{engine.dialect.identifier_preparer.quote_identifier(column or '')}"
        limits = {f"{name} >= :since": since, f"{name} > :after": after}
        if tests := [test for test, limit in limits.items() if limit is not None]:
            statement += f" WHERE {' AND '.join(tests)} OR {name} IS NULL"
        try:
            with engine.connect() as connection:
                options = {"stream_results": True, "postgresql_readonly": True}
                result = connection.execution_options(**options).execute(
                    sql.text(statement), {"since": since, "after": after}
                )
                names, line = list(result.keys()), 1
                if column and column not in names:
                    raise SettingsError(
                        f"{self.key}.incremental: the query has no column {column!r}, "
                        f"only {', '.join(names)}."
                    )
                for rows in result.partitions(CHUNK_ROWS):
                    cells = dict(zip(names, zip(*rows, strict=True), strict=True))
                    if column:
                        self._advance(cells[column])
                    frame = pl.DataFrame([_series(name, cells[name]) for name in cells])
                    yield numbered(frame.lazy(), line).collect()
                    line += len(rows)
                if line == 1:
                    yield numbered(pl.LazyFrame(schema=dict.fromkeys(names, pl.String))).collect()
        except sql.exc.SQLAlchemyError as error:
            cause = str(getattr(error, "orig", error)).strip().splitlines()[0]
            raise DataError(
                f"The query on {self.source.path} failed: {cause}. "
                f"Check {self.key}.path and {self.key}.query."
            ) from None
        finally:
            engine.dispose()

    def _advance(self, values: tuple[Any, ...]) -> None:
        known = [value for value in values if value is not None]
        try:
            self._highest = heapq.nlargest(OVERLAP, self._highest + known)
        except TypeError:
            raise DataError(
                f"{self.key}.incremental: {self.source.incremental} mixes numbers and text. "
                "Cast it in the query, or name another column."
            ) from None

    def _engine(self) -> Any:
        import sqlalchemy as sql

        text = os.path.expandvars(str(self.source.path))
        for variable in re.findall(r"\$\{?(\w+)", str(self.source.path)):
            if variable not in os.environ:
                raise SettingsError(f"{self.key}.path needs {variable} in the environment.")
        try:
            url = sql.make_url(text)
        except (sql.exc.ArgumentError, ValueError):
            raise SettingsError(f"{self.key}.path is not a database URL.") from None
        if url.get_backend_name() == "sqlite":
            # Read-only, which also keeps SQLite from creating a file that is missing.
            address = (self.root / (url.database or "")).as_uri()
            url = url.set(database=address, query={"mode": "ro", "uri": "true"})
        elif url.drivername in ("postgres", "postgresql"):
            url = url.set(drivername="postgresql+psycopg")
        try:
            return sql.create_engine(url)
        except (ImportError, sql.exc.NoSuchModuleError):
            raise SettingsError(
                f"{self.key}.path needs a database driver. For PostgreSQL, run "
                "`pip install 'psycopg[binary]'`."
            ) from None


def _series(name: str, values: tuple[Any, ...]) -> pl.Series:
    types = set(map(type, values)) - {type(None)}
    if len(types) == 1 and types <= {int, float, str, bool, date, datetime, list}:
        series = pl.Series(name, values, strict=False)
        if series.null_count() == values.count(None):
            return series
    # UUIDs, decimals, and SQLite's columns of mixed types lose nothing as text.
    return pl.Series(name, [None if value is None else str(value) for value in values], pl.String)
