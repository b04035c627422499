"""A workspace's model, ready to answer: in Python, for the CLI, and inside the service."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError

from watchnext.components.data.inbox import Change, Inbox
from watchnext.components.data.journal import JournalError
from watchnext.components.experiments.assignment import bucket
from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.recommender import asks as a
from watchnext.components.recommender.answers import (
    Answer,
    Recommendation,
    UnknownItemError,
    explained,
)
from watchnext.components.recommender.binding import Binding
from watchnext.components.recommender.bundle import Bundle
from watchnext.components.recommender.exploration import Exploration
from watchnext.components.recommender.fallback import empty_snapshot, trending_model
from watchnext.components.recommender.funnel import FRESH, Scored
from watchnext.components.recommender.online import OnlineReader, Stamp, stamp_of
from watchnext.components.recommender.overlay import changed_user
from watchnext.components.recommender.similar import similar_items
from watchnext.components.training.registry import Registry
from watchnext.core.errors import DataError, ModelError
from watchnext.core.settings import Settings
from watchnext.core.workspace import Workspace
from watchnext.features.clock import HOUR, to_micros
from watchnext.features.ids import Array, Lists
from watchnext.features.rows import Context, UserRow, queries_from
from watchnext.features.signals import WATCH
from watchnext.features.state import Queries
from watchnext.features.store import Snapshot, Store

A = TypeVar("A", bound=a.Ask)
log = logging.getLogger(__name__)


def open_bundle(workspace: Workspace, version: str | None = None) -> tuple[str, Bundle]:
    """That version, or else the champion."""
    version = version or DeploymentRecord(workspace).read().champion
    if version is None:
        raise ModelError(f"{workspace.root} has no champion yet. Run `watchnext run` first.")
    return version, Bundle.open(Registry(workspace).fetch(version))


class Recommender:
    """One model version, with the workspace's latest features and live events. Thread-safe."""

    def __init__(
        self,
        bundle: Bundle | None,
        workspace: Workspace | None,
        version: str | None,
        settings: Settings | None = None,
    ) -> None:
        """With no bundle it gives trending. With no workspace, items are as the bundle has them
        and every user is new."""
        self.bundle, self.version = bundle, version
        self.model = bundle.model() if bundle else trending_model()
        self.settings = workspace.settings if workspace else settings or Settings()
        self.store = Store(workspace.feast) if workspace else None
        self.inbox = Inbox(workspace) if workspace else None
        self._online = OnlineReader(workspace.feast) if workspace else None
        self._refreshing = threading.Lock()
        self._stamp = self._snapshot_stamp()
        self.binding = self._bind(self._snapshot())
        quotas = zip(self.model.sources, self.model.quotas.tolist(), strict=True)
        self._names = {"quotas": dict(quotas), "objectives": list(self.model.settings.objectives)}

    @classmethod
    def open(cls, workspace: str | Path = ".", version: str | None = None) -> "Recommender":
        opened = Workspace.open(workspace)
        version, bundle = open_bundle(opened, version)
        return cls(bundle, opened, version)

    def recommend(
        self, user_id: str | None = None, k: int = 10, **options: Any
    ) -> list[Recommendation]:
        """`options` are the other fields of `POST /recommend`."""
        return self._ask(a.RecommendAsk, user_id=user_id, k=k, **options)

    def rank(
        self, user_id: str | None, item_ids: Sequence[str], **options: Any
    ) -> list[Recommendation]:
        """Best first. Unavailable videos are left out, and unknown ones come last."""
        return self._ask(a.RankAsk, user_id=user_id, item_ids=item_ids, **options)

    def similar(self, item_id: str, k: int = 10, **options: Any) -> list[Recommendation]:
        return self._ask(a.SimilarAsk, item_id=item_id, k=k, **options)

    def refresh(self) -> None:
        """Catches up with the latest ingest and the inbox, while calls go on being answered."""
        with self._refreshing:
            if self._online:
                self._online.mend()
            if (stamp := self._snapshot_stamp()) != self._stamp:
                self._stamp = stamp
                if stamp and self.store:
                    self._swap(self._bind(Snapshot.read(self.store.items_file)))
            elif not self.binding.catch_up():
                self._swap(self._bind(self.binding.snapshot, self.binding))

    def warm(self) -> None:
        """Runs every path once, so that no caller waits for a kernel to load."""
        self._warm(self.binding)
        self.refresh()

    def answer(
        self,
        asks: Sequence[A],
        now: int | None = None,
        exploration: Exploration | None = None,
        done: Callable[[str], None] = lambda stage: None,
        binding: Binding | None = None,
    ) -> list[Answer]:
        """Several asks must be recommendations with one `k` and `filter`.

        `now` stands in for a missing timestamp. Left out, it is the end of the log.
        """
        binding, first = binding or self.binding, asks[0]
        rows, contexts, watched, degraded = zip(
            *(self._user(binding, ask, now or binding.end) for ask in asks), strict=True
        )
        with binding.lock:
            try:
                binding.withdraw()
            except JournalError:
                degraded = (True,) * len(asks)
            if isinstance(first, a.SimilarAsk):
                rows = ({"watched_item_ids": [first.item_id], "watched_at": [0]},)
                contexts = (replace(contexts[0], user_id=None, context_item_id=first.item_id),)
            queries = self.queries(rows, contexts, binding)
            done("features")
            if isinstance(first, a.RankAsk):
                answers = [self._ranked(binding, queries, first)]
            elif isinstance(first, a.ListAsk):
                names = [[*(x.exclude or ()), *w] for x, w in zip(asks, watched, strict=True)]  # type: ignore[attr-defined]
                excluded = [Lists.of(names, binding.ids)] if any(names) else []
                allowed = binding.allowed(first.filter)
                if isinstance(first, a.SimilarAsk):
                    answers = [self._similar(binding, queries, first, excluded, allowed)]
                else:
                    ranked = binding.funnel.ranked(queries, first.k, excluded, allowed, done)
                    answers = self._lists(binding, ranked, contexts, first.k, exploration)
        for answer, short in zip(answers, degraded, strict=True):
            answer.degraded = short or self.bundle is None
        return answers

    def queries(
        self, rows: Sequence[UserRow], contexts: Sequence[Context], binding: Binding
    ) -> Queries:
        limit = self.model.settings.features.history_length
        return queries_from(rows, contexts, binding.ids, binding.layout, limit)

    def queries_of(self, user_ids: Sequence[str], binding: Binding) -> Queries:
        """Many users at the end of the log, from one bulk read."""
        rows: list[UserRow] = [{}] * len(user_ids)
        if self.store and self.inbox:
            rows = [*self.store.read_users(user_ids).iter_rows(named=True)]
            if binding.applied.signals > (since := binding.ingested.signals):
                changes = (self.inbox.changes_of(user, since) for user in user_ids)
                pairs = zip(rows, changes, strict=True)
                rows = [changed_user(*pair, binding.impression_amount) for pair in pairs]
        return self.queries(rows, [Context(user, binding.end) for user in user_ids], binding)

    def _ask(self, kind: type[A], **fields: Any) -> list[Recommendation]:
        try:
            ask = kind(**fields)
        except ValidationError as error:
            raise DataError(f"{a.problems(error)}.") from None
        self.refresh()
        (answer,) = self.answer([ask])
        return explained(answer.item_ids, answer.detail)

    def _user(
        self, binding: Binding, ask: a.Ask, now: int
    ) -> tuple[UserRow, Context, list[str], bool]:
        """The user's row and context, their live watches, and whether anything was out of reach."""
        row: UserRow | None = {}
        changes: list[Change] = []
        degraded = self.store is None
        if ask.user_id is not None:
            row = self._online.read(ask.user_id) if self._online else None
            try:
                changes = (
                    self.inbox.changes_of(ask.user_id, binding.ingested.signals)
                    if self.inbox
                    else []
                )
            except JournalError:
                degraded = True
        # The app's clock may run ahead of this one, and its last event must still count.
        latest = max((change[2] for change in changes), default=0)
        moment = max(now, latest + 1) if ask.timestamp is None else to_micros(ask.timestamp)
        if ask.history:
            known = {*((row or {}).get("watched_item_ids") or ())}
            known |= {item for kind, item, *_ in changes if kind == WATCH}
            told = [item for item in ask.history if item not in known]
            changes += [
                (WATCH, item, moment + n, 1.0, 1) for n, item in enumerate(told, -len(told))
            ]
        watched = []
        if latest >= moment and self.settings.serving.rules.hide_watched:
            watched = [item for kind, item, *_ in changes if kind == WATCH]
        context = Context(
            ask.user_id, moment, ask.device, ask.surface, ask.region, ask.context_item_id
        )
        changed = changed_user(row or {}, changes, binding.impression_amount)
        return changed, context, watched, degraded or row is None

    def _lists(
        self,
        binding: Binding,
        ranked: Scored,
        contexts: Sequence[Context],
        k: int,
        exploration: Exploration | None,
    ) -> list[Answer]:
        bounds = np.searchsorted(ranked.pool.query, np.arange(len(contexts) + 1)).tolist()
        quotas, answers = self._names["quotas"], []
        for context, start, end in zip(contexts, bounds, bounds[1:], strict=False):
            length = min(k, end - start)
            shown, extra = np.arange(length), dict[str, Any]()
            if exploration:
                fresh = shown[:0]
                if FRESH in quotas:
                    rank = ranked.pool.rank[start + length : end, list(quotas).index(FRESH)]
                    fresh = length + np.flatnonzero((rank > 0) & (rank <= quotas[FRESH]))  # type: ignore[call-overload]
                # A user who reloads gets the same draw, from any worker.
                salt = f"{context.time // HOUR}:{ranked.pool.item[start : start + length].sum()}"
                seed = bucket(salt, context.user_id or str(context.time))
                shown, extra["probability"], extra["explored"] = exploration.choose(
                    seed, length, fresh
                )
            # Places keep their scores, so that a client that sorts by score changes nothing.
            score = ranked.score[start : start + length]
            answers.append(self._listed(binding, ranked.take(start + shown), score=score, **extra))
        return answers

    def _ranked(self, binding: Binding, queries: Queries, ask: a.RankAsk) -> Answer:
        names = list(dict.fromkeys(ask.item_ids))
        index, funnel = binding.ids.index(names), binding.funnel
        item = index[index >= 0]
        item = item[funnel.items.catalog.open_from[item] <= queries.time[0]]
        pool = funnel.locate(queries, np.zeros(len(item), np.int64), item)
        scored = funnel.score(queries, pool).top(len(item))
        unknown = [names[place] for place in np.flatnonzero(index < 0)]
        score = np.append(scored.score, np.zeros(len(unknown)))
        answer = self._listed(binding, scored, score=score, given=True)
        answer.item_ids += unknown
        return answer

    def _similar(
        self,
        binding: Binding,
        queries: Queries,
        ask: a.SimilarAsk,
        excluded: list[Lists],
        allowed: Array | None,
    ) -> Answer:
        if binding.ids.index([ask.item_id])[0] < 0:
            raise UnknownItemError(f"item_id: the catalogue has no video {ask.item_id!r}.")
        pool, score = similar_items(binding.funnel, queries, ask.k, excluded, allowed)
        nothing = np.empty((len(pool), 0), np.float32)
        return self._listed(binding, Scored(pool, nothing, nothing, score), objectives=[])

    def _listed(self, binding: Binding, scored: Scored, **extra: Any) -> Answer:
        detail = {
            **self._names,
            "score": scored.score,
            "ranks": scored.pool.rank.astype(np.int16),
            "predictions": np.ascontiguousarray(scored.predictions),
        }
        return Answer([binding.ids.names[i] for i in scored.pool.item.tolist()], detail | extra)

    def _snapshot_stamp(self) -> Stamp:
        return stamp_of(self.store.items_file) if self.store else None

    def _snapshot(self) -> Snapshot:
        if self.store and self._stamp:
            try:
                return Snapshot.read(self.store.items_file)
            except Exception as error:  # Polars has many errors for a damaged file.
                log.warning("Cannot read %s: %s", self.store.items_file, error)
        return self.bundle.items() if self.bundle else empty_snapshot(self.settings)

    def _bind(self, snapshot: Snapshot, earlier: Binding | None = None) -> Binding:
        return Binding(self.model, self.settings.serving.rules, snapshot, self.inbox, earlier)

    def _swap(self, binding: Binding) -> None:
        self._warm(binding)
        self.binding = binding

    def _warm(self, binding: Binding) -> None:
        names = binding.ids.names[:3]
        ask = a.RecommendAsk(history=names, device="-", context_item_id=next(iter(names), None))
        for answer in self.answer([ask, a.RecommendAsk()], binding=binding):
            if not np.isfinite(answer.detail["score"]).all():
                raise ModelError(f"Version {self.version} gives scores that are not numbers.")
