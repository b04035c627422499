"""Model versions: each is a bundle in MLflow's registry, with a local copy in the workspace."""

import json
import logging
import re
import shutil
import socket
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.training.tracking import PACKAGE, Run, as_text, code_version, key
from watchnext.components.training.tracking_store import TrackingError, TrackingStore
from watchnext.core.addresses import EXTRAS
from watchnext.core.documents import Documents
from watchnext.core.errors import ModelError, WatchnextError
from watchnext.core.files import replacing, sync
from watchnext.core.workspace import Workspace

MODEL_CODE = PACKAGE / "components" / "recommender" / "pyfunc.py"
OWNER = "watchnext.owner"
IDENTITY = Path(".watchnext", "identity")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelVersion:
    version: str
    run_id: str | None
    created: datetime
    tags: dict[str, str]
    source: str


class Registry:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.store = TrackingStore(workspace)
        self.name = self.store.settings.registered_model

    def register(self, bundle: Path, run: Run, tags: Mapping[str, object] | None = None) -> str:
        """Logs a bundle's folder under `run` as a pyfunc model, and returns its version."""
        labels = {key(name): as_text(value) for name, value in (tags or {}).items()}
        labels |= {"code_version": code_version(), OWNER: self._signature()}
        with self.store.connected() as client, tempfile.TemporaryDirectory() as scratch:
            import mlflow.pyfunc

            model = Path(scratch, "model")
            mlflow.pyfunc.save_model(
                model,
                python_model=str(MODEL_CODE),
                # MLflow names the saved copy after the folder, and `fetch` looks for "bundle".
                artifacts={"bundle": str(shutil.copytree(bundle, Path(scratch, "bundle")))},
                model_config={"workspace": str(self.workspace.root)},
                code_paths=[str(copy_package(Path(scratch)))],
                pip_requirements=requirements(self.workspace),
                # The model checks its own input, which may be a frame, a list or one row.
                signature=False,
            )
            taken = {file.path for file in client.list_artifacts(run.id)}
            folder = f"model-{uuid.uuid4().hex[:8]}" if "model" in taken else "model"
            run.folder(model, folder)
            source = f"{client.get_run(run.id).info.artifact_uri}/{folder}"
            if self._registered_model() is None:
                client.create_registered_model(self.name, {OWNER: self._signature()})
            # A new or emptied registry counts from 1 again, and must not reuse a number that
            # names a model which this workspace may be serving.
            highest = max(map(int, self._known_versions()), default=0)
            for _ in range(highest + 1):
                version = str(
                    client.create_model_version(self.name, source, run.id, labels).version
                )
                if int(version) > highest:
                    break
                client.delete_model_version(self.name, version)
            else:
                raise ModelError(f"The registry keeps giving {self.name} a version already in use.")
        with self._keeping(version) as staging:
            shutil.copytree(bundle, staging / "bundle")
        run.tags({"model_version": version})
        return version

    def fetch(self, version: str) -> Path:
        """The version's bundle folder. MLflow is asked only when there is no local copy."""
        local = self.workspace.bundle(_checked(version))
        if not local.is_dir():
            source = self.version(version).source
            with self.store.connected(), self._keeping(version) as staging:
                self._artifacts(f"{source}/artifacts").download_artifacts("bundle", str(staging))
        return local

    def version(self, version: str) -> ModelVersion:
        _checked(version)
        known = {found.version: found for found in self.versions()}
        if version not in known:
            latest = ", ".join(list(known)[-10:])
            raise ModelError(
                f"The registered model {self.name} has no version {version}. "
                + (f"The latest are {latest}." if known else "Train one with `watchnext run`.")
            )
        return known[version]

    def versions(self) -> list[ModelVersion]:
        """Every registered version, oldest first."""
        if self.store.is_unborn(self.store.registry_uri):
            return []
        query = f"name = '{self.name}'"
        with self.store.connected() as client:
            page = client.search_model_versions(query)
            found = list(page)
            while page.token:
                page = client.search_model_versions(query, page_token=page.token)
                found += page
        return [
            ModelVersion(
                str(each.version),
                each.run_id,
                datetime.fromtimestamp(each.creation_timestamp / 1000, UTC),
                dict(each.tags),
                each.source or "",
            )
            for each in sorted(found, key=lambda each: int(each.version))
        ]

    def local_versions(self) -> list[str]:
        return local_versions(self.workspace)

    def gather(self) -> list[str]:
        """`local_versions`, once those that other machines made have been fetched."""
        if self.workspace.settings.stores.database:
            for found in self.versions():
                self.fetch(found.version)
        return self.local_versions()

    def tag(self, version: str, tags: Mapping[str, object]) -> None:
        with self.store.connected() as client:
            for name, value in tags.items():
                client.set_model_version_tag(self.name, version, key(name), as_text(value))

    def mirror(self, champion: str | None, challenger: str | None) -> bool:
        """Sets the two aliases, and says whether it could.

        It only warns on failure: the deployment record decides what serves, and a rollback must
        not wait for MLflow.
        """
        if self.store.is_unborn(self.store.registry_uri):
            return False
        try:
            with self.store.connected() as client:
                model = self._registered_model()
                if model is None:
                    return False
                private = self.store.is_private(self.store.registry_uri)
                if not (private or self._is_us(model.tags.get(OWNER, self._signature()))):
                    raise TrackingError(
                        f"the registered model {self.name} belongs to another workspace. Name "
                        f"another in mlflow.yaml, or delete its {OWNER} tag to take it over."
                    )
                if model.tags.get(OWNER) != self._signature():
                    client.set_registered_model_tag(self.name, OWNER, self._signature())
                for alias, version in {"challenger": challenger, "champion": champion}.items():
                    if version is not None:
                        client.set_registered_model_alias(self.name, alias, version)
                    elif alias in model.aliases:
                        client.delete_registered_model_alias(self.name, alias)
        except (WatchnextError, OSError) as error:
            log.warning("MLflow's aliases were not updated: %s", error)
            return False
        return True

    def delete(self, version: str) -> None:
        """Removes a version and its files. What another workspace still uses is left."""
        found = self.version(version)
        live = DeploymentRecord(self.workspace).read()
        if version in (live.champion, live.challenger, live.waiting, *live.previous[-1:]):
            raise ModelError(
                f"Version {version} is serving, waiting to, or kept for a rollback. It stays."
            )
        made_here = OWNER in found.tags and self._is_us(found.tags[OWNER])
        with self.store.connected() as client:
            if made_here or self.store.is_private(self.store.registry_uri):
                client.delete_model_version(self.name, version)
            # A copied workspace has its own registry, but may share the original's bucket.
            if made_here or found.source.startswith(f"{self.workspace.root.as_uri()}/"):
                self._artifacts(found.source).delete_artifacts()
        local = self.workspace.bundle(version)
        if local.is_dir():
            shutil.rmtree(local.rename(local.with_name(f".{uuid.uuid4().hex}")))

    def _known_versions(self) -> list[str]:
        if not self.workspace.settings.stores.database:
            return self.local_versions()
        live = DeploymentRecord(self.workspace).read()
        named = (live.champion, live.challenger, live.waiting, *live.previous)
        return [*self.local_versions(), *(v for v in named if v and v.isdigit())]

    def _registered_model(self) -> Any:
        with self.store.connected() as client:
            return next(iter(client.search_registered_models(f"name = '{self.name}'")), None)

    def _artifacts(self, uri: str) -> Any:
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        return get_artifact_repository(uri, tracking_uri=self.store.settings.tracking_uri)

    @contextmanager
    def _keeping(self, version: str) -> Iterator[Path]:
        """Yields a folder whose `bundle` then becomes the local copy, whole or not at all."""
        local = self.workspace.bundle(version)
        local.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=local.parent) as staging:
            yield Path(staging)
            for path in Path(staging).rglob("*"):
                sync(path)
            try:
                Path(staging, "bundle").rename(local)
            except OSError:
                # Versions never change, so another process's copy is as good as this one.
                if not local.is_dir():
                    raise
        sync(local.parent)

    def _signature(self) -> str:
        root = self.workspace.root
        if self.workspace.settings.stores.database:
            # Every machine that has this database is the same workspace.
            documents = Documents(self.workspace, "registry")
            with documents.locked():
                if (known := documents.read(IDENTITY.name)) is None:
                    known = (_identity(root) or uuid.uuid4().hex).encode()
                    documents.write(IDENTITY.name, known.decode())
            return json.dumps({"id": known.decode(), "host": "", "root": ""})
        if not (root / IDENTITY).exists():
            with replacing(root / IDENTITY) as scratch:
                scratch.write_text(uuid.uuid4().hex)
        return json.dumps({"id": _identity(root), "host": socket.gethostname(), "root": str(root)})

    def _is_us(self, signature: str) -> bool:
        """A moved workspace is the same one. A copy is not, while the original may still exist."""
        owner, ours = json.loads(signature), json.loads(self._signature())
        if not ours["root"]:  # On shared stores, perhaps since it last signed.
            return bool(owner["id"] == ours["id"])
        moved = owner["host"] == ours["host"] and _identity(Path(owner["root"])) != owner["id"]
        return bool(owner["id"] == ours["id"] and (owner["root"] == ours["root"] or moved))


