"""Some rows of a log, with only the parts of its histories that those rows can see."""

from dataclasses import dataclass, replace

import numpy as np

from watchnext.features.attributes import Catalog
from watchnext.features.ids import Array, Lists
from watchnext.features.log import Log
from watchnext.features.state import ENGAGED_KINDS, Items, Queries


@dataclass(frozen=True)
class Excerpt:
    """Stands in for the log in a training step, with its rows numbered from 0."""

    queries: Queries
    catalog: Catalog
    item: Array
    time: Array
    page_time: Array

    @classmethod
    def of(cls, log: Log, rows: Array) -> "Excerpt":
        queries = log.queries_at(rows)
        history = queries.history
        kept, moved = _covered(len(history.time), queries.start, queries.end)
        history = replace(
            history,
            offsets=moved[history.offsets],
            **{name: getattr(history, name)[kept] for name in ("time", "value", "amount")},
        )
        lists = {name: part for name, part in vars(queries).items() if isinstance(part, Lists)}
        queries = replace(
            queries,
            history=history,
            start=moved[queries.start],
            end=moved[queries.end],
            **{name: _trimmed(part) for name, part in lists.items()},  # type: ignore[arg-type]
        )
        return cls(queries, log.catalog, log.item[rows], log.time[rows], log.page_time[rows])

    def queries_at(self, rows: Array) -> Queries:
        return self.queries.take(rows)


def only_engaged(items: Items) -> Items:
    """Without the rest of each item's audience, which together is every watch of the log."""
    watchers, likers = (items.engaged(kind) for kind in ENGAGED_KINDS)
    return replace(items, watchers=watchers, likers=likers)


def _trimmed(lists: Lists) -> Lists:
    kept, moved = _covered(len(lists.values), lists.start, lists.end)
    return Lists(lists.ids, lists.values[kept], moved[lists.start], moved[lists.end])


def _covered(size: int, start: Array, end: Array) -> tuple[Array, Array]:
    """Which positions are in any range, and where each moves to when the others are gone."""
    opened, closed = (np.bincount(edge.ravel(), minlength=size + 1) for edge in (start, end))
    kept = np.cumsum(opened - closed)[:size] > 0
    return kept, np.append(0, np.cumsum(kept))
