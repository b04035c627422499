"""The events and items that the service has accepted, until and after `ingest` takes them.

Beside each event goes its effect on the histories, as entries added and taken back. Requests lay
those over Feast's rows, so they neither merge events nor wait for an ingest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Final

import orjson
import polars as pl

from watchnext.components.data.journal import Journal
from watchnext.components.data.merge import merge_events
from watchnext.components.data.schema import (
    DESCRIPTIVE,
    FOLLOWS,
    READ_ONLY,
    TIME_TYPE,
    event_type,
    feedback_in,
)
from watchnext.core import columns as c
from watchnext.core.settings.objectives import Objective
from watchnext.core.workspace import Workspace
from watchnext.features import signals as s
from watchnext.features.clock import SECOND, wall_clock

Row = dict[str, Any]
"""Columns of a table under the lake's names, with times in microseconds."""
Change = tuple[str, str, int, float, int]
"""Kind, item (or search token), time, amount, and 1 for an entry added or -1 for one taken back."""

SEQ: Final = "seq__"
RECEIVED: Final = "received__"
# An event with nothing to tell it by is a retry when its exact twin came this recently.
RETRY_WINDOW: Final = 600 * SECOND
_OF_PAIR: Final = (
    "SELECT body, timestamp, received FROM events WHERE user_id = ? AND item_id = ? ORDER BY seq"
)
_BETWEEN: Final = "WHERE seq > ? AND seq <= ? ORDER BY seq"
_CHANGE: Final = {
    c.USER: pl.String,
    s.KIND: pl.String,
    c.ITEM: pl.String,
    c.TIME: pl.Int64,
    s.AMOUNT: pl.Float64,
    "sign": pl.Int64,
}


@dataclass(frozen=True)
class Cursor:
    """The last row of each log that the lake reflects."""

    events: int = 0
    signals: int = 0
    items: int = 0
    settled: int = 0
    """Events up to this one have had their time for further feedback."""
    lists: int = 0

    @classmethod
    def of(cls, saved: Mapping[str, Any] | None) -> "Cursor":
        return cls(**(saved or {}))


