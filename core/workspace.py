"""A folder with `watchnext.yaml`, `mlflow.yaml` and the state in `.watchnext/`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from watchnext.core.errors import SettingsError, WatchnextError
from watchnext.core.settings import Settings, load_settings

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
    def lake(self) -> Path:
        return self.state / "lake"

    @property
    def feast(self) -> Path:
        """A Feast repository: `FeatureStore(repo_path=...)` opens it."""
        return self.state / "feast"

    def bundle(self, version: str) -> Path:
        """The local copy of a registered version, which serves when MLflow is unreachable."""
        return self.state / "models" / version

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keeps other commands from changing the lake, features or models. Re-entrant."""
        self.state.mkdir(exist_ok=True)
        lock = FileLock(self.state / "write.lock", thread_local=False, is_singleton=True)
        try:
            lock.acquire(timeout=LOCK_WAIT_SECONDS)
        except Timeout:
            raise WatchnextError(
                f"Another command is changing {self.root}. Try again when it has finished."
            ) from None
        try:
            yield
        finally:
            lock.release()
