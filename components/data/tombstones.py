"""Who has been forgotten. The service asks at each commit, so it has a copy outside the lake."""

import hashlib
import json
from collections.abc import Iterable
from typing import Final

from watchnext.core.documents import Documents
from watchnext.core.workspace import Workspace

_NAME: Final = "tombstones.json"


def tombstone(salt: str, user_id: str) -> str:
    return hashlib.sha256(f"{salt}{user_id}".encode()).hexdigest()


class Tombstones:
    def __init__(self, workspace: Workspace) -> None:
        self._documents = Documents(workspace, "live")
        self._known: tuple[object, str, frozenset[str]] = (None, "", frozenset())

    def publish(self, salt: str, forgotten: list[str]) -> None:
        text = json.dumps([salt, forgotten])
        if self._documents.read(_NAME) != text.encode():
            self._documents.write(_NAME, text)

    def erased(self, user_ids: Iterable[str | None]) -> set[str | None]:
        if (stamp := self._documents.stamp(_NAME)) != self._known[0]:
            salt, hashes = json.loads(self._documents.read(_NAME) or '["", []]')
            self._known = stamp, salt, frozenset(hashes)
        _, salt, hashes = self._known
        users = {*user_ids} if hashes else set()
        return {user for user in users if user is not None and tombstone(salt, user) in hashes}
