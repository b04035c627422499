"""Erases a user from everything that the workspace stores."""

from typing import NamedTuple

from watchnext.components.data.inbox import Inbox
from watchnext.components.data.lake import Lake
from watchnext.components.data.served import ServedLog
from watchnext.components.recommender.refresh import refresh_features
from watchnext.core.workspace import Workspace
from watchnext.features.store import Store


class Erased(NamedTuple):
    lake_rows: int
    live_events: int
    served_lists: int


def forget(workspace: Workspace, user_id: str) -> Erased:
    """Safe to repeat. The lake's tombstone comes first, so the service stops storing the user."""
    with workspace.writing():
        rows, store = Lake(workspace).forget(user_id), Store.of(workspace)
        erased = Erased(
            rows, Inbox(workspace).forget(user_id), ServedLog(workspace).forget(user_id)
        )
        if store.origin() or store.repository.note():
            refresh_features(workspace)
            store.erase_user(user_id)
    return erased
