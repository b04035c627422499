"""The Python interface to a workspace's models."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.recommender.bundle import Bundle
from watchnext.components.recommender.funnel import Funnel, Scored
from watchnext.components.recommender.similar import similar_items
from watchnext.components.training.registry import Registry
from watchnext.core.errors import DataError, ModelError
from watchnext.core.workspace import Workspace
from watchnext.features.clock import to_micros
from watchnext.features.rows import Context, UserRow, items_from, queries_from
from watchnext.features.state import Queries
from watchnext.features.store import Snapshot, Store


class Recommendation(NamedTuple):
    item_id: str
    score: float


def open_bundle(workspace: Workspace, version: str | None = None) -> tuple[str, Bundle]:
    """That version, or else the champion."""
    version = version or DeploymentRecord(workspace).read().champion
    if version is None:
        raise ModelError(f"{workspace.root} has no champion yet. Run `watchnext run` first.")
    return version, Bundle.open(Registry(workspace).fetch(version))


class Recommender:
    def __init__(self, bundle: Bundle, store: Store | None, version: str) -> None:
        """With no `store`, items are as the bundle has them and every user is new."""
        snapshot = Snapshot.read(store.items_file) if store else bundle.items()
        self.store, self.version, self.layout = store, version, snapshot.layout
        self.funnel = Funnel(bundle.model(), items_from(snapshot.rows, snapshot.layout))
        self.ids = self.funnel.items.catalog.ids

    @classmethod
    def open(cls, workspace: str | Path = ".", version: str | None = None) -> "Recommender":
        opened = Workspace.open(workspace)
        version, bundle = open_bundle(opened, version)
        return cls(bundle, Store(opened.feast), version)

    def recommend(
        self, user_id: str, k: int = 10, timestamp: datetime | None = None
    ) -> list[Recommendation]:
        return self._listed(self.funnel.recommend(self._query(user_id, timestamp), k))

    def rank(
        self, user_id: str, item_ids: Sequence[str], timestamp: datetime | None = None
    ) -> list[Recommendation]:
        queries, item = self._query(user_id, timestamp), self.ids.index(item_ids)
        pool = self.funnel.locate(queries, np.zeros(len(item), np.int64), item)
        return self._listed(self.funnel.score(queries, pool).top(len(item)))

    def similar(self, item_id: str, k: int = 10) -> list[Recommendation]:
        if self.ids.index([item_id])[0] < 0:
            raise DataError(f"The catalogue has no item {item_id!r}.")
        context = Context(None, self.layout.end, context_item_id=item_id)
        row = {"watched_item_ids": [item_id], "watched_at": [0]}
        item, score = similar_items(self.funnel, self.queries([row], [context]), k)
        return [Recommendation(self.ids.names[i], s) for i, s in zip(item, score.tolist(), strict=True)]

    def queries(self, rows: Sequence[UserRow], contexts: Sequence[Context]) -> Queries:
        limit = self.funnel.model.settings.features.history_length
        return queries_from(rows, contexts, self.ids, self.layout, limit)

    def _query(self, user_id: str, timestamp: datetime | None) -> Queries:
        time = self.layout.end if timestamp is None else to_micros(timestamp)
        row = self.store.read_user(user_id) if self.store else {}
        return self.queries([row], [Context(user_id, time)])

    def _listed(self, scored: Scored) -> list[Recommendation]:
        names = [self.ids.names[item] for item in scored.pool.item]
        return list(map(Recommendation, names, scored.score.tolist()))
