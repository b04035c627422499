"""One writer at a time across machines: a PostgreSQL lock, which is freed when its holder dies."""

import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from functools import cache
from typing import Any, Final

from watchnext.core.errors import BusyError, StoreError
from watchnext.core.postgres import Postgres, lock_key

WATCH_SECONDS: Final = 0.5
RESTART_SECONDS: Final = 120
_TABLE: Final = ["CREATE TABLE writer (holder TEXT)", "INSERT INTO writer VALUES ('')"]


class WriterLock:
    """Re-entrant within a process, where each further `acquire` proves that it is still held.

    A restart of the server frees it too. The holder then takes it back, and goes on only if the
    table of who took it last shows that nobody else wrote in between.
    """

    def __init__(self, written: str) -> None:
        self._database = Postgres(written, "writer", _TABLE)
        self._mutex, self._depth = threading.Lock(), 0
        self._connection: Any = None
        self._holder = ""

    def acquire(self, timeout: float) -> None:
        with self._mutex:
            if self._depth:
                self._confirm(RESTART_SECONDS)
            else:
                self._begin(timeout)
            self._depth += 1

    def release(self) -> None:
        with self._mutex:
            self._depth -= 1
            if not self._depth:
                self._holder = ""
                self._connection.close()

    def _begin(self, timeout: float) -> None:
        ((last,),) = self._database.query("SELECT holder FROM writer")
        if self._take(timeout) is None:
            raise BusyError(
                f"Another command ({last.partition(';')[0]}) is changing {self._database}. "
                "Try again when it has finished."
            )
        holder = f"process {os.getpid()} on {socket.gethostname()};{uuid.uuid4().hex}"
        with self._database.reaching():
            self._connection.execute("UPDATE writer SET holder = %s", (holder,))
        self._holder = holder
        threading.Thread(target=self._watch, args=(holder,), daemon=True).start()

    def _take(self, timeout: float) -> str | None:
        """Who had it last, or None when it stayed taken."""
        from psycopg.errors import LockNotAvailable

        self._connection = connection = self._database.connect()
        with self._database.reaching():
            try:
                connection.execute(f"SET lock_timeout = {max(int(timeout * 1000), 1)}")
                connection.execute(f"SELECT pg_advisory_lock({lock_key('writer')})")
            except LockNotAvailable:
                connection.close()
                return None
            return str(connection.execute("SELECT holder FROM writer").fetchone()[0])

    def _confirm(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        with suppress(StoreError), self._database.reaching():
            self._connection.execute("SELECT 1")
            return
        while True:
            try:
                if self._take(WATCH_SECONDS) == self._holder:
                    return
                self._connection.close()
                # Our own lost connection keeps the lock until the server notices.
                if self._database.query("SELECT holder FROM writer") != [(self._holder,)]:
                    break
            except StoreError:
                self._connection.close()
            if time.monotonic() > deadline:
                raise StoreError(f"{self._database} went out of reach, so this command stopped.")
            time.sleep(WATCH_SECONDS)
        raise StoreError(
            f"The connection to {self._database} broke and another command began to write, so "
            "this one stopped. Run it again."
        )

    def _watch(self, holder: str) -> None:
        while self._holder == holder:
            time.sleep(WATCH_SECONDS)
            with self._mutex, suppress(StoreError):
                if self._holder == holder:
                    self._confirm(0)


@cache
def writer_lock(written: str, process: int) -> WriterLock:
    return WriterLock(written)
