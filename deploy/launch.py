"""Runs the service on a workspace, as `bentoml serve` would."""

import os
import socket
import tempfile
from collections.abc import Callable
from ipaddress import ip_address
from typing import Any

from watchnext.core.errors import SettingsError, WatchnextError
from watchnext.core.workspace import Workspace
from watchnext.deploy.guard import Guard
from watchnext.deploy.home import WORKSPACE_VARIABLE


def serve(
    workspace: Workspace, host: str, port: int, workers: int, starting: Callable[[], None]
) -> None:
    """Returns when the process is told to stop."""
    try:
        address = ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        raise SettingsError(f"--host {host}: give an IP address, such as 127.0.0.1.") from None
    Guard(os.environ).check_host(host)
    try:
        family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        socket.create_server((str(address), port), family=family).close()
    except OSError as error:
        raise WatchnextError(
            f"Cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}. "
            "Choose another with --port."
        ) from None
    starting()
    # BentoML empties its metrics folder at each start, and imports from the working folder first.
    with tempfile.TemporaryDirectory(prefix="watchnext-serve-") as scratch:
        os.environ.update({WORKSPACE_VARIABLE: str(workspace.root), "BENTOML_HOME": scratch})
        os.environ["WATCHNEXT_WORKERS"] = str(workers)
        from watchnext.deploy.service import Watchnext

        service: Any = Watchnext
        service.working_dir, service._import_str = scratch, "watchnext.deploy.service:Watchnext"
        service.serve_http(host=str(address), port=port)
