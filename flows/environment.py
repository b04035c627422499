"""Points Prefect at the workspace. Imports no Prefect, which reads its settings on import."""

import os
import sys

from watchnext.core.addresses import server_url
from watchnext.core.workspace import Workspace

URL_VARIABLE = "PREFECT_API_URL"


def prefect_url(workspace: Workspace) -> str | None:
    """The API of the team's own server, if it has one."""
    written = workspace.settings.stores.prefect
    return os.environ.get(URL_VARIABLE) or (
        written and server_url(written, "stores.prefect", ("http", "https"))
    )


def use_workspace_prefect(workspace: Workspace) -> None:
    """Keeps run history in the workspace, unless the team has set a home or a server of its own."""
    if "prefect" in sys.modules:
        return
    if url := prefect_url(workspace):
        os.environ[URL_VARIABLE] = url
    home = workspace.state / "prefect"
    home.mkdir(parents=True, exist_ok=True)
    for name, value in {
        "PREFECT_HOME": str(home),
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
        "PREFECT_SERVER_ALLOW_EPHEMERAL_MODE": "true",
        "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
        # By default any web page could call the temporary server.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": "http://127.0.0.1",
    }.items():
        os.environ.setdefault(name, value)


def quiet_prefect() -> None:
    """For commands that print their own progress and errors. Prefect's pages keep its logs."""
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    os.environ.setdefault("PREFECT_SERVER_UI_ENABLED", "false")
    os.environ.setdefault("PREFECT_SERVER_LOGGING_LEVEL", "CRITICAL")
