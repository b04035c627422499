"""Tables that the service appends to: an SQLite file, or part of `stores.database`."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import polars as pl

from watchnext.components.data.tombstones import Tombstones
from watchnext.core.postgres import Postgres
from watchnext.core.sqlite import Sqlite
from watchnext.core.workspace import Workspace
from watchnext.features.clock import wall_clock


class Journal:
    """Every table has a `seq` that rises in the order of commits, so a reader can resume."""

    FILE: ClassVar[str]
    TABLES: ClassVar[dict[str, dict[str, str]]]
    """Each one's columns after `seq` and `received`, with types that both databases know."""
    INDEXES: ClassVar[tuple[str, ...]]
    DURABLE: ClassVar[bool]

    def __init__(self, workspace: Workspace) -> None:
        self.database: Postgres | Sqlite
        if written := workspace.settings.stores.database:
            self.database = Postgres(written, next(iter(self.TABLES)), self._creation(Postgres))
        else:
            path = workspace.state / "live" / self.FILE
            self.database = Sqlite(path, self._creation(Sqlite), self.DURABLE)
        self.query = self.database.query
        self._tombstones = Tombstones(workspace)

    def frame(self, schema: dict[str, Any], rest: str, *values: Any) -> pl.DataFrame:
        names = ", ".join(f'"{name}"' for name in schema)
        return pl.DataFrame(self.query(f"SELECT {names} {rest}", *values), schema, orient="row")

    def forget(self, user_id: str) -> int:
        """Erases a user's rows, and says how many the first table had."""
        if not self.database.exists():
            return 0
        tables = [name for name, columns in self.TABLES.items() if "user_id" in columns]
        with self.database.writing():
            ((count,),) = self.query(f"SELECT count(*) FROM {tables[0]} WHERE user_id = ?", user_id)
            for table in tables:
                self.query(f"DELETE FROM {table} WHERE user_id = ?", user_id)
        self.database.purge(tables)
        return int(count)

    def trim(self, ingested: dict[str, int], before: int) -> None:
        """Drops the rows that are both in the lake and older than `before`."""
        for table, seq in ingested.items():
            sql = f"SELECT seq FROM {table} WHERE received >= ? OR seq > ? ORDER BY seq LIMIT 1"
            kept = self.query(sql, before, seq)
            if self.database.exists():
                with self.database.writing():
                    first = kept[0][0] if kept else seq + 1
                    self.query(f"DELETE FROM {table} WHERE seq < ?", first)

    def _insert(self, table: str, rows: Iterable[Sequence[Any]]) -> None:
        self.database.insert(table, ["received", *self.TABLES[table]], rows)

    def _creation(self, kind: type[Postgres | Sqlite]) -> list[str]:
        statements = []
        for table, types in self.TABLES.items():
            columns = ", ".join(f'"{name}" {type_}' for name, type_ in types.items())
            # Numbering from the clock keeps a recreated table ahead of the lake's cursor.
            statements += kind.numbered(table, f"received BIGINT, {columns}", wall_clock())
        prefix = f"CREATE INDEX {next(iter(self.TABLES))}_index"
        return statements + [f"{prefix}_{n} ON {on}" for n, on in enumerate(self.INDEXES)]