class Inbox(Journal):
    FILE = "inbox.db"
    TABLES: ClassVar = {
        "events": {c.USER: "TEXT", c.ITEM: "TEXT", c.TIME: "BIGINT", "body": "TEXT"},
        "signals": {
            **dict.fromkeys((c.USER, s.KIND, c.ITEM), "TEXT"),
            **{c.TIME: "BIGINT", s.AMOUNT: "DOUBLE PRECISION", "sign": "INTEGER"},
        },
        "items": {c.ITEM: "TEXT", c.AVAILABLE: "BOOLEAN", "body": "TEXT"},
    }
    INDEXES = ("events (user_id, item_id)", "signals (user_id, seq)")
    DURABLE = True

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.objectives = workspace.settings.logged
        self._context = workspace.settings.features.context_columns.values()

    def add_events(self, rows: Sequence[Row]) -> None:
        """On the disk when it returns. Repeats and forgotten users are left out."""
        with self.database.writing():
            now, erased = wall_clock(), self._tombstones.erased([row[c.USER] for row in rows])
            pairs = [(row[c.USER], row.get(c.ITEM, "")) for row in rows]
            asked = list(dict.fromkeys(pairs))
            known: dict[tuple[str, str], dict[str, int]] = {}
            earlier: list[tuple[str, int]] = []
            for pair, found in zip(asked, self.database.query_each(_OF_PAIR, asked), strict=True):
                known[pair] = {body: received for body, _, received in found}
                earlier += [(body, time) for body, time, _ in found if pair[1]]
            added: list[tuple[int, str, str, int, str]] = []
            for pair, row in zip(pairs, rows, strict=True):
                body = orjson.dumps(row, option=orjson.OPT_SORT_KEYS).decode()
                since = 0 if row.keys() & {c.EVENT, c.REQUEST, c.TIME} else now - RETRY_WINDOW
                if known[pair].get(body, -1) < since and pair[0] not in erased:
                    known[pair][body] = now
                    # A microsecond apart, so that a batch keeps its order.
                    time = row.get(c.TIME, now - len(rows) + len(added))
                    added.append((now, *pair, time, body))
            if added:
                changes = self._changes(earlier, [(body, time) for *_, time, body in added])
                self._insert("events", added)
                self._insert("signals", [(now, *change) for change in changes])

    def add_items(self, rows: Sequence[Row]) -> None:
        items = [(row[c.ITEM], row.get(c.AVAILABLE), orjson.dumps(row).decode()) for row in rows]
        with self.database.writing():
            now = wall_clock()
            self._insert("items", [(now, *item) for item in items])

    def ends(self) -> Cursor:
        """The last row of each table, at one moment."""
        latest = ", ".join(f"(SELECT coalesce(max(seq), 0) FROM {name})" for name in self.TABLES)
        return Cursor(*next(iter(self.query(f"SELECT {latest}")), ()))

    def events(self, after: int = 0, until: int = 2**62) -> pl.DataFrame:
        schema = {"seq": pl.Int64, "received": pl.Int64, c.TIME: pl.Int64, "body": pl.String}
        stored = self.frame(schema, f"FROM events {_BETWEEN}", after, until)
        rows = self._decoded(stored["body"], stored[c.TIME])
        return rows.with_columns(stored["seq"].alias(SEQ), stored["received"].alias(RECEIVED))

    def items(self, after: int = 0, until: int = 2**62) -> pl.DataFrame:
        """Rows as they were posted, oldest first, with the time of each in `RECEIVED`."""
        found = self.query(f"SELECT received, body FROM items {_BETWEEN}", after, until)
        rows = pl.DataFrame(
            [{RECEIVED: received, **orjson.loads(body)} for received, body in found],
            None if found else {RECEIVED: pl.Int64, c.ITEM: pl.String},
            infer_schema_length=None,
        )
        types = {
            c.PUBLISHED: TIME_TYPE,
            c.TAGS: pl.List(pl.String),
            c.EMBEDDING: pl.List(pl.Float32),
        }
        return rows.with_columns(pl.col(n).cast(kind) for n, kind in types.items() if n in rows)

    def withdrawn(self, after: int) -> list[str]:
        sql = "SELECT item_id FROM items WHERE seq > ? AND NOT available"
        return [item_id for (item_id,) in self.query(sql, after, hurried=True)]

    def changes(self, after: int, until: int) -> pl.DataFrame:
        return self.frame(_CHANGE, f"FROM signals {_BETWEEN}", after, until)

    def changes_of(self, user_id: str, after: int) -> list[Change]:
        columns = "kind, item_id, timestamp, amount, sign"
        sql = f"SELECT {columns} FROM signals WHERE user_id = ? AND seq > ? ORDER BY seq"
        return self.query(sql, user_id, after, hurried=True)

    def _decoded(self, body: pl.Series, time: pl.Series) -> pl.DataFrame:
        names = [n for n in DESCRIPTIVE if n not in (*READ_ONLY, FOLLOWS, c.TIME)]
        names += dict.fromkeys([*c.FEEDBACK, *self.objectives, *self._context])
        rows = body.str.json_decode(pl.Struct({name: event_type(name) for name in names}))
        needed = (c.USER, c.ITEM, c.CLICK)
        given = [part for part in rows.struct.unnest() if part.name in needed or part.count()]
        return interpreted(
            pl.DataFrame([*given, time.cast(TIME_TYPE).alias(c.TIME)]), self.objectives
        )

    def _changes(
        self, earlier: list[tuple[str, int]], added: list[tuple[str, int]]
    ) -> list[tuple[Any, ...]]:
        """The history entries of these users and items with the new rows, less those without."""
        bodies, times = zip(*earlier, *earlier, *added, strict=True)
        rows = self._decoded(pl.Series(bodies), pl.Series(times))
        # One pass does both states, as if they were of different users.
        state = pl.Series(["-"] * len(earlier) + ["+"] * (len(earlier) + len(added)))
        rows = rows.with_columns((state + rows[c.USER]).alias(c.USER))
        merged = merge_events(rows, feedback_in(rows.columns))
        kinds, totals = s.kinds_for(self.objectives), dict[tuple[Any, ...], int]()
        found = s.signals(merged, self.objectives).cast({c.TIME: pl.Int64})
        entries = [(u, kinds[kind], i, t, amount) for u, i, kind, t, amount in found.iter_rows()]
        if c.QUERY in merged:
            tokens = s.search_tokens(merged).cast({c.TIME: pl.Int64})
            entries += [(u, s.SEARCH, token, t, 1.0) for u, t, token in tokens.iter_rows()]
        for user, kind, item, time, amount in entries:
            if kind == s.IMPRESSION and c.CLICK not in self.objectives:
                continue
            # A few rows cannot tell a slot's click rate, so readers put in the log's average.
            key = (user[1:], kind, item, time, 0.0 if kind == s.IMPRESSION else amount)
            totals[key] = totals.get(key, 0) + (1 if user[0] == "+" else -1)
        return sorted(((*key, sign) for key, sign in totals.items() if sign), key=lambda r: r[-1])


def interpreted(rows: pl.DataFrame, objectives: Mapping[str, Objective]) -> pl.DataFrame:
    """Says which rows are watches, and which belong to an earlier row with no request to name it.

    Where the log has clicks, a row with a request or a position and nothing else reports an
    impression, and its click stays unknown.
    """

    def has(*names: str) -> pl.Expr:
        return pl.any_horizontal(False, *(pl.col(n).is_not_null() for n in names if n in rows))

    placed, feedback = has(c.REQUEST, c.POSITION), has(*feedback_in(rows.columns))
    follows, watch = ~placed & feedback & ~has(c.CLICK), has(c.ITEM)
    if c.CLICK in objectives:
        played = pl.col(c.WATCH_SECONDS) > 0 if c.WATCH_SECONDS in rows else pl.lit(False)
        watch &= played.fill_null(False) | ~(placed | feedback)
    else:
        follows &= ~has(c.WATCH_SECONDS, c.RATING)
    click = pl.coalesce(c.CLICK, pl.when(watch).then(pl.lit(1, pl.Float32)))
    rows = rows.with_columns(click, pl.when(follows & has(c.ITEM)).then(True).alias(FOLLOWS))
    return rows if rows[FOLLOWS].count() else rows.drop(FOLLOWS)
