"""MLflow runs: settings, metrics, curves and files."""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

import watchnext
from watchnext.components.training.tracking_store import TrackingError, TrackingStore
from watchnext.core.addresses import without_credentials
from watchnext.core.workspace import Workspace

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PACKAGE = Path(watchnext.__file__).parent
SECRET = re.compile(r"(?i)(^|[._])(password|secret|token|(api|access|secret)_key)$")

_open_runs: ContextVar[tuple["Run", ...]] = ContextVar("open_runs", default=())


@dataclass(frozen=True)
class Run:
    """Names are made fit for MLflow: `ndcg@10` is stored as `ndcg_at_10`."""

    id: str
    store: TrackingStore

    def settings(self, settings: BaseModel | Mapping[str, Any]) -> None:
        """Logs nested settings under the dotted keys that `--set` takes."""
        values = settings.model_dump(mode="json") if isinstance(settings, BaseModel) else settings
        with self.store.connected() as client:
            from mlflow.entities import Param

            params = [
                Param(key(name), "***" if SECRET.search(name) else as_text(value))
                for name, value in _flattened(values)
            ]
            client.log_batch(self.id, params=params)

    def tags(self, tags: Mapping[str, object]) -> None:
        with self.store.connected() as client:
            from mlflow.entities import RunTag

            batch = [RunTag(key(name), as_text(value)) for name, value in tags.items()]
            client.log_batch(self.id, tags=batch)

    def metrics(self, metrics: Mapping[str, float | None], step: int | None = None) -> None:
        """A metric `m` with `m.low` and `m.high` is shown with that interval. None is skipped."""
        self._points(
            (name, value, step or 0) for name, value in metrics.items() if value is not None
        )

    def curves(self, curves: Mapping[str, Iterable[float]]) -> None:
        """Logs each series with its steps counted from 1."""
        self._points(
            (name, value, step)
            for name, values in curves.items()
            for step, value in enumerate(values, start=1)
        )

    def figure(self, figure: "Figure", name: str) -> None:
        with self.store.connected() as client:
            client.log_figure(self.id, figure, f"{name.removesuffix('.png')}.png")

    def folder(self, path: Path, name: str) -> None:
        with self.store.connected() as client:
            client.log_artifacts(self.id, str(path), name)

    def json(self, value: Any, name: str) -> None:
        text = json.dumps(value, indent=2, default=str)
        with self.store.connected() as client:
            client.log_text(self.id, text, f"{name.removesuffix('.json')}.json")

    def _points(self, points: Iterable[tuple[str, float, int]]) -> None:
        now = time.time_ns() // 1_000_000
        with self.store.connected() as client:
            from mlflow.entities import Metric

            batch = [Metric(key(name), float(value), now, step) for name, value, step in points]
            client.log_batch(self.id, metrics=batch)


class Tracker:
    def __init__(self, workspace: Workspace) -> None:
        self.store = TrackingStore(workspace)

    @contextmanager
    def run(self, name: str, nested: bool = False, again: str | None = None) -> Iterator[Run]:
        """A run that ends as its block does. `nested` puts it under the workspace's open run.

        `again` is the id of a run to go on with, if MLflow still has it.
        """
        tags = {"mlflow.source.name": f"watchnext {code_version()}", "code_version": code_version()}
        outer = [run for run in _open_runs.get() if run.store.root == self.store.root]
        if nested and outer:
            tags["mlflow.parentRunId"] = outer[-1].id
        with self.store.connected() as client:
            experiment = self.store.experiment_id
            if again and client.search_runs([experiment], f"attributes.run_id = '{again}'"):
                client.update_run(again, "RUNNING")
                client.set_tag(again, "error", "")
                client.delete_tag(again, "error")
            else:
                again = client.create_run(experiment, tags=tags, run_name=name).info.run_id
        run = self.existing(str(again))
        token = _open_runs.set((*_open_runs.get(), run))
        try:
            yield run
        except BaseException as error:
            # The caller needs the first error, not one from recording it.
            with suppress(TrackingError):
                run.tags({"error": f"{type(error).__name__}: {error}"[:1000]})
                self._end(run, "FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        else:
            self._end(run, "FINISHED")
        finally:
            _open_runs.reset(token)

    def existing(self, run_id: str) -> Run:
        """For adding to a run from a task that was given only its id."""
        return Run(run_id, self.store)

    def _end(self, run: Run, status: str) -> None:
        with self.store.connected() as client:
            client.set_terminated(run.id, status)


@cache
def code_version() -> str:
    """The release and a digest of the source, which also tells edited checkouts apart."""
    sources = sorted(
        Path(folder, name)
        for folder, _, names in os.walk(PACKAGE, followlinks=True)
        for name in names
        if name.endswith(".py")
    )
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    return f"{watchnext.__version__}+{digest.hexdigest()[:8]}"


def key(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))


def as_text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
    return without_credentials(text)


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
