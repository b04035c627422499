"""Filters each source's nominations and pools them, keeping where every source put each video."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numba import njit

from watchnext.components.retrieval.source import Nominations
from watchnext.features.ids import Array, Lists, new_slots, slot_of

# How far down each source's list a candidate's rank is looked up.
DEPTH = 150


@dataclass(frozen=True)
class Pool:
    """Pairs of query and item, grouped by query."""

    query: Array
    item: Array
    rank: Array  # [pairs, sources], from 1; 0 where the source did not reach the item
    strength: Array  # [pairs, sources], from 0 at the source's last video to 1 at its first
    match: Array  # [pairs, the sources' `matches`]

    def __len__(self) -> int:
        return len(self.item)

    def take(self, pairs: Array | slice) -> "Pool":
        return Pool(*(column[pairs] for column in vars(self).values()))


def places(query: Array) -> Array:
    """Each pair's place within its query, from 0."""
    place: Array = np.arange(len(query)) - np.searchsorted(query, query)
    return place


@dataclass(frozen=True)
class Shortlists:
    """Each source's best admissible videos, [sources, queries, depth], padded with -1."""

    item: Array
    strength: Array
    matches: Sequence[Callable[[Array, Array], Array]]

    @classmethod
    def admit(
        cls,
        nominations: Sequence[Nominations],
        blocked: Sequence[Lists],
        open_from: Array,
        time: Array,
        depth: int,
    ) -> "Shortlists":
        """Leaves out videos in any `blocked` list of the query, and those not yet open."""
        flat = [lists.flat() for lists in blocked] or [(np.empty(0, "i4"), np.empty(0, "i8"))]
        values, owner = (np.concatenate(part) for part in zip(*flat, strict=True))
        if len(flat) > 1:
            order = np.argsort(owner, kind="stable")
            values, owner = values[order], owner[order]
        bounds = np.searchsorted(owner, np.arange(len(time) + 1))
        shape = (len(nominations), len(time), depth)
        item, strength = np.full(shape, -1, np.int32), np.zeros(shape, np.float32)
        for source, n in enumerate(nominations):
            offered = (n.item, n.strength, n.start, n.end)
            _admit(*offered, values, bounds, open_from, time, item[source], strength[source])
        return cls(item, strength, [n.match for n in nominations if n.match is not None])

    def pool(self, quotas: Array) -> Pool:
        """The union of each source's first `quotas` videos."""
        return self.locate(*_union(self.item, quotas))

    def locate(self, query: Array, item: Array) -> Pool:
        matches = [np.empty((len(item), 0), np.float32), *(m(query, item) for m in self.matches)]
        places = _locate(self.item, self.strength, query, item)
        return Pool(query, item, *places, np.concatenate(matches, axis=1))


@njit(cache=True)
def _admit(
    item: Array,
    strength: Array,
    start: Array,
    end: Array,
    blocked: Array,
    bounds: Array,
    open_from: Array,
    time: Array,
    kept: Array,
    kept_strength: Array,
) -> None:
    for query in range(len(time)):
        slots, count = new_slots(bounds[query + 1] - bounds[query]), 0
        for video in blocked[bounds[query] : bounds[query + 1]]:
            if video >= 0:
                slots[slot_of(slots, video)] = video
        for entry in range(start[query], end[query]):
            video = item[entry]
            if video >= 0 and open_from[video] <= time[query] and slots[slot_of(slots, video)] < 0:
                kept[query, count], kept_strength[query, count] = video, strength[entry]
                count += 1
                if count == kept.shape[1]:
                    break
        if count:
            best, worst = kept_strength[query, 0], kept_strength[query, min(count, DEPTH) - 1]
            for place in range(count):
                above = kept_strength[query, place] - worst
                kept_strength[query, place] = above / (best - worst) if best > worst else 1.0


@njit(cache=True)
def _union(lists: Array, quotas: Array) -> tuple[Array, Array]:
    most = lists.shape[1] * quotas.sum()
    query, item, count = np.empty(most, np.int64), np.empty(most, np.int32), 0
    for asker in range(lists.shape[1]):
        slots = new_slots(quotas.sum())
        for source, quota in enumerate(quotas):
            for video in lists[source, asker, :quota]:
                slot = slot_of(slots, video)
                if video >= 0 and slots[slot] < 0:
                    slots[slot], query[count], item[count] = video, asker, video
                    count += 1
    return query[:count], item[:count]


@njit(cache=True)
def _locate(lists: Array, strengths: Array, query: Array, item: Array) -> tuple[Array, Array]:
    rank = np.zeros((len(item), len(lists)), np.float32)
    strength = np.zeros_like(rank)
    first = 0
    while first < len(item):
        asker, stop = query[first], first
        while stop < len(item) and query[stop] == asker:
            stop += 1
        for source in range(len(lists)):
            slots = new_slots(DEPTH)
            places = np.empty(len(slots), np.int32)
            for place, video in enumerate(lists[source, asker, :DEPTH]):
                if video >= 0:
                    slot = slot_of(slots, video)
                    slots[slot], places[slot] = video, place
            for pair in range(first, stop):
                slot = slot_of(slots, item[pair])
                if slots[slot] >= 0:
                    rank[pair, source] = places[slot] + 1
                    strength[pair, source] = strengths[source, asker, places[slot]]
        first = stop
    return rank, strength
