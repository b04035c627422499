"""A workspace's connection to MLflow.

Only clients with explicit addresses are used, never MLflow's global ones, so that workspaces in
one process stay apart. MLflow is imported on first use.
"""

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import yaml
from filelock import FileLock

from watchnext.components.training.tracking_settings import (
    SQLITE,
    TRACKING_FILE,
    is_server,
    load_tracking_settings,
    sqlite_file,
)
from watchnext.core.addresses import without_credentials
from watchnext.core.errors import WatchnextError
from watchnext.core.files import replacing
from watchnext.core.workspace import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient

CONNECT_SECONDS = 3
QUIET = {
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
}
STORED_PATHS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "logged_models": ["artifact_location"],
    "model_versions": ["source", "storage_location"],
}


class TrackingError(WatchnextError):
    """MLflow could not be reached, or refused a request."""


class TrackingStore:
    def __init__(self, workspace: Workspace) -> None:
        self.root = workspace.root
        self.settings = load_tracking_settings(workspace.root)
        self.registry_uri = self.settings.registry_uri or self.settings.tracking_uri

    def is_private(self, uri: str) -> bool:
        """Whether a store is a file of this workspace, and so moves or is copied with it."""
        file = sqlite_file(uri)
        return file is not None and file.is_relative_to(self.root)

    def is_unborn(self, uri: str) -> bool:
        """Whether a store is known to be empty, without the seconds that opening one takes."""
        file = sqlite_file(uri)
        return file is not None and not file.exists()

    @contextmanager
    def connected(self) -> Iterator["MlflowClient"]:
        """A client. What goes wrong in MLflow within the block becomes a `TrackingError`."""
        for name, value in QUIET.items():
            os.environ.setdefault(name, value)
        from mlflow.exceptions import MlflowException
        from requests import RequestException
        from sqlalchemy.exc import SQLAlchemyError

        try:
            yield self._client
        except (MlflowException, SQLAlchemyError, sqlite3.Error, RequestException) as error:
            addresses = " and ".join(sorted({self.settings.tracking_uri, self.registry_uri}))
            cause = str(error).strip().partition("\n")[0]
            raise TrackingError(
                without_credentials(f"MLflow at {addresses} failed: {cause}")
                + f"\nCheck that it is up, and its address in {self.root / TRACKING_FILE}."
            ) from None

    @cached_property
    def experiment_id(self) -> str:
        name, wanted = self.settings.experiment, self.settings.artifact_location
        with self.connected() as client:
            experiment = client.get_experiment_by_name(name)
            if experiment and self._is_in_another_workspace(experiment.artifact_location):
                # An experiment's artifact folder is fixed, so this workspace needs its own.
                name += f"-{hashlib.sha256(bytes(self.root)).hexdigest()[:6]}"
                experiment = client.get_experiment_by_name(name)
            if experiment is None:
                kind = {"mlflow.experimentKind": "custom_model_development"}
                return str(client.create_experiment(name, wanted, kind))
            return str(experiment.experiment_id)

    def _is_in_another_workspace(self, location: str) -> bool:
        wanted, here = self.settings.artifact_location or "", f"{self.root.as_uri()}/"
        return (
            wanted.startswith(here)
            and location != wanted
            and location.startswith("file:")
            and location.endswith(f"/{wanted.removeprefix(here)}")
        )

    @cached_property
    def _client(self) -> "MlflowClient":
        from mlflow import MlflowClient

        for uri in {self.settings.tracking_uri, self.registry_uri}:
            file = sqlite_file(uri)
            if file is None:
                _probe(uri)
                continue
            file.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{file}.lock"):
                if not file.exists():
                    # Interrupted halfway through its migrations, a store would never open again.
                    with replacing(file) as scratch:
                        MlflowClient(f"{SQLITE}{scratch}", uri).search_experiments()
                if self.is_private(uri):
                    _follow_move(file, self.root)
        return MlflowClient(self.settings.tracking_uri, self.registry_uri)


def _probe(uri: str) -> None:
    """Fails in seconds where MLflow's own retries would take minutes."""
    import requests
    import sqlalchemy

    if uri.startswith("http"):
        # Any reply short of a server error will do: credentials and certificates are MLflow's job.
        try:
            reply = requests.get(f"{uri.rstrip('/')}/health", timeout=CONNECT_SECONDS)
        except requests.exceptions.SSLError:
            return
        if reply.status_code >= 500:
            reply.raise_for_status()
    elif not is_server(uri):
        timed = uri.startswith(("postgresql", "mysql"))
        try:
            engine = sqlalchemy.create_engine(
                uri, connect_args={"connect_timeout": CONNECT_SECONDS} if timed else {}
            )
        except ImportError as error:
            raise TrackingError(
                f"{without_credentials(uri)} in {TRACKING_FILE} needs the package {error.name}. "
                "Install it."
            ) from None
        engine.connect().close()
        engine.dispose()


def _follow_move(file: Path, root: Path) -> None:
    """Points the absolute paths that MLflow stores at the folder where the workspace now is."""
    new = f"{root.as_uri()}/"
    with closing(sqlite3.connect(file, timeout=30)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS watchnext_home (uri TEXT NOT NULL)")
        homes = [uri for (uri,) in database.execute("SELECT uri FROM watchnext_home")]
        if homes == [new]:
            return
        database.execute("DELETE FROM watchnext_home")
        database.execute("INSERT INTO watchnext_home VALUES (?)", [new])
        for old in homes:
            for table, columns in STORED_PATHS.items():
                for column in columns:
                    database.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE instr({column}, :old) = 1",
                        {"old": old, "new": new},
                    )
        ours = "SELECT source FROM model_versions WHERE instr(source, ?) = 1"
        for (source,) in database.execute(ours, [new]):
            _set_workspace(root / unquote(source.removeprefix(new)) / "MLmodel", root)


def _set_workspace(description: Path, root: Path) -> None:
    if description.is_file():
        model = yaml.safe_load(description.read_bytes())
        config = model["flavors"].get("python_function", {}).get("config", {})
        if "workspace" in config:
            config["workspace"] = str(root)
            with replacing(description) as scratch:
                scratch.write_text(yaml.safe_dump(model), encoding="utf-8")
