"""Every list that the service has answered with, for training, experiments and `explain`."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Final

import orjson
import polars as pl

from watchnext.components.data.inbox import RECEIVED, SEQ
from watchnext.components.data.journal import Journal
from watchnext.components.data.schema import TIME_TYPE
from watchnext.core import columns as c
from watchnext.core.errors import DataError

PLACEMENT: Final = (*c.CONTEXT, c.CONTEXT_ITEM)


@dataclass(slots=True)
class Served:
    received: int
    request_id: str
    call: str
    user_id: str | None
    timestamp: int
    device: str | None
    surface: str | None
    region: str | None
    context_item_id: str | None
    salt: str | None
    group: str
    arm: str
    model_version: str | None = None
    degraded: bool = False
    failed: bool = False
    latency_ms: float = 0
    context: str | None = None
    """From `packed_context`."""
    items: Sequence[str] = ()
    detail: Any = None
    """Why each item was shown: anything that orjson can write."""


_FIELDS: Final = tuple(Served.__dataclass_fields__)
_TYPES: Final = {
    "timestamp": "BIGINT",
    "degraded": "BOOLEAN",
    "failed": "BOOLEAN",
    "latency_ms": "DOUBLE PRECISION",
    "detail": "BYTEA",
}


def new_request_id(received: int) -> str:
    """Ids sort by time, so their index grows at one end and also finds a period's lists."""
    return f"{received:014x}{secrets.token_hex(9)}"


def packed_context(values: Mapping[str, Any], ranked: Sequence[str], served: Sequence[str]) -> str:
    """JSON with a list for each column: of one value, or of one for each video `served`.

    A list among `values` follows the order of `ranked`, as the caller gave them.
    """
    first = {item: place for place, item in reversed(list(enumerate(ranked)))}
    return orjson.dumps(
        {
            name: [value[first[item]] for item in served] if isinstance(value, list) else [value]
            for name, value in values.items()
        }
    ).decode()


class ServedLog(Journal):
    FILE = "served.db"
    TABLES: ClassVar = {"lists": {name: _TYPES.get(name, "TEXT") for name in _FIELDS[1:]}}
    INDEXES = ("lists (request_id)",)
    DURABLE = False

    def append(self, lists: Sequence[Served]) -> None:
        rows = [
            (
                *(getattr(served, name) for name in _FIELDS[:-2]),
                orjson.dumps(served.items).decode(),
                orjson.dumps(served.detail, option=orjson.OPT_SERIALIZE_NUMPY),
            )
            for served in lists
        ]
        with self.database.writing():
            erased = self._tombstones.erased([served.user_id for served in lists])
            self._insert(
                "lists",
                [r for r, served in zip(rows, lists, strict=True) if served.user_id not in erased],
            )

    def find(self, request_id: str) -> Served:
        found = self.query("SELECT * FROM lists WHERE request_id = ?", request_id)
        if not found:
            raise DataError(
                f"{self.database} has no request {request_id!r}. Give the request_id of a reply "
                "from this workspace's service, within serving.keep_days."
            )
        _, *fields, items, detail = found[0]
        return Served(*fields, orjson.loads(items), orjson.loads(detail))  # type: ignore[call-arg]

    def exposures(self, salt: str) -> pl.DataFrame:
        """The requests of known users while the experiment with this salt ran."""
        schema = {
            c.USER: pl.String,
            c.TIME: pl.Int64,
            "group": pl.String,
            "model_version": pl.String,
            "latency_ms": pl.Float64,
            "failed": pl.Int8,
        }
        rows = self.frame(
            schema, "FROM lists WHERE salt = ? AND user_id NOTNULL ORDER BY seq", salt
        )
        return rows.cast({c.TIME: TIME_TYPE, "failed": pl.Boolean})

    def latest(self, count: int) -> pl.DataFrame:
        """How the last requests fared, newest first."""
        schema = {
            "received": pl.Int64,
            c.USER: pl.String,
            "arm": pl.String,
            "latency_ms": pl.Float64,
            "degraded": pl.Int8,
            "failed": pl.Int8,
        }
        return self.frame(schema, "FROM lists ORDER BY seq DESC LIMIT ?", count)

    def lists(self, after: int, since: int, request_ids: Sequence[str]) -> pl.DataFrame:
        """Those numbered above `after`, those received from `since` on, and those named."""
        schema = {
            "seq": pl.Int64,
            "received": pl.Int64,
            c.TIME: pl.Int64,
            **dict.fromkeys((c.REQUEST, "call", c.USER, *PLACEMENT, "context", "items"), pl.String),
        }
        wanted = (
            "SELECT seq FROM lists WHERE seq > ? "
            "UNION SELECT seq FROM lists WHERE request_id >= ? "
            f"UNION SELECT seq FROM lists WHERE request_id IN ({self.database.ELEMENTS})"
        )
        values = after, f"{since:014x}", orjson.dumps(request_ids).decode()
        rows = self.frame(schema, f"FROM lists WHERE seq IN ({wanted}) ORDER BY seq", *values)
        return rows.rename({"seq": SEQ, "received": RECEIVED}).with_columns(
            pl.col(c.TIME).cast(TIME_TYPE), pl.col("items").str.json_decode(pl.List(pl.String))
        )
