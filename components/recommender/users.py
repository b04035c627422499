"""What is known of whoever asks: their Feast row, with the inbox laid over it."""

import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

from watchnext.components.data.inbox import Change, Inbox
from watchnext.components.recommender.asks import Ask
from watchnext.components.recommender.binding import Binding
from watchnext.components.recommender.overlay import changed_user
from watchnext.core.addresses import cause_of
from watchnext.core.errors import StoreError
from watchnext.core.workspace import Workspace
from watchnext.features.clock import to_micros
from watchnext.features.rows import Context, UserRow
from watchnext.features.signals import WATCH
from watchnext.features.store import Store

RETRY_SECONDS = 1
log = logging.getLogger(__name__)


class Asker(NamedTuple):
    row: UserRow
    context: Context
    watched_later: list[str]
    """Live watches stamped after the request's time, which its features must not see."""
    degraded: bool


class Users:
    """After a failed read no request tries again: `mend` does, so none waits for a dead store."""

    def __init__(self, workspace: Workspace | None) -> None:
        self.files = Store.of(workspace) if workspace else None
        self.inbox = Inbox(workspace) if workspace else None
        self._online: Store | None = None
        self._stamp: object = None
        self._retry_at, self._warned = 0.0, False

    def asker(self, ask: Ask, binding: Binding, now: int) -> Asker:
        row: UserRow | None = {} if self.files else None
        changes: list[Change] = []
        if ask.user_id is not None:
            row = self._read(online, ask.user_id) if (online := self._online) else None
        degraded, row = row is None, row or {}
        try:
            if self.inbox and ask.user_id is not None:
                changes = self.inbox.changes_of(ask.user_id, binding.ingested.signals)
        except StoreError:
            degraded = True
        # The app's clock may run ahead of this one, and its last event must still count.
        latest = max((change[2] for change in changes), default=0)
        moment = max(now, latest + 1) if ask.timestamp is None else to_micros(ask.timestamp)
        live = [(item, at) for kind, item, at, *_ in changes if kind == WATCH]
        if ask.history:
            known = {*row.get("watched_item_ids", ()), *(item for item, _ in live)}
            told = [item for item in ask.history if item not in known]
            changes += [(WATCH, item, moment + n, 1, 1) for n, item in enumerate(told, -len(told))]
        # A model that was trained without a column must not meet it.
        used = binding.funnel.model.settings.features.context
        own = {
            n: v for n, v in (ask.context or {}).items() if n in used and isinstance(v, str | float)
        }
        return Asker(
            changed_user(row, changes, binding.impression_amount),
            Context(
                ask.user_id, moment, ask.device, ask.surface, ask.region, ask.context_item_id, own
            ),
            [item for item, at in live if at >= moment],
            degraded,
        )

    def rows(self, user_ids: Sequence[str], binding: Binding) -> list[UserRow]:
        """Many users, from one bulk read."""
        if self.files is None or self.inbox is None:
            return [{}] * len(user_ids)
        rows: list[UserRow] = [*self.files.read_users(user_ids).iter_rows(named=True)]
        if binding.applied.signals <= (since := binding.ingested.signals):
            return rows
        return [
            changed_user(row, self.inbox.changes_of(user_id, since), binding.impression_amount)
            for user_id, row in zip(user_ids, rows, strict=True)
        ]

    def mend(self) -> None:
        """Connects anew after a failure, or when the store's file has changed under us."""
        started = time.monotonic()
        if self.files is None or (not self._online and started < self._retry_at):
            return
        if (stamp := self.files.repository.stamp()) is None:
            # A store that hangs gets a small share of the time of whoever is asking.
            self._retry_at = started + RETRY_SECONDS + 5 * (time.monotonic() - started)
            self._lost(f"{self.files.repository} is down, or empty until the next ingest")
        elif (stamp != self._stamp or not self._online) and time.monotonic() > self._retry_at:
            store, self._stamp = self.files.reopened(), stamp
            if self._read(store, "-") is not None:
                self._online, self._warned = store, False
            self._retry_at = time.monotonic() + RETRY_SECONDS

    def _read(self, store: Store, user_id: str) -> UserRow | None:
        try:
            return store.read_user(user_id)
        except Exception as error:  # Each kind of store has errors of its own.
            self._lost(cause_of(error))
            return None

    def _lost(self, cause: str) -> None:
        if not self._warned:
            log.warning("The online store is out of reach, so lists are degraded: %s.", cause)
        self._online, self._warned = None, True
