"""How much of a user's history shares a group (a channel, a topic) with a candidate."""

import numpy as np
from numba import njit

from watchnext.features.attributes import Attributes, version_at
from watchnext.features.clock import NEVER, SECOND
from watchnext.features.ids import Array, Lists, new_slots, slot_of

MEASURES = ("count", "share", "recency")
# An entry's weight in `share` against the one after it, so that recent tastes count for more.
FADE = 0.95


def affinity(
    history_item: Array,
    history_time: Array | None,
    start: Array,
    end: Array,
    groups: Lists,
    catalog: Attributes,
    now: Array,
    query: Array,
    item: Array,
) -> Array:
    """`MEASURES` for each pair and each column of `start`, [pairs, kinds × measures].

    Counts and shares are means over the candidate's groups. Recency is in seconds.
    """
    time = np.empty(0, np.int64) if history_time is None else history_time
    versions = (catalog.previous, catalog.valid_from)
    lists = (groups.values, groups.start, groups.end)
    return _affinity(history_item, time, start, end, *lists, *versions, now, query, item)


@njit(cache=True)
def _affinity(
    history_item: Array,
    history_time: Array,
    start: Array,
    end: Array,
    group: Array,
    group_start: Array,
    group_end: Array,
    previous: Array,
    valid_from: Array,
    now: Array,
    query: Array,
    item: Array,
) -> Array:
    kinds = start.shape[1]
    out = np.empty((len(query), kinds * 3), np.float32)
    first = 0
    while first < len(query):
        asker, stop, wanted = query[first], first, 0
        while stop < len(query) and query[stop] == asker:
            row = version_at(previous, valid_from, item[stop], now[asker])
            wanted += group_end[row] - group_start[row]
            stop += 1
        slots = new_slots(wanted)
        for pair in range(first, stop):
            row = version_at(previous, valid_from, item[pair], now[asker])
            for member in range(group_start[row], group_end[row]):
                slots[slot_of(slots, group[member])] = group[member]
        tally = np.empty((len(slots), 2), np.float32)
        latest = np.empty(len(slots), np.int64)
        for kind in range(kinds):
            for slot in range(len(slots)):
                tally[slot, 0], tally[slot, 1], latest[slot] = 0, 0, NEVER
            weight, total = 1.0, 1.0
            for entry in range(end[asker, kind] - 1, start[asker, kind] - 1, -1):
                row = version_at(previous, valid_from, history_item[entry], now[asker])
                for member in range(group_start[row], group_end[row] if row >= 0 else 0):
                    slot = slot_of(slots, group[member])
                    if slots[slot] >= 0:
                        tally[slot, 0] += 1
                        tally[slot, 1] += weight
                        if len(history_time):
                            latest[slot] = max(latest[slot], history_time[entry])
                total += weight
                weight *= FADE
            for pair in range(first, stop):
                row = version_at(previous, valid_from, item[pair], now[asker])
                count, share, newest = 0.0, 0.0, NEVER
                for member in range(group_start[row], group_end[row] if total > 1 else 0):
                    slot = slot_of(slots, group[member])
                    count, share = count + tally[slot, 0], share + tally[slot, 1]
                    newest = max(newest, latest[slot])
                members = max(group_end[row] - group_start[row], 1)
                out[pair, 3 * kind] = count / members
                out[pair, 3 * kind + 1] = share / members / total
                out[pair, 3 * kind + 2] = (
                    (now[asker] - newest) / SECOND if newest > NEVER else np.nan
                )
        first = stop
    return out
