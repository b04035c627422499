"""Unattended work waits for the workspace, or steps aside, where a command would fail."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from watchnext.core.errors import BusyError
from watchnext.core.workspace import Workspace


@contextmanager
def turn(workspace: Workspace, patience_seconds: float = 0) -> Iterator[bool]:
    """Holds the workspace's lock if it comes free in time, and yields whether it did."""
    deadline = time.monotonic() + patience_seconds
    with ExitStack() as held:
        while True:
            try:
                held.enter_context(workspace.writing())
                ours = True
            except BusyError:
                ours = False
            if ours or time.monotonic() >= deadline:
                break
        yield ours
