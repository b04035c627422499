"""An SQLite file that several processes append to, and read without waiting."""

import fcntl
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import polars as pl

from watchnext.core.errors import WatchnextError
from watchnext.features.clock import wall_clock


class JournalError(WatchnextError):
    """The inbox or the served log cannot be read or written."""


class Journal:
    """Every table has a `seq` that rises in the order of commits, so a reader can resume."""

    TABLES: ClassVar[dict[str, str]]
    INDEXES: ClassVar[tuple[str, ...]]
    DURABLE: ClassVar[bool]

    def __init__(self, path: Path) -> None:
        self.path = path
        self._local = threading.local()

    def query(self, sql: str, *values: Any) -> list[Any]:
        """Nothing, until the first write has made the file."""
        if not hasattr(self._local, "connection") and not self.path.exists():
            return []
        try:
            return self._connection().execute(sql, values).fetchall()
        except (sqlite3.Error, OSError) as error:
            raise self._failed(error) from None

    def frame(self, schema: dict[str, Any], rest: str, *values: Any) -> pl.DataFrame:
        names = ", ".join(f'"{name}"' for name in schema)
        return pl.DataFrame(self.query(f"SELECT {names} {rest}", *values), schema, orient="row")

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        try:
            connection = self._connection()
            with self._turn(), connection:
                connection.execute("BEGIN IMMEDIATE")
                yield connection
        except (sqlite3.Error, OSError) as error:
            raise self._failed(error) from None

    def forget(self, user_id: str) -> int:
        """Leaves no trace of the user in the file or its write-ahead log."""
        if not self.path.exists():
            return 0
        tables = [name for name, columns in self.TABLES.items() if "user_id" in columns]
        with self.writing() as connection:
            removed = [
                connection.execute(f"DELETE FROM {table} WHERE user_id = ?", (user_id,)).rowcount
                for table in tables
            ]
        with self._turn():
            # Page splits leave copies of index entries in free space, which only this clears.
            self.query("VACUUM")
            self.query("PRAGMA wal_checkpoint(TRUNCATE)")
        return removed[0]

    def trim(self, ingested: dict[str, int], before: int) -> None:
        """Drops the rows that are both in the lake and older than `before`."""
        for table, seq in ingested.items():
            sql = f"SELECT seq FROM {table} WHERE received >= ? OR seq > ? ORDER BY seq LIMIT 1"
            kept = self.query(sql, before, seq)
            if self.path.exists():
                with self.writing() as connection:
                    first = kept[0][0] if kept else seq + 1
                    connection.execute(f"DELETE FROM {table} WHERE seq < ?", (first,))

    @contextmanager
    def _turn(self) -> Iterator[None]:
        # SQLite's own wait is a sleep and a retry, under which a busy writer starves the others.
        with self.path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _connection(self) -> sqlite3.Connection:
        if (found := getattr(self._local, "connection", None)) is not None:
            return found  # type: ignore[no-any-return]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(self.path, timeout=30, isolation_level=None)
        connection.execute(f"PRAGMA synchronous = {'FULL' if self.DURABLE else 'NORMAL'}")
        if not connection.execute("PRAGMA user_version").fetchone()[0]:
            with self._turn():
                if not connection.execute("PRAGMA user_version").fetchone()[0]:
                    connection.executescript(";".join(self._creation()))
        self._local.connection = connection
        return connection

    def _creation(self) -> Sequence[str]:
        key = "seq INTEGER PRIMARY KEY AUTOINCREMENT, received INTEGER"
        return [
            "PRAGMA journal_mode = WAL",
            "BEGIN",
            *(f"CREATE TABLE {name} ({key}, {columns})" for name, columns in self.TABLES.items()),
            *(f"CREATE INDEX index_{n} ON {on}" for n, on in enumerate(self.INDEXES)),
            # Numbering from the clock keeps a recreated file ahead of the lake's cursor.
            *(f"INSERT INTO sqlite_sequence VALUES ('{n}', {wall_clock()})" for n in self.TABLES),
            "PRAGMA user_version = 1",
            "COMMIT",
        ]

    def _failed(self, error: Exception) -> JournalError:
        vars(self._local).pop("connection", None)
        return JournalError(f"Cannot use {self.path}: {error}. Check the file and its disk.")
