"""A real Prefect server, without which cron schedules never fire. Imports no Prefect itself."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from watchnext.core.workspace import Workspace
from watchnext.flows.environment import URL_VARIABLE, prefect_url, use_workspace_prefect
from watchnext.flows.processes import background


@contextmanager
def prefect_server(workspace: Workspace, port: int) -> Iterator[str]:
    """Yields the team's API address if there is one, or else that of a server on loopback."""
    use_workspace_prefect(workspace)
    if url := prefect_url(workspace):
        yield url
        return
    origin = f"http://127.0.0.1:{port}"
    command = ["prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port)]
    log = workspace.state / "prefect-server.log"
    with background(command, port, "/api/health", log):
        os.environ[URL_VARIABLE] = f"{origin}/api"
        try:
            yield f"{origin}/api"
        finally:
            del os.environ[URL_VARIABLE]
