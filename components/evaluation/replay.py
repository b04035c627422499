"""Requests that the log implies, each with the videos that its user went on to watch."""

from dataclasses import dataclass

import numpy as np

from watchnext.components.retrieval.pool import Pool
from watchnext.components.training import loop
from watchnext.features.ids import Array, entries
from watchnext.features.log import Log
from watchnext.features.state import Queries

# A request made at a watch is answered for by this many of the user's watches from then on.
NEXT_WATCHES = 10


@dataclass(frozen=True)
class Replay:
    """Query `query[i]` was followed by the watch in row `row[i]` of the log, of `item[i]`."""

    queries: Queries
    query: Array
    row: Array
    item: Array

    def __len__(self) -> int:
        return len(self.queries)

    def part(self, start: int, size: int) -> "Replay":
        kept = slice(*np.searchsorted(self.query, [start, start + size]))
        queries = self.queries.take(slice(start, start + size))
        return Replay(queries, self.query[kept] - start, self.row[kept], self.item[kept])

    def parts(self, size: int) -> list["Replay"]:
        return [self.part(start, size) for start in range(0, len(self), size)]

    def outcomes(self, pool: Pool) -> Array:
        """For each pair of the pool, its position in `row`, or -1 if it was not watched."""
        watched = np.append(_pairs(self.query, self.item), np.iinfo(np.int64).max)
        order, asked = np.argsort(watched, kind="stable"), _pairs(pool.query, pool.item)
        found = order[np.searchsorted(watched[order], asked)]
        return np.where(watched[found] == asked, found, -1)


def at_cut(log: Log, rows: Array, time: int, users: Array) -> Replay:
    """`users` (sorted) all ask at `time`. `rows` are the watches that count."""
    rows = rows[np.isin(log.user[rows], users)]
    queries = log.queries(users.astype(np.int32), np.full(len(users), time))
    return _first_watches(log, queries, np.searchsorted(users, log.user[rows]), rows)


def at_watches(log: Log, asked: Array, rows: Array) -> Replay:
    """The requests behind the watches `asked`, with their context. `rows` holds later watches."""
    queries = log.queries_at(asked)
    rows = rows[np.argsort(log.user[rows], kind="stable")]
    order = _pairs(log.user[rows], rows)
    start = np.searchsorted(order, _pairs(log.user[asked], asked))
    end = np.searchsorted(log.user[rows], log.user[asked], "right")
    # What follows a given video is the very next watch, not the rest of the visit.
    reach = np.where(queries.context_item.lengths > 0, 1, NEXT_WATCHES)
    at, query = entries(start, np.minimum(end, start + reach))
    return _first_watches(log, queries, query, rows[at])


def watchers(log: Log, rows: Array, time: int, returning: bool, most: int) -> Array:
    """A sample of the users in `rows` who have, or have not, an event before `time`."""
    users = np.unique(log.user[rows])
    start, end = log.by_user.before(users, np.full(len(users), time))
    return loop.sample(users[(end > start).any(axis=1) == returning], most)


def watches(log: Log, start: int, end: int) -> Array:
    rows = log.between(start, end)
    return np.compress(log.watched[rows], rows)


def _first_watches(log: Log, queries: Queries, query: Array, rows: Array) -> Replay:
    pairs, first = np.unique(_pairs(query, log.item[rows]), return_index=True)
    item, owner = queries.watched.flat()
    first = first[~np.isin(pairs, _pairs(owner, item))]
    return Replay(queries, query[first], rows[first], log.item[rows[first]])


def _pairs(left: Array, right: Array) -> Array:
    pairs: Array = (left.astype(np.int64) << 32) | right
    return pairs
