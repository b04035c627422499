"""Small texts that every machine must see at once: files, or rows of `stores.database`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from filelock import FileLock, Timeout

from watchnext.core import files
from watchnext.core.errors import BusyError
from watchnext.core.postgres import Postgres
from watchnext.core.workspace import Workspace

LOCK_WAIT_SECONDS: Final = 10
_TABLE: Final = ["CREATE TABLE documents (name TEXT PRIMARY KEY, body TEXT, version BIGINT)"]
_WRITE: Final = """
    INSERT INTO documents VALUES (?, ?, 1)
    ON CONFLICT (name) DO UPDATE SET body = excluded.body, version = documents.version + 1
"""


class Documents:
    def __init__(self, workspace: Workspace, group: str) -> None:
        self.folder, self._group = workspace.state / group, group
        written = workspace.settings.stores.database
        self._shared = Postgres(written, "documents", _TABLE) if written else None

    def place(self, name: str) -> str:
        """For messages."""
        if self._shared:
            return f"{self._key(name)} in the table watchnext.documents of {self._shared}"
        return str(self.folder / name)

    def read(self, name: str) -> bytes | None:
        if not self._shared:
            return files.read(self.folder / name)
        found = self._shared.query("SELECT body FROM documents WHERE name = ?", self._key(name))
        return found[0][0].encode() if found else None

    def stamp(self, name: str) -> object:
        """Changes when the document does."""
        if not self._shared:
            return files.stamp_of(self.folder / name)
        return self._shared.query("SELECT version FROM documents WHERE name = ?", self._key(name))

    def write(self, name: str, text: str) -> None:
        if self._shared:
            self._shared.query(_WRITE, self._key(name), text)
            return
        with files.replacing(self.folder / name) as scratch:
            scratch.write_text(text, encoding="utf-8")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps out others who ask for this lock. Re-entrant. Hold it only briefly."""
        if self._shared:
            with self._shared.writing():
                yield
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / "documents.lock", is_singleton=True)
        try:
            lock.acquire(timeout=LOCK_WAIT_SECONDS)
        except Timeout:
            raise BusyError(f"Another command is changing {self.folder}. Try again.") from None
        try:
            yield
        finally:
            lock.release()

    def _key(self, name: str) -> str:
        return f"{self._group}/{name}"
