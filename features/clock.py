"""Times are microseconds since the epoch. Popularity and age run on the data's own clock."""

from datetime import UTC, datetime, timedelta
from time import time_ns

import numpy as np
import polars as pl

from watchnext.features.ids import Array

SECOND = 1_000_000
HOUR = 3_600 * SECOND
DAY = 24 * HOUR
NEVER = -(2**62)
FOREVER = 2**62
# The clock trails the log by this many events, so fewer stray ones cannot move it.
LAG = 50
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def clock_at(sorted_times: Array, times: Array) -> Array:
    """The watermark at each of `times`, from strictly earlier events alone."""
    if not len(sorted_times):
        return np.zeros(len(times), np.int64)
    return sorted_times[np.maximum(np.searchsorted(sorted_times, times) - LAG, 0)]


def watermark(sorted_times: Array) -> int:
    return int(clock_at(sorted_times, np.array([FOREVER]))[0])


def micros(times: pl.Series) -> Array:
    """A missing time becomes `NEVER`."""
    return times.dt.epoch("us").fill_null(NEVER).to_numpy(writable=True)


def to_micros(moment: datetime) -> int:
    """A time with no zone is UTC."""
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def wall_clock() -> int:
    return time_ns() // 1_000


def to_datetime(time: int) -> datetime:
    return _EPOCH + timedelta(microseconds=int(time))
