"""Which ids get an embedding: the most active ones in a span of the log."""

import numpy as np

from watchnext.features.ids import Array, Ids, Lists
from watchnext.features.log import Log

# A trait that fewer users or videos share is an id by another name.
MIN_OWNERS = 3


def vocabularies(log: Log, rows: Array, limit: int) -> dict[str, Array]:
    """The keys of each id space. Ids with no event among `rows` are retired."""
    catalog, until = log.catalog, log.time[rows[-1:]]
    items = np.bincount(log.item[rows], minlength=len(catalog.ids))
    users = np.bincount(log.user[rows], minlength=len(log.users.ids))
    versions = catalog.rows(np.arange(len(items)), np.repeat(until, len(items)))
    people = log.queries(np.arange(len(users)), np.repeat(until, len(users)))
    # Contexts are few and frequent, so a sample finds them all.
    context = log.queries_at(rows[:: max(len(rows) // 50_000, 1)]).context
    traits = [
        _counted(catalog.traits.take(versions), items, MIN_OWNERS),
        _counted(people.traits, users, MIN_OWNERS),
        _counted(context, np.ones(len(context)), MIN_OWNERS),
    ]
    return {
        "item": _top(limit, (catalog.ids, items)),
        "channel": _top(limit, _counted(catalog.channels.take(versions), items, 2)),
        "tag": _top(limit, _counted(catalog.tags.take(versions), items, 2)),
        "trait": _top(limit, *traits),
        "search": _top(limit, _counted(people.searches, users, 2)),
    }


def _counted(lists: Lists, activity: Array, min_owners: int) -> tuple[Ids, Array]:
    values, owner = lists.flat()
    events = np.bincount(values, activity[owner], len(lists.ids))
    owners = np.bincount(values, activity[owner] > 0, len(lists.ids))
    return lists.ids, np.where(owners >= min_owners, events, 0)


def _top(limit: int, *counted: tuple[Ids, Array]) -> Array:
    keys = np.concatenate([ids.keys for ids, _ in counted])
    counts = np.concatenate([counts for _, counts in counted])
    best = np.lexsort((keys, -counts))[:limit]
    return np.unique(keys[best[counts[best] >= 2]])
