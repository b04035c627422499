"""A workspace's model, ready to answer: in Python, for the CLI, and inside the service."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError

from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.recommender.answers import (
    Answer,
    Recommendation,
    explained,
)
from watchnext.components.recommender.asks import Ask, RankAsk, RecommendAsk, SimilarAsk, problems
from watchnext.components.recommender.binding import Binding
from watchnext.components.recommender.bundle import Bundle
from watchnext.components.recommender.calls import Calls
from watchnext.components.recommender.exploration import Exploration
from watchnext.components.recommender.fallback import empty_snapshot, trending_model
from watchnext.components.recommender.users import Users
from watchnext.components.training.registry import Registry
from watchnext.core.errors import DataError, ModelError, StoreError
from watchnext.core.files import is_local, stamp_of
from watchnext.core.settings import Settings
from watchnext.core.workspace import Workspace
from watchnext.features.rows import Context
from watchnext.features.state import Queries
from watchnext.features.store import Snapshot

# The ranker's share of this many trending videos is worked out ahead of any request.
PREPARED_ITEMS = 200_000
BUCKET_POLL_SECONDS = 2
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
        self.users = Users(workspace)
        self._file = self.users.files.items_file if self.users.files else None
        self._stamp, self._refreshing = self._file and stamp_of(self._file), threading.Lock()
        self._poll_at = 0.0
        self.binding = self._bind(self._snapshot())

    @classmethod
    def open(cls, workspace: str | Path = ".", version: str | None = None) -> "Recommender":
        opened = Workspace.open(workspace)
        version, bundle = open_bundle(opened, version)
        return cls(bundle, opened, version)

    def recommend(
        self, user_id: str | None = None, k: int = 10, **options: Any
    ) -> list[Recommendation]:
        """`options` are the other fields of `POST /recommend`."""
        return self._ask(RecommendAsk, user_id=user_id, k=k, **options)

    def rank(
        self, user_id: str | None, item_ids: Sequence[str], **options: Any
    ) -> list[Recommendation]:
        """Best first. Unavailable videos are left out, and unknown ones come last."""
        return self._ask(RankAsk, user_id=user_id, item_ids=item_ids, **options)

    def similar(self, item_id: str, k: int = 10, **options: Any) -> list[Recommendation]:
        return self._ask(SimilarAsk, item_id=item_id, k=k, **options)

    def refresh(self) -> None:
        """Catches up with the latest ingest and the inbox, while calls go on being answered."""
        with self._refreshing:
            self.users.mend()
            if snapshot := self._newer_snapshot():
                self.binding = self._warmed(self._bind(snapshot))
            elif not self.binding.catch_up():
                self.binding = self._warmed(self._bind(self.binding.snapshot, self.binding))

    def warm(self) -> None:
        """Connects, and checks the model on a request, so that no caller waits for a kernel."""
        self.users.mend()
        self._warmed(self.binding)

    def answer(
        self,
        asks: Sequence[Ask],
        now: int | None = None,
        exploration: Exploration | None = None,
        done: Callable[[str], None] = lambda stage: None,
    ) -> list[Answer]:
        """Several asks must be recommendations with one `k` and `filter`.

        `now` stands in for a missing timestamp. Left out, it is the end of the log.
        """
        return self._answer(Calls(self.binding, exploration, done), asks, now)

    def queries_of(self, user_ids: Sequence[str], binding: Binding) -> Queries:
        """Many users, at the end of the log."""
        contexts = [Context(user_id, binding.end) for user_id in user_ids]
        return binding.queries(self.users.rows(user_ids, binding), contexts)

    def _ask(self, kind: type[Ask], **fields: Any) -> list[Recommendation]:
        try:
            ask = kind(**fields)
        except ValidationError as error:
            raise DataError(f"{problems(error)}.") from None
        ask.settle_context(self.settings.features.context)
        self.refresh()
        (answer,) = self.answer([ask])
        return explained(answer.item_ids, answer.detail)

    def _answer(self, calls: Calls, asks: Sequence[Ask], now: int | None) -> list[Answer]:
        binding = calls.binding
        askers = [self.users.asker(ask, binding, now or binding.end) for ask in asks]
        calls.done("user")
        with binding.lock, torch.inference_mode():
            current = binding.withdraw()
            answers = calls.answer(asks, askers)
        for answer, asker in zip(answers, askers, strict=True):
            answer.degraded = asker.degraded or not current or self.bundle is None
        return answers

    def _newer_snapshot(self) -> Snapshot | None:
        if self._file is None or time.monotonic() < self._poll_at:
            return None
        self._poll_at = time.monotonic() + (0 if is_local(self._file) else BUCKET_POLL_SECONDS)
        if (stamp := stamp_of(self._file)) in (None, self._stamp):
            return None
        self._stamp = stamp
        return self._read(self._file)

    def _read(self, file: Path) -> Snapshot:
        try:
            return Snapshot.read(file)
        except StoreError:
            self._stamp = None  # Unlike a damaged file, this is worth another try.
            raise

    def _snapshot(self) -> Snapshot:
        if self._file and self._stamp:
            try:
                return self._read(self._file)
            except Exception as error:  # Polars has many errors for a damaged file.
                log.warning("Cannot read %s, so videos are as at training: %s", self._file, error)
        return self.bundle.items() if self.bundle else empty_snapshot(self.settings)

    def _bind(self, snapshot: Snapshot, earlier: Binding | None = None) -> Binding:
        return Binding(self.model, self.settings.serving.rules, snapshot, self.users.inbox, earlier)

    def _warmed(self, binding: Binding) -> Binding:
        binding.funnel.prepare(PREPARED_ITEMS)
        # An id that callers may not send can still be in the lake.
        names = binding.ids.names[:3]
        seen = RecommendAsk.model_construct(history=names, context_item_id=next(iter(names), None))
        calls = Calls(binding, Exploration(0, 0), lambda stage: None)
        for asks in ([seen, RecommendAsk(device="-")], [seen], [RankAsk(item_ids=[])]):
            if not all(
                np.isfinite(a.detail["score"]).all() for a in self._answer(calls, asks, None)
            ):
                raise ModelError(f"Version {self.version} gives scores that are not numbers.")
        return binding
