"""A Prefect server for the length of one command."""

from collections.abc import Iterator
from contextlib import contextmanager

from watchnext.core.workspace import Workspace
from watchnext.flows.environment import quiet_prefect, use_workspace_prefect
from watchnext.flows.processes import background, free_port

# What Prefect sets for its own temporary server: no pages, and no scheduler.
_EPHEMERAL = {"PREFECT__SERVER_EPHEMERAL": "1", "PREFECT__SERVER_FINAL": "1"}


@contextmanager
def temporary_prefect(workspace: Workspace) -> Iterator[None]:
    """Does nothing if Prefect's settings name a team's server.

    The one that Prefect would start shares the command's process group. A signal to that group
    stops it first, and the flow then spends minutes trying to report its own end.
    """
    use_workspace_prefect(workspace)
    quiet_prefect()
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_URL, temporary_settings

    if PREFECT_API_URL.value():
        yield
        return
    port, log = free_port(), workspace.state / "prefect-temporary.log"
    command = ["uvicorn", "--factory", "prefect.server.api.server:create_app", "--no-access-log"]
    command += ["--host=127.0.0.1", f"--port={port}"]
    with (
        background(command, port, "/api/health", log, _EPHEMERAL),
        temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{port}/api"}),
    ):
        try:
            yield
        finally:
            APILogWorker.drain_all()
            EventsWorker.drain_all()
