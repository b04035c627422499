"""What is known of users and items at a moment, whether it comes from the log or from Feast."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from watchnext.features.attributes import Catalog, Features
from watchnext.features.clock import FOREVER
from watchnext.features.history import History
from watchnext.features.ids import Array, Lists
from watchnext.features.signals import LIKED, WATCH

ENGAGED_KINDS = (WATCH, LIKED)


@dataclass(frozen=True)
class Queries:
    """A batch of users, each at a time and in a context."""

    user: Lists
    time: Array
    history: History
    start: Array  # [queries, kinds]: the part of each list that features may see
    end: Array
    watched: Lists  # every earlier watch, past the cap too
    searches: Lists
    traits: Lists
    numbers: Features
    context: Lists  # `device=…`, `surface=…` and `region=…`, and the workspace's own
    device: Lists
    context_item: Lists
    context_numbers: Features | None = None

    def __len__(self) -> int:
        return len(self.time)

    def recent(self, kind: str) -> Lists:
        return self.history.lists(kind, self.start, self.end)

    def take(self, rows: Array | slice) -> "Queries":
        return Queries(
            **{
                name: part if name == "history" or part is None else _take(part, rows)
                for name, part in vars(self).items()
            }
        )


@dataclass(frozen=True)
class Items:
    """A batch of items, each at a time. A snapshot holds the whole catalogue, in order."""

    catalog: Catalog
    kinds: tuple[str, ...]
    engaged_users: int
    index: Array
    row: Array  # the version of the item's attributes
    clock: Array
    first_seen: Array
    counts: Array  # [items, kinds]
    amounts: Array  # [items, kinds]
    last_watched: Array  # on the clock
    decayed: Array  # [items, half-lives], as of `last_watched`
    traffic: Array  # [items, half-lives]: decayed watches of all items together
    watchers: Lists
    likers: Lists
    as_of: int = FOREVER - 1  # of a snapshot of the log's past

    def __len__(self) -> int:
        return len(self.index)

    def take(self, rows: Array | slice) -> "Items":
        return replace(self, **{name: _take(getattr(self, name), rows) for name in _PER_ITEM})

    def lists_only(self) -> "Items":
        """Without the wide statistics, which are large and spent once features are made."""
        empty = np.empty((len(self), 0), np.float32)
        return replace(self, counts=empty, amounts=empty, decayed=empty, traffic=empty)

    @staticmethod
    def join(parts: Sequence["Items"]) -> "Items":
        """Batches of one log, end to end."""
        joined = {name: _join([getattr(part, name) for part in parts]) for name in _PER_ITEM}
        return replace(parts[0], **joined)

    def engaged(self, kind: str) -> Lists:
        return (self.watchers if kind == WATCH else self.likers).sample(self.engaged_users)

    @cached_property
    def open_from(self) -> Array:
        """When each item may first be recommended. One that only later events name never may."""
        known = (self.first_seen < FOREVER) | self.catalog.listed[self.row]
        return np.where(known, self.catalog.open_from[self.row], FOREVER)


_PER_ITEM = tuple(Items.__dataclass_fields__)[3:-1]


def _take(part: Any, rows: Array | slice) -> Any:
    return part[rows] if isinstance(part, np.ndarray) else part.take(rows)


def _join(parts: list[Any]) -> Any:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    return replace(
        parts[0], start=_join([p.start for p in parts]), end=_join([p.end for p in parts])
    )
