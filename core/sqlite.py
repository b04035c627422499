"""Tables in an SQLite file that several processes append to, and read without waiting."""

import fcntl
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

from watchnext.core.errors import StoreError


class Sqlite:
    """`Postgres` has the same methods, and takes the same statements."""

    ELEMENTS: Final = "SELECT value FROM json_each(?)"
    """The members of a JSON array of strings."""

    def __init__(self, path: Path, creation: Sequence[str], durable: bool) -> None:
        self.path, self._creation, self._durable = path, creation, durable
        self._local = threading.local()

    def __str__(self) -> str:
        return str(self.path)

    @staticmethod
    def numbered(table: str, columns: str, first: int) -> list[str]:
        """Creates a table whose rows get a rising `seq`."""
        return [
            f"CREATE TABLE {table} (seq INTEGER PRIMARY KEY AUTOINCREMENT, {columns})",
            f"INSERT INTO sqlite_sequence VALUES ('{table}', {first})",
        ]

    def exists(self) -> bool:
        return hasattr(self._local, "connection") or self.path.exists()

    def query(self, sql: str, *values: Any, hurried: bool = False) -> list[Any]:
        """Nothing, until the first write has made the file."""
        if not self.exists():
            return []
        try:
            return self._connection().execute(sql, values).fetchall()
        except (sqlite3.Error, OSError) as error:
            raise self._failed(error) from None

    def query_each(self, sql: str, values: Iterable[Sequence[Any]]) -> list[list[Any]]:
        return [self.query(sql, *each) for each in values]

    def insert(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Within `writing`. Each connection numbers its rows from the clock on, so that a table
        restored from a backup stays ahead of its readers' cursors."""
        if table not in (raised := vars(self._local).setdefault("raised", set())):
            sql = "UPDATE sqlite_sequence SET seq = max(seq, ?) WHERE name = ?"
            self._connection().execute(sql, (time.time_ns() // 1000, table))
            raised.add(table)
        names, marks = ", ".join(f'"{name}"' for name in columns), ", ".join("?" * len(columns))
        self._connection().executemany(f"INSERT INTO {table} ({names}) VALUES ({marks})", rows)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A transaction. Writers take turns, so rows are numbered in the order of their commits."""
        try:
            connection = self._connection()
            with self._turn(), connection:
                connection.execute("BEGIN IMMEDIATE")
                yield
        except (sqlite3.Error, OSError) as error:
            raise self._failed(error) from None

    def purge(self, tables: Sequence[str]) -> None:
        """Leaves no trace of deleted rows in the file or its write-ahead log."""
        with self._turn():
            # Page splits leave copies of index entries in free space, which only this clears.
            self.query("VACUUM")
            self.query("PRAGMA wal_checkpoint(TRUNCATE)")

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
        connection.execute(f"PRAGMA synchronous = {'FULL' if self._durable else 'NORMAL'}")
        if not connection.execute("PRAGMA user_version").fetchone()[0]:
            with self._turn():
                if not connection.execute("PRAGMA user_version").fetchone()[0]:
                    script = ["PRAGMA journal_mode = WAL", "BEGIN", *self._creation]
                    connection.executescript(";".join([*script, "PRAGMA user_version = 1; COMMIT"]))
        self._local.connection = connection
        return connection

    def _failed(self, error: Exception) -> StoreError:
        vars(self._local).clear()
        return StoreError(f"Cannot use {self.path}: {error}. Check the file and its disk.")
