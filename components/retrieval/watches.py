"""The watches that the counting sources learn from."""

from dataclasses import dataclass

import numpy as np

from watchnext.features.ids import Array, Ids, entries
from watchnext.features.log import Log
from watchnext.features.signals import WATCH

# A watch counts half once this share of the log has come after it.
HALF_LIFE_SHARE = 0.35


@dataclass(frozen=True)
class Watches:
    """By user and then time, among the most watched videos."""

    keys: Array  # of the videos, which `item` indexes
    user: Array
    item: Array
    time: Array
    weight: Array

    @classmethod
    def before(cls, log: Log, until: int, vocabulary: int) -> "Watches":
        history, count = log.by_user, len(log.users.ids)
        lists = history.lists(WATCH, *history.before(np.arange(count), np.full(count, until)))
        at, user = entries(lists.start, lists.end)
        item, time = history.value[at], history.time[at]
        weight = recency(log, time, until)
        activity = np.bincount(item, weight, len(log.catalog.ids))
        top = most_active(log.catalog.ids, activity, vocabulary)
        place = np.full(len(activity), -1, np.int32)
        place[top] = np.arange(len(top))
        kept = place[item] >= 0
        return cls(
            log.catalog.ids.keys[top], user[kept], place[item][kept], time[kept], weight[kept]
        )


def recency(log: Log, time: Array, until: int) -> Array:
    later = 1 - np.searchsorted(log.time, time) / max(int(np.searchsorted(log.time, until)), 1)
    return np.asarray(0.5 ** (later / HALF_LIFE_SHARE), np.float32)


def most_active(ids: Ids, activity: Array, most: int) -> Array:
    top = np.lexsort((ids.keys, -activity))[:most]
    return np.compress(activity[top] > 0, top)
