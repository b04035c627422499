"""Reads users from Feast's online store, and does without it while it is down."""

import logging
import time
from pathlib import Path

from watchnext.features.rows import UserRow
from watchnext.features.store import Store

RETRY_SECONDS = 1
Stamp = tuple[int, int] | None
log = logging.getLogger(__name__)


def stamp_of(path: Path) -> Stamp:
    """Changes when the file does."""
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns


class OnlineReader:
    """After a failure no request tries again: `mend` does, so none waits for a dead store."""

    def __init__(self, folder: Path) -> None:
        self._files = Store(folder)
        self._store: Store | None = None
        self._stamp: Stamp = None
        self._retry_at, self._warned = 0.0, False

    def read(self, user_id: str) -> UserRow | None:
        """None while the store is down."""
        store = self._store
        return self._read(store, user_id) if store else None

    def mend(self) -> None:
        """Connects anew after a failure, or when the store's file has changed under us."""
        stamp = stamp_of(self._files.online_file)
        if stamp is None:
            self._store = None
        elif (stamp != self._stamp or not self._store) and time.monotonic() > self._retry_at:
            store, self._stamp = Store(self._files.folder), stamp
            if self._read(store, "-") is not None:
                self._store, self._warned = store, False
            self._retry_at = time.monotonic() + RETRY_SECONDS

    def _read(self, store: Store, user_id: str) -> UserRow | None:
        try:
            return store.read_user(user_id)
        except Exception as error:  # Each kind of store has errors of its own.
            if not self._warned:
                log.warning("The online store is out of reach, so lists are degraded: %s", error)
            self._store, self._warned = None, True
            return None
