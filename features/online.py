"""Writes Feast's SQLite online store a column at a time, in the layout that Feast reads.

Feast's own writer goes through pandas, checks each element in Python and runs a statement a cell.
"""

import sqlite3
from datetime import datetime
from pathlib import Path
from typing import Any

import polars as pl
from feast.infra.key_encoding_utils import serialize_entity_key
from feast.protos.feast.types.EntityKey_pb2 import EntityKey
from feast.protos.feast.types.Value_pb2 import Value

from watchnext.features.rows import CHANGED_AT

_FIELDS: dict[Any, str] = {
    pl.String: "string",
    pl.Int64: "int64",
    pl.Float32: "float",
    pl.Float64: "double",
}
LOCK_WAIT_SECONDS = 30


def entity_key(name: str, value: str) -> EntityKey:
    return EntityKey(join_keys=[name], entity_values=[Value(string_val=value)])


def encoded(column: pl.Series) -> list[bytes]:
    """Each cell as a serialised Feast `Value`. No cell may be null."""
    value, cells = Value(), []
    if not isinstance(column.dtype, pl.List):
        field = f"{_FIELDS[column.dtype.base_type()]}_val"
        for cell in column.to_list():
            setattr(value, field, cell)
            cells.append(value.SerializeToString())
        return cells
    field = f"{_FIELDS[column.dtype.inner.base_type()]}_list_val"
    flat, start = column.filter(column.list.len() > 0).explode().to_list(), 0
    empty = Value(**{field: {}}).SerializeToString()  # type: ignore[arg-type]
    for end in column.list.len().cum_sum().to_list():
        if end == start:
            cells.append(empty)
            continue
        value = Value()
        getattr(value, field).val.extend(flat[start:end])
        cells.append(value.SerializeToString())
        start = end
    return cells


class SqliteRows:
    def __init__(self, file: Path, config: Any) -> None:
        """`config` is the Feast repository's, whose `apply` makes the tables."""
        self._config, self._database = config, sqlite3.connect(file, LOCK_WAIT_SECONDS)
        self._database.execute("PRAGMA journal_mode = WAL")  # or requests would wait for each write

    def write(self, view: str, rows: pl.DataFrame, key: str, now: datetime) -> None:
        """All of `rows` or none of them."""
        names = sorted(rows.drop(key, CHANGED_AT).columns)
        # One statement an entity: its key and times are bound once, as ?1, ?2 and ?3.
        cells = ", ".join(f"(?1, {_literal(n)}, ?{at}, ?2, ?3)" for at, n in enumerate(names, 4))
        statement = (
            f"INSERT INTO {self._table(view)} (entity_key, feature_name, value, event_ts, "
            f"created_ts) VALUES {cells} ON CONFLICT DO UPDATE SET value = excluded.value, "
            "event_ts = excluded.event_ts, created_ts = excluded.created_ts"
        )
        # Feast stores a UTC time as if it were local, and reads it back the same way.
        changed = [int(t.timestamp()) for t in rows[CHANGED_AT].dt.replace_time_zone(None)]
        written = [int(now.replace(tzinfo=None).timestamp())] * len(rows)
        columns = (self._keys(rows[key]), changed, written, *(encoded(rows[n]) for n in names))
        with self._database:
            self._database.executemany(statement, zip(*columns, strict=True))

    def delete(self, view: str, ids: pl.Series) -> None:
        statement = f"DELETE FROM {self._table(view)} WHERE entity_key = ?"
        with self._database:
            self._database.executemany(statement, ((key,) for key in self._keys(ids)))

    def scrub(self) -> None:
        self._database.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._database.close()

    def _table(self, view: str) -> str:
        return f"{self._config.project}_{view}"

    def _keys(self, ids: pl.Series) -> list[bytes]:
        version, name = self._config.entity_key_serialization_version, ids.name
        return [serialize_entity_key(entity_key(name, value), version) for value in ids.to_list()]


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