def local_versions(workspace: Workspace) -> list[str]:
    """The versions that can be served without MLflow or its settings, oldest first."""
    folders = workspace.bundle("0").parent.glob("[0-9]*")
    return sorted((folder.name for folder in folders if folder.name.isdigit()), key=int)


def copy_package(folder: Path) -> Path:
    """Without the places where a team may have put secrets beside the deployment files."""
    left_out = shutil.ignore_patterns("*.pyc", ".*", "*.env", "compose", "kubernetes")
    return Path(shutil.copytree(PACKAGE, folder / PACKAGE.name, ignore=left_out))


def _identity(root: Path) -> str | None:
    return (root / IDENTITY).read_text() if (root / IDENTITY).is_file() else None


def _checked(version: str) -> str:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", version):
        raise ModelError(f"{version!r} is not a model version. Give a number, such as 3.")
    return version


def requirements(workspace: Workspace) -> list[str]:
    """The installed release of each dependency, and of what the workspace's stores need."""
    needed = [line for line in metadata.requires("watchnext") or [] if ";" not in line]
    names = [re.split(r"[^\w.\[\],-]", line)[0] for line in needed]
    stores = workspace.settings.stores
    used = {"postgres": stores.database, "redis": stores.online, "s3": stores.files}
    names += [name for extra in used if used[extra] for name in EXTRAS[extra].values()]
    # A local version, such as +cpu, is not on the package index.
    return [f"{name}=={metadata.version(name.split('[')[0]).split('+')[0]}" for name in names]
