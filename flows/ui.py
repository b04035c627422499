"""`watchnext ui`: the console, MLflow, Prefect and the Data Docs, on loopback, linked together."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import httpx

from watchnext.components.data.lake import Lake
from watchnext.components.training.tracking_settings import is_server
from watchnext.components.training.tracking_store import TrackingError, TrackingStore
from watchnext.core.addresses import without_credentials
from watchnext.core.errors import WatchnextError
from watchnext.core.workspace import Workspace
from watchnext.deploy.console.links import LINK_VARIABLES, ROOT, links
from watchnext.deploy.guard import Guard
from watchnext.deploy.home import WORKSPACE_VARIABLE
from watchnext.flows.environment import prefect_url, use_workspace_prefect
from watchnext.flows.processes import free_port, spawned, wait_for

LOOPBACK = "127.0.0.1"
NOTE = "mlflow.note.content"
LINKS_LINE = "Pages of `watchnext ui`: "


def ui(workspace: Workspace, port: int, say: Callable[[str], None]) -> None:
    """Returns on Ctrl-C or SIGTERM, once every server has stopped."""
    Guard(os.environ)
    free_port(port)
    use_workspace_prefect(workspace)
    store = TrackingStore(workspace)
    with suppress(KeyboardInterrupt), ExitStack() as running:
        servers = _Servers(workspace, running, port)
        pages = _team_pages(workspace, store) | links(os.environ)
        own = [name for name in ("MLflow", "Prefect") if name not in pages]
        docs = Lake(workspace).reports / "docs"
        own += ["Data Docs"] if "Data Docs" not in pages and (docs / "index.html").exists() else []
        pages |= {name: servers.reserve(name) for name in own}
        everything = {"Console": f"http://{LOOPBACK}:{port}{ROOT}"} | pages
        starts: dict[str, Callable[[], None]] = {
            "Console": lambda: _console(servers, pages),
            "Prefect": lambda: _prefect(servers, pages["Prefect"]),
            "Data Docs": lambda: _data_docs(servers, docs),
            "MLflow": lambda: _mlflow(servers, store, everything),
        }
        for name in filter(servers.ports.get, starts):
            try:
                starts[name]()
            except TrackingError as error:  # The console is most wanted when something is down.
                say(f"{name} is left out. {error}")
                del everything[name]
        for name, url in everything.items():
            if name in servers.ports:
                wait_for(*servers.started[name])
            say(f"{name:10} {url}")
        if "Prefect" in own:
            _link_prefect(everything)
        say("Ctrl-C stops them.")
        servers.watch()


class _Server(NamedTuple):
    process: subprocess.Popen[bytes]
    port: int
    ready: str
    log: Path


class _Servers:
    def __init__(self, workspace: Workspace, running: ExitStack, port: int) -> None:
        self.workspace, self.running, self.ports = workspace, running, {"Console": port}
        self.started: dict[str, _Server] = {}

    def reserve(self, name: str) -> str:
        """The next port where it is free, so that bookmarks last, and else any."""
        try:
            self.ports[name] = free_port(self.ports["Console"] + len(self.ports))
        except WatchnextError:
            self.ports[name] = free_port()
        return f"http://{LOOPBACK}:{self.ports[name]}"

    def start(
        self, name: str, module: Sequence[str], ready: str, environment: Mapping[str, str]
    ) -> None:
        """The port is the command's last word."""
        port, log = (
            self.ports[name],
            self.workspace.state / "ui" / f"{name.split()[-1].lower()}.log",
        )
        process = self.running.enter_context(spawned([*module, str(port)], log, environment))
        self.started[name] = _Server(process, port, ready, log)

    def watch(self) -> None:
        while True:
            for process, _, _, log in self.started.values():
                if process.poll() is not None:
                    raise WatchnextError(f"A server stopped, so the others were too. See {log}.")
            time.sleep(0.5)


def _team_pages(workspace: Workspace, store: TrackingStore) -> dict[str, str]:
    """A team's own servers are linked to, and neither started nor written to."""
    tracking = store.settings.tracking_uri
    found = {
        "MLflow": tracking if is_server(tracking) else "",
        "Prefect": (prefect_url(workspace) or "").rstrip("/").removesuffix("/api"),
    }
    return {name: without_credentials(url) for name, url in found.items() if url}


def _console(servers: _Servers, pages: Mapping[str, str]) -> None:
    command = ["uvicorn", "--factory", "watchnext.deploy.console.alone:application"]
    command += ["--lifespan=off", "--ws=none", "--no-access-log", f"--host={LOOPBACK}", "--port"]
    environment = {LINK_VARIABLES[name]: url for name, url in pages.items()}
    environment[WORKSPACE_VARIABLE] = str(servers.workspace.root)
    servers.start("Console", command, f"{ROOT}/icon.svg", environment)


def _mlflow(servers: _Servers, store: TrackingStore, pages: Mapping[str, str]) -> None:
    with store.connected() as client:
        experiment = client.get_experiment(store.experiment_id)
        if store.is_private(store.settings.tracking_uri):
            note = re.sub(rf"\n*{LINKS_LINE}.*", "", experiment.tags.get(NOTE, ""))
            note = f"{note}\n\n{_markdown(pages, 'MLflow')}".lstrip()
            client.set_experiment_tag(store.experiment_id, NOTE, note)
    # In the environment, since a command line would show a database's password to every user.
    environment = {
        "MLFLOW_BACKEND_STORE_URI": store.settings.tracking_uri,
        "MLFLOW_REGISTRY_STORE_URI": store.registry_uri,
        "MLFLOW_DEFAULT_ARTIFACT_ROOT": experiment.artifact_location,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    command = ["mlflow", "server", "--no-serve-artifacts", "--workers=1", f"--host={LOOPBACK}"]
    servers.start("MLflow", [*command, "--port"], "/health", environment)


def _prefect(servers: _Servers, url: str) -> None:
    # With no services it schedules nothing, so it can share a database with `watchnext schedule`.
    command = [
        "prefect",
        "server",
        "start",
        "--no-services",
        "--ui",
        f"--host={LOOPBACK}",
        "--port",
    ]
    servers.start("Prefect", command, "/api/health", {"PREFECT_SERVER_UI_API_URL": f"{url}/api"})


def _link_prefect(pages: Mapping[str, str]) -> None:
    artifact = {"key": "watchnext-pages", "type": "markdown", "data": _markdown(pages, "Prefect")}
    httpx.post(f"{pages['Prefect']}/api/artifacts/", json=artifact, trust_env=False, timeout=60)


def _data_docs(servers: _Servers, folder: Path) -> None:
    # On a port of their own, since they run scripts that must not share the console's origin.
    command = ["http.server", f"--bind={LOOPBACK}", f"--directory={folder}"]
    servers.start("Data Docs", command, "/", {})


def _markdown(pages: Mapping[str, str], here: str) -> str:
    return LINKS_LINE + ", ".join(f"[{name}]({url})" for name, url in pages.items() if name != here)
