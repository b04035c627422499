"""Cuts the log into the source fit, ranker fit, validation and gate windows."""

from dataclasses import dataclass

import numpy as np

from watchnext.core.errors import DataError
from watchnext.features.log import Log

MIN_WATCHES = 20
# A held-out window is this share of the log, or less once it has enough events and returning
# users, or half as much again while it has too few of them.
SHARE, ENOUGH_EVENTS, ENOUGH_USERS, FEW_USERS = 0.1, 15_000, 500, 30
RANKER_SHARE, RANKER_EVENTS = 0.35, 500_000


@dataclass(frozen=True)
class Timeline:
    """Each window starts at its time and ends before the next. The first starts with the log."""

    ranker: int
    validation: int
    gate: int
    end: int

    @classmethod
    def cut(cls, log: Log) -> "Timeline":
        count = len(log.time)
        if count:
            gate = _held_out(log, count, 1)
            validation = _held_out(log, gate, 2)
            ranker = _moment(log, validation - min(int(RANKER_SHARE * count), RANKER_EVENTS))
        if not count or log.watched[:validation].sum() < MIN_WATCHES:
            raise DataError(
                f"The log has {int(log.watched.sum())} watches at {len(np.unique(log.time))} "
                f"different times, which leaves fewer than {MIN_WATCHES} to train on before the "
                "latest are held out. Ingest more. Until then the service answers with trending."
            )
        ranker = ranker if log.watched[:ranker].any() else validation
        times = np.append(log.time, log.end)
        return cls(int(times[ranker]), int(times[validation]), int(times[gate]), log.end)


def steps(log: Log, start: int, end: int, count: int) -> list[int]:
    """`start`, `end`, and the times between that split their events into `count` equal parts."""
    rows = log.between(start, end)
    inner = log.time[rows[len(rows) * np.arange(1, count) // count]].tolist() if len(rows) else []
    return sorted({start, *inner, end})


def _moment(log: Log, row: int) -> int:
    """The first row of that row's moment, since events of one moment are never parted."""
    return int(np.searchsorted(log.time, log.time[np.clip(row, 0, len(log.time) - 1)]))


def _held_out(log: Log, stop: int, enough: int) -> int:
    usual = max(int(SHARE * len(log.time)), 1)
    size = min(usual, max(enough * ENOUGH_EVENTS, len(log.time) // 200))
    while True:
        start = _moment(log, stop - size)
        watchers = np.unique(log.user[start:stop][log.watched[start:stop]])
        returning = np.isin(watchers, log.user[:start]).sum()
        wanted, most = (ENOUGH_USERS, usual) if size < usual else (FEW_USERS, int(1.5 * usual))
        if returning >= wanted or size >= most:
            return start
        size = min(int(size * 1.25) + 1, most)
