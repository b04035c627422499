"""A model bound to the catalogue, and kept up with the inbox at a cost that follows the changes.

Counts, engaged users, attributes and availability change in place. The sources' own orders and
indexes follow when the binding is rebuilt, which the caller does away from requests.
"""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import orjson
import polars as pl

from watchnext.components.data.inbox import RECEIVED, Cursor, Inbox
from watchnext.components.recommender import overlay
from watchnext.components.recommender.asks import Conditions
from watchnext.components.recommender.filters import matching
from watchnext.components.recommender.funnel import Funnel
from watchnext.components.recommender.model import Model
from watchnext.core import columns as c
from watchnext.core.errors import StoreError
from watchnext.core.settings.pins import pinned_rules
from watchnext.core.settings.serving import RuleSettings
from watchnext.features import signals as s
from watchnext.features.attributes import Catalog
from watchnext.features.clock import FOREVER
from watchnext.features.ids import Array, Ids, Lists
from watchnext.features.rows import ATTRIBUTE, Context, UserRow, items_from, queries_from
from watchnext.features.state import Queries
from watchnext.features.store import Snapshot

# From this size a rebuild takes too long for an upload to wait for, so rows are kept spare.
LARGE_CATALOGUE = 20_000
SPARE_ROWS = 5_000
# Rebuilds for the sake of the sources take about this share of a worker's time.
REBUILD_SHARE = 0.01
UPLOADS, KEPT_FILTERS = 100, 32


class SpareIds(Ids):
    """Its last rows stand empty until a new video takes one."""

    def __init__(self, names: list[str], spare: int) -> None:
        super().__init__(names)
        self.spare = spare

    def add(self, names: list[str]) -> None:
        for index, name in enumerate(names, len(self) - self.spare):
            self.names[index], self._positions[name] = name, index
        self.spare -= len(names)
        vars(self).pop("series", None)


class Progress(NamedTuple):
    """What a binding has taken from the inbox."""

    applied: Cursor
    end: int
    uploads: list[str]
    changed: pl.DataFrame


