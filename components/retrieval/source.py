"""What a candidate source is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from torch import nn

from watchnext.features.ids import Array
from watchnext.features.log import Log
from watchnext.features.state import Items, Queries


@dataclass(frozen=True)
class Nominations:
    """Query i's videos, best first, are `item[start[i]:end[i]]`. An item of -1 is skipped."""

    item: Array
    strength: Array
    start: Array
    end: Array
    match: Callable[[Array, Array], Array] | None = None
    """Scores any pairs of query and item, nominated or not: [pairs, the source's `matches`]."""

    @classmethod
    def empty(cls, sizes: Array) -> "Nominations":
        """Room for lists of these sizes, for a kernel to fill."""
        end = sizes.cumsum()
        total = end[-1] if len(end) else 0
        return cls(np.empty(total, np.int32), np.empty(total, np.float32), end - sizes, end)

    @classmethod
    def shared(cls, item: Array, strength: Array, queries: int) -> "Nominations":
        """The same list for everyone."""
        return cls(item, strength, np.zeros(queries, np.int64), np.full(queries, len(item)))


Nominate = Callable[[Queries, Array], Nominations]
"""Takes queries and how many videos each needs."""


class Source(nn.Module):
    """Whatever a source learns goes in buffers, by id key, and is saved with the bundle."""

    matches: Mapping[str, float] = {}
    """Log-odds that it can give for any video, each with the weight that the ranker starts at."""

    def learn(self, log: Log, until: int) -> None:
        """Learns from events before `until`."""

    def bind(self, items: Items, trending: Array) -> Nominate:
        """Readies the source for a snapshot. `trending` is each item's decayed watch count."""
        raise NotImplementedError
