"""A folder with `watchnext.yaml`, `mlflow.yaml` and the state in `.watchnext/`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from watchnext.core.addresses import require_extra, server_url
from watchnext.core.errors import BusyError, SettingsError
from watchnext.core.files import in_bucket
from watchnext.core.settings import Settings, load_settings
from watchnext.core.writer import WriterLock, writer_lock

SETTINGS_FILE = "watchnext.yaml"
LOCK_WAIT_SECONDS = 5


@dataclass(frozen=True)
class Workspace:
    root: Path
    settings: Settings

    @classmethod
    def open(cls, folder: str | Path = ".", overrides: Sequence[str] = ()) -> "Workspace":
        """`overrides` are `KEY=VALUE` strings, as given to `--set`."""
        root = Path(folder).resolve()
        if not (root / SETTINGS_FILE).is_file():
            raise SettingsError(
                f"{root} has no {SETTINGS_FILE}. Run `watchnext init --events FILE` there, "
                "or name another folder with --workspace."
            )
        return cls(root, load_settings(root / SETTINGS_FILE)).with_overrides(overrides)

    def with_overrides(self, overrides: Sequence[str]) -> "Workspace":
        """Also reads the text of each plug-in that is named, and runs none of it."""
        settings = self.settings.with_overrides(overrides) if overrides else self.settings
        plugins = [each if each.source else each.read(self.root) for each in settings.plugins]
        return Workspace(self.root, settings.model_copy(update={"plugins": plugins}))

    @property
    def state(self) -> Path:
        return self.root / ".watchnext"

    @property
    def files(self) -> Path:
        """What every machine reads: in a bucket with `stores.files`, so use `core.files` on it."""
        if not (written := self.settings.stores.files):
            return self.state
        require_extra("s3", "stores.files")
        return in_bucket(server_url(written, "stores.files", ("s3",)))

    @property
    def lake(self) -> Path:
        return self.files / "lake"

    @property
    def scratch(self) -> Path:
        """For files that one command's workers pass to each other."""
        return self.files / "scratch"

    @property
    def feast(self) -> Path:
        """A Feast repository: `FeatureStore(repo_path=...)` opens it."""
        return self.state / "feast"

    def bundle(self, version: str) -> Path:
        """The local copy of a registered version, which serves when MLflow is unreachable."""
        # After a move to shared stores, a number may name another model than it did here.
        return self.state / ("fetched" if self.settings.stores.database else "models") / version

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keeps other commands from changing the lake, features or models. Re-entrant."""
        self.state.mkdir(exist_ok=True)
        lock: WriterLock | BaseFileLock
        if database := self.settings.stores.database:
            lock = writer_lock(database, os.getpid())
        else:
            lock = FileLock(self.state / "write.lock", thread_local=False, is_singleton=True)
        try:
            lock.acquire(timeout=LOCK_WAIT_SECONDS)
        except Timeout:
            raise BusyError(
                f"Another command is changing {self.root}. Try again when it has finished."
            ) from None
        try:
            yield
        finally:
            lock.release()
