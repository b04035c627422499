"""Reads a SQL query, from where the last batch stopped."""

import os
import re
from collections.abc import Iterator
from datetime import date, datetime
from pathlib import Path
from typing import Any

import polars as pl

from watchnext.components.data.files import CHUNK_ROWS, numbered
from watchnext.core.errors import DataError, SettingsError
from watchnext.core.settings.data import Source

Mark = int | float | str


def is_database(path: str) -> bool:
    return bool(re.match(r"(sqlite|postgres(ql)?)(\+\w+)?://|\$\{?\w+\}?$", path))


def has_password(path: str) -> bool:
    return bool(re.search(r"://[^/@]*:[^$].*@|[?&]password=[^$]", path))


class Query:
    def __init__(self, source: Source, root: Path, table: str) -> None:
        self.source, self.root, self.key = source, root, f"data.{table}"
        self.mark: Mark | None = None
        """The highest value of the incremental column among the rows read."""
        if has_password(source.path or ""):
            raise SettingsError(
                f"{self.key}.path holds a password. Put it in the environment: set PGPASSWORD, "
                "or write $NAME in its place."
            )
        if not source.query:
            raise SettingsError(f"Set {self.key}.query to the SELECT statement for {source.path}.")

    def chunks(self, since: Mark | None = None) -> Iterator[pl.DataFrame]:
        import sqlalchemy as sql

        engine = self._engine()
        # A colon in the user's statement is text, not a parameter.
        statement = str(self.source.query).strip().rstrip(";").replace(":", r"\:")
        statement = f"SELECT * FROM ({statement}\n) AS source"
        column = self.source.incremental
        if column and since is not None:
            name = engine.dialect.identifier_preparer.quote_identifier(column)
            statement += f" WHERE source.{name} >= :since OR source.{name} IS NULL"
        try:
            with engine.connect() as connection:
                options = {"stream_results": True, "postgresql_readonly": True}
                result = connection.execution_options(**options).execute(
                    sql.text(statement), {"since": since}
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
        highest = max((value for value in values if value is not None), default=None)
        if highest is not None:
            mark = highest if isinstance(highest, int | float) else str(highest)
            self.mark = mark if self.mark is None else max(self.mark, mark)  # type: ignore[type-var]

    def _engine(self) -> Any:
        import sqlalchemy as sql

        text = os.path.expandvars(str(self.source.path))
        if unset := re.search(r"\$\{?(\w+)", str(self.source.path)):
            if unset[1] not in os.environ:
                raise SettingsError(f"{self.key}.path needs {unset[1]} in the environment.")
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
        return pl.Series(name, values, strict=False)
    # UUIDs, decimals, and SQLite's columns of mixed types lose nothing as text.
    return pl.Series(name, [None if value is None else str(value) for value in values], pl.String)
