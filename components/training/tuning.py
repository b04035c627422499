"""`watchnext tune`: trials within a time budget, as nested MLflow runs. It registers nothing."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from watchnext.components.cluster.spread import spread
from watchnext.components.data.lake import Lake
from watchnext.components.recommender.refresh import load_log
from watchnext.components.training import pages
from watchnext.components.training.experiment import prepared
from watchnext.components.training.study import Study, Trial
from watchnext.components.training.timeline import Timeline
from watchnext.components.training.tracking import Run, Tracker
from watchnext.components.training.trial import OutOfTime, run_trial
from watchnext.core.errors import DataError, ModelError, PluginError, SettingsError, WatchnextError
from watchnext.core.files import replacing
from watchnext.core.settings import overridden
from watchnext.core.workspace import SETTINGS_FILE, Workspace
from watchnext.features.clock import to_datetime

TUNED_FILE = "watchnext.tuned.yaml"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuned:
    metric: str
    trials: int
    baseline: float
    best: float
    overrides: list[str]
    """Those that were given, and then those of the best trial."""
    file: Path


@dataclass(frozen=True)
class Outcome:
    value: dict[str, float] | WatchnextError | OutOfTime


def tune(
    saved: Workspace, seconds: float, trials: int | None = None, overrides: Sequence[str] = ()
) -> Tuned:
    """`seconds` is this call's budget, and `trials` counts those of earlier calls too."""
    deadline = time.monotonic() + seconds
    workspace = prepared(saved, overrides)
    lake, metric = Lake(workspace), workspace.settings.tune.metric
    if not metric.endswith(("_at_10", "pool_recall", ".auc", ".user_auc", ".nce", ".rmse")):
        raise SettingsError(
            f"tune.metric: {metric} is not a measure of quality. Name one such as ndcg_at_10, "
            "recall_at_10, click.auc, click.nce or watch_seconds.rmse."
        )
    gate, compute = Timeline.cut(load_log(workspace)).gate, workspace.settings.compute
    together = compute.workers if compute.ray else 1
    with _alone(workspace) as folder:
        study = Study(folder / "studies.log", workspace.settings, lake.revision(), gate)
        search = Search(workspace, study, deadline)
        with search.tracked():
            with suppress(OutOfTime):
                while (left := (trials or sys.maxsize) - len(study.tried)) > 0:
                    if not (asked := list(islice(iter(study.ask, None), min(left, together)))):
                        break
                    search.attempt_all(asked)
            if not study.tried:
                raise WatchnextError(
                    "The time ran out before one model was trained. Give more --minutes."
                )
            study.note("ended", True)
            best, first = study.best, study.tried[0]
            chosen = [*overrides, *best.overrides]
            file = _write(workspace, chosen)
            search.conclude(file)
    return Tuned(metric, len(study.tried), first.value or 0, best.value or 0, chosen, file)


class Search:
    def __init__(self, workspace: Workspace, study: Study, deadline: float) -> None:
        self.workspace, self.study, self.deadline = workspace, study, deadline
        self.tracker, self.metric = Tracker(workspace), workspace.settings.tune.metric
        self.batches = [batch.number for batch in Lake(workspace).batches()]

    @contextmanager
    def tracked(self) -> Iterator[None]:
        """The parent run, which a resumed search goes on with."""
        if tried := len(self.study.tried):
            logger.info("Going on with an earlier search, after %d trials.", tried)
        with self.tracker.run(f"tune {self.metric}", again=self.study.notes.get("run")) as run:
            self.parent = run
            if self.study.notes.get("run") != run.id:
                self.study.note("run", run.id)
                run.settings({"tune": self.workspace.settings.tune.model_dump(mode="json")})
                self._describe(run)
            yield

    def attempt_all(self, trials: list[Trial]) -> None:
        if (left := self.deadline - time.monotonic()) < 0:
            raise OutOfTime
        compute = self.workspace.settings.compute
        run = partial(_outcome, self.workspace, self.study.until, time.time() + left)
        if not compute.ray:
            self.attempt(trials[0], partial(run, trials[0]))
            return
        outcomes = spread(compute, run, trials, "Trials")
        # Running out of time ends the search, so those that finished are recorded first, unless
        # the baseline that they are measured against is missing.
        late = [
            bool(t.overrides) and isinstance(o.value, OutOfTime)
            for t, o in zip(trials, outcomes, strict=True)
        ]
        for at in sorted(range(len(trials)), key=late.__getitem__):
            self.attempt(trials[at], partial(outcomes.__getitem__, at))

    def attempt(self, trial: Trial, outcome: Callable[[], Outcome]) -> None:
        count = len(self.study.tried)
        name = f"trial {count}: {pages.short(trial.overrides) or 'as configured'}"
        try:
            with self.tracker.run(name, nested=True) as run:
                pages.show_settings(run, self.workspace.with_overrides(trial.overrides).settings)
                self._describe(run)
                if isinstance(metrics := outcome().value, BaseException):
                    raise metrics
                pages.show_metrics(run, metrics)
                if self.metric not in metrics:
                    known = ", ".join(
                        n for n in metrics if f"{n}.low" in metrics and n.count(".") < 2
                    )
                    raise SettingsError(
                        f"tune.metric: there is no {self.metric}. There are: {known}."
                    )
        except (ModelError, SettingsError, PluginError, DataError) as error:
            if not trial.overrides:
                raise
            logger.warning("%s failed. %s", name, error)
            self.study.tell(trial, None)
            return
        self.study.note(f"metrics {trial.number}", metrics)
        self.study.tell(trial, metrics[self.metric])
        logger.info("%s %.4g  %s", self.metric, metrics[self.metric], name)

    def conclude(self, file: Path) -> None:
        best = self.study.best
        pages.show_metrics(self.parent, self.study.notes[f"metrics {best.number}"])
        self.parent.tags({"best": " ".join(best.overrides) or "as configured"})
        with self.parent.store.connected() as client:
            client.log_artifact(self.parent.id, str(file))

    def _describe(self, run: Run) -> None:
        until = to_datetime(self.study.until)
        pages.show_data(run, "", self.batches, f", before {until:%Y-%m-%d %H:%M}")
        run.tags({"training": "search, judged on events before the gate window"})


def _outcome(workspace: Workspace, until: int, deadline: float, trial: Trial) -> Outcome:
    """One trial's failure must not cost the others that run beside it."""
    try:
        return Outcome(run_trial(workspace, trial.overrides, until, deadline - time.time()))
    except (WatchnextError, OutOfTime) as error:
        return Outcome(error)


@contextmanager
def _alone(workspace: Workspace) -> Iterator[Path]:
    """Not the workspace's lock, for which every scheduled flow would have to wait."""
    folder = workspace.state / "tune"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / "tune.lock", timeout=0):
            yield folder
    except Timeout:
        raise WatchnextError(f"Another `watchnext tune` is running in {workspace.root}.") from None


def _write(workspace: Workspace, overrides: Sequence[str]) -> Path:
    values = yaml.safe_load((workspace.root / SETTINGS_FILE).read_bytes()) or {}
    changes = [f"#   {' '.join(override.split())}" for override in overrides] or ["#   none"]
    head = [
        f"# {SETTINGS_FILE} with these changes. Copy it over that file to adopt them.",
        *changes,
    ]
    body = yaml.safe_dump(overridden(values, overrides), sort_keys=False, allow_unicode=True)
    with replacing(workspace.root / TUNED_FILE) as scratch:
        scratch.write_text("\n".join([*head, body]), encoding="utf-8")
    return workspace.root / TUNED_FILE