class Binding:
    def __init__(
        self,
        model: Model,
        rules: RuleSettings,
        snapshot: Snapshot,
        inbox: Inbox | None,
        earlier: "Binding | Progress | None" = None,
    ) -> None:
        """`earlier`, a binding of the same snapshot, spares reading the inbox from the start."""
        started = time.thread_time()
        self.inbox, self.snapshot, self.layout = inbox, snapshot, snapshot.layout
        self.rules = pinned_rules(rules, model.facts.pins)
        self.quotas: dict[str, int] = dict(zip(model.sources, model.quotas.tolist(), strict=True))
        self.lock = threading.Lock()
        """Held by a request, and by a change in place."""
        self.ingested = Cursor.of(snapshot.origin.get("cursor"))
        shown = snapshot.rows.select(pl.sum(f"{s.IMPRESSION}_{n}") for n in ("amount", "count"))
        self.impression_amount = float((shown.item(0, 0) + 1) / (shown.item(0, 1) + 4))
        self.applied: Cursor = earlier.applied if earlier else self.ingested
        self.end: int = earlier.end if earlier else self.layout.end
        """The first moment at which the log and the inbox are all in the past."""
        self.uploads: list[str] = earlier.uploads if earlier else []
        self.changed: pl.DataFrame = earlier.changed if earlier else snapshot.rows.clear()
        try:
            if news := self._news():
                self._remember(*news)
        except StoreError as error:
            logging.getLogger(__name__).warning("Live events and items are left out. %s", error)

        rows = snapshot.rows
        if len(self.changed):
            rows = rows.join(self.changed, on=c.ITEM, how="anti", maintain_order="left")
            rows = pl.concat([rows, self.changed], how="diagonal_relaxed")
        spare = SPARE_ROWS if len(rows) >= LARGE_CATALOGUE else 0
        if spare:
            blank = overlay.blank_items("\0" + pl.int_range(spare, eager=True).cast(str), rows)
            blank = blank.with_columns(pl.lit(False).alias(ATTRIBUTE + c.AVAILABLE))
            rows = pl.concat([rows, blank], how="diagonal")
        self.ids = SpareIds(rows[c.ITEM].to_list(), spare)
        self.funnel = Funnel(model, items_from(rows, self.layout, self.ids), rules)
        self.funnel.announce(self.ids.index(self.uploads))
        self.embedding_width: int = self.funnel.items.catalog.embedding.shape[1]
        self._edited = pl.DataFrame()
        self._masks: dict[bytes, Array] = {}
        self._stale = False
        self._rebuild_at = time.monotonic() + (time.thread_time() - started) / REBUILD_SHARE

    @property
    def progress(self) -> Progress:
        return Progress(self.applied, self.end, self.uploads, self.changed)

    def catch_up(self) -> bool:
        """Applies what is new in the inbox. False when that calls for a new binding."""
        if self._stale and time.monotonic() > self._rebuild_at:
            return False
        if not (news := self._news()):
            return True
        rows, posted = news[:2]
        new = rows[c.ITEM].filter(self.ids.index(rows[c.ITEM].to_list()) < 0).to_list()
        if len(new) > self.ids.spare:
            return False
        items = items_from(rows, self.layout)
        with self.lock:
            self.ids.add(new)
            index = self.ids.index(items.catalog.ids.names)
            self.funnel.update(index, items)
            self._remember(*news)
            if len(posted) or new:
                self._describe(index, items.catalog)
                self.funnel.announce(self.ids.index(self.uploads))
        self._stale = True
        return True

    def withdraw(self) -> bool:
        """Closes the videos marked unavailable since the last catch-up, and says if it could."""
        try:
            names = self.inbox.withdrawn(self.applied.items) if self.inbox else []
        except StoreError:
            return False
        if names:
            index, items = self.ids.index(names), self.funnel.items
            index = index[index >= 0]
            items.open_from[index] = items.catalog.open_from[index] = FOREVER
        return True

    def queries(self, rows: Sequence[UserRow], contexts: Sequence[Context]) -> Queries:
        limit = self.funnel.model.settings.features.history_length
        return queries_from(rows, contexts, self.ids, self.layout, limit)

    def allowed(self, conditions: Conditions | None) -> Array | None:
        if not conditions:
            return None
        key = orjson.dumps(conditions, option=orjson.OPT_SORT_KEYS)
        mask = self._masks.pop(key, None)
        self._masks[key] = self._matching(conditions) if mask is None else mask
        if len(self._masks) > KEPT_FILTERS:
            del self._masks[next(iter(self._masks))]
        return self._masks[key]

    def _matching(self, conditions: Conditions) -> Array:
        frame, edited = self.funnel.items.catalog.frame, self._edited
        schema = pl.Schema({**edited.schema, **frame.schema})
        test = matching(conditions, schema)

        def passing(rows: pl.DataFrame) -> Array:
            rows = rows.match_to_schema(schema, missing_columns="insert")
            return rows.with_columns(test.alias("\0"))["\0"].to_numpy(writable=True)

        mask = passing(frame)
        if len(edited):
            mask[self.ids.index(edited[c.ITEM].to_list())] = passing(edited)
        return mask

    def _news(self) -> tuple[pl.DataFrame, pl.DataFrame, int, Cursor] | None:
        """The changed videos' whole rows, the posts, the latest time, and the inbox's end."""
        old = self.applied
        if self.inbox is None:
            return None
        ends = self.inbox.ends()
        if ends.signals <= old.signals and ends.items <= old.items:
            return None
        changes, posted = (
            self.inbox.changes(old.signals, ends.signals),
            self.inbox.items(old.items, ends.items),
        )
        latest = max([0, *changes[c.TIME].top_k(1), *posted[RECEIVED].top_k(1)])
        changes = changes.filter(pl.col(s.KIND).is_in(self.layout.kinds))
        names = pl.concat([posted[c.ITEM], changes[c.ITEM]]).unique(maintain_order=True)
        wanted = pl.col(c.ITEM).is_in(names.implode())
        stored = self.snapshot.rows.filter(wanted)
        rows = pl.concat([self.changed.filter(wanted), stored], how="diagonal_relaxed")
        rows = rows.unique(c.ITEM, keep="first", maintain_order=True)
        new = names.filter(~names.is_in(rows[c.ITEM].implode()))
        rows = overlay.with_attributes(pl.concat([rows, overlay.blank_items(new, rows)]), posted)
        rows = overlay.with_activity(rows, changes, self.layout, self.impression_amount)
        uploads = posted.with_columns(new=pl.col(c.ITEM).is_in(new.implode()))
        reached = replace(
            old, signals=max(ends.signals, old.signals), items=max(ends.items, old.items)
        )
        return rows, uploads, latest, reached

    def _remember(
        self, rows: pl.DataFrame, posted: pl.DataFrame, latest: int, ends: Cursor
    ) -> None:
        kept = self.changed.join(rows, on=c.ITEM, how="anti", maintain_order="left")
        self.changed = pl.concat([kept, rows], how="diagonal_relaxed", rechunk=True)
        newest = posted.filter("new")[c.ITEM].tail(UPLOADS).reverse()
        self.uploads = list(dict.fromkeys([*newest, *self.uploads]))[:UPLOADS]
        self.applied, self.end = ends, max(self.end, latest + 1)

    def _describe(self, index: Array, new: Catalog) -> None:
        """Gives these rows of the bound catalogue the attributes that `new` has for them."""
        items = self.funnel.items
        items.open_from[index] = items.catalog.open_from[index] = new.open_from
        for grouping in ("channels", "tags"):
            patched = _patched(getattr(items.catalog, grouping), index, getattr(new, grouping))
            setattr(items.catalog, grouping, patched)
        edited = pl.concat([new.frame, self._edited], how="diagonal_relaxed")
        edited = edited.unique(c.ITEM, keep="first")
        schema = items.catalog.frame.schema
        self._edited = edited.cast({n: schema[n] for n in edited.columns if n in schema})
        items.catalog.edited = self._edited
        self._masks.clear()


def _patched(lists: Lists, index: Array, new: Lists) -> Lists:
    """A group that the catalogue has not had yet is left out until the next binding."""
    values, owner = new.flat()
    codes = lists.ids.index(new.ids.names)[values]
    lengths = np.bincount(owner[codes >= 0], minlength=len(index))
    start, end = lists.start.copy(), lists.end.copy()
    end[index] = len(lists.values) + np.cumsum(lengths)
    start[index] = end[index] - lengths
    return Lists(lists.ids, np.append(lists.values, codes[codes >= 0]), start, end)
