"""Spreads weight from a user's videos over a graph: to co-watched videos, topics or channels."""

from dataclasses import dataclass

import numpy as np
from numba import njit

from watchnext.components.retrieval.source import Nominations
from watchnext.features.ids import Array, new_slots, slot_of
from watchnext.features.signals import WATCH
from watchnext.features.state import Queries


@dataclass(frozen=True)
class Graph:
    """Node i links to `target[start[i]:end[i]]`."""

    target: Array
    strength: Array
    start: Array
    end: Array

    def spread(self, seeds: Nominations, depth: Array) -> Nominations:
        links = (self.target, self.strength, self.start, self.end)
        found = Nominations.empty(depth)
        asked = (seeds.item, seeds.strength, seeds.start, seeds.end)
        _spread(*asked, *links, found.item, found.strength, found.start, found.end)
        return found


def seeds(queries: Queries, fade: float) -> Nominations:
    """Recent watches, each `fade` times the next. The video being watched outweighs them all."""
    watches, context = queries.recent(WATCH), queries.context_item
    lists = (watches.values, watches.start, watches.end, context.values, context.start, context.end)
    sizes = watches.lengths + context.lengths
    found = Nominations.empty(sizes)
    _seeds(*lists, fade, found.item, found.strength, found.start)
    return found


@njit(cache=True)
def _seeds(
    watched: Array,
    start: Array,
    end: Array,
    context: Array,
    context_start: Array,
    context_end: Array,
    fade: float,
    item: Array,
    weight: Array,
    first: Array,
) -> None:
    for query in range(len(start)):
        at, current, total = first[query], 1.0, 1.0
        for entry in range(end[query] - 1, start[query] - 1, -1):
            item[at], weight[at] = watched[entry], current
            at, total, current = at + 1, total + current, current * fade
        if context_end[query] > context_start[query]:
            item[at], weight[at] = context[context_start[query]], total


@njit(cache=True)
def strongest(strength: Array, count: int) -> Array:
    """The positions of the `count` largest values, largest first.

    A heap by hand, because Numba takes ten seconds to compile NumPy's partition and argsort.
    """
    size = min(count, len(strength))
    heap = np.empty(size, np.int64)
    for position in range(size):
        heap[position] = position
    for root in range(size // 2, -1, -1):
        _sink(heap, strength, root, size)
    for position in range(size, len(strength)):
        if strength[position] > strength[heap[0]]:
            heap[0] = position
            _sink(heap, strength, 0, size)
    for last in range(size - 1, 0, -1):
        heap[0], heap[last] = heap[last], heap[0]
        _sink(heap, strength, 0, last)
    return heap


@njit(cache=True)
def _sink(heap: Array, strength: Array, node: int, size: int) -> None:
    while 2 * node + 1 < size:
        child = 2 * node + 1
        if child + 1 < size and strength[heap[child + 1]] < strength[heap[child]]:
            child += 1
        if strength[heap[node]] <= strength[heap[child]]:
            break
        heap[node], heap[child], node = heap[child], heap[node], child


@njit(cache=True)
def _spread(
    seed: Array,
    weight: Array,
    seed_start: Array,
    seed_end: Array,
    target: Array,
    strength: Array,
    start: Array,
    end: Array,
    item: Array,
    score: Array,
    first: Array,
    stop: Array,
) -> None:
    for query in range(len(first)):
        links = 0
        for node in seed[seed_start[query] : seed_end[query]]:
            links += end[node] - start[node] if node >= 0 else 0
        slots = new_slots(links)
        place, found = np.empty(len(slots), np.int32), 0
        reached, total = np.empty(links, np.int32), np.empty(links, np.float32)
        for entry in range(seed_start[query], seed_end[query]):
            node = seed[entry]
            for link in range(start[node], end[node] if node >= 0 else 0):
                if target[link] < 0:
                    continue
                slot = slot_of(slots, target[link])
                if slots[slot] < 0:
                    slots[slot], place[slot], reached[found] = target[link], found, target[link]
                    total[found] = 0
                    found += 1
                total[place[slot]] += weight[entry] * strength[link]
        at = first[query]
        for best in strongest(total[:found], stop[query] - at):
            item[at], score[at] = reached[best], total[best]
            at += 1
        stop[query] = at
