"""One trial of a search. It takes no lock and writes nothing, so it can run anywhere."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import polars as pl

from watchnext.components.data.lake import Lake
from watchnext.components.data.schema import feedback_in
from watchnext.components.evaluation.offline import Window
from watchnext.components.plugins.rehearsal import rehearse
from watchnext.components.training import fitting
from watchnext.components.training.candidate import metrics_of
from watchnext.components.training.timeline import Timeline
from watchnext.core import columns as c
from watchnext.core.workspace import Workspace
from watchnext.features.clock import to_datetime
from watchnext.features.log import Log


class OutOfTime(BaseException):
    """Not an `Exception`, so that no handler on the way takes it for a fault of its own."""


def run_trial(
    workspace: Workspace, overrides: Sequence[str], until: int, seconds: float
) -> dict[str, float]:
    """Trains and measures as a retrain would have at `until`, or stops after `seconds`."""
    with _limit(seconds):
        workspace = workspace.with_overrides(overrides)
        settings, log = workspace.settings, log_before(workspace, until)
        timeline = Timeline.cut(log)
        rehearse(workspace.root, settings, log)
        started = time.perf_counter()
        model = fitting.train(log, settings, timeline).model
        spent = time.perf_counter() - started
        window = Window(log, timeline.gate, log.end, settings.serving.rules)
        return metrics_of(model, window.evaluate(model), log, spent)


def log_before(workspace: Workspace, until: int) -> Log:
    """Without the events from `until` on, or the feedback to earlier ones that came then."""
    lake, moment = Lake(workspace), to_datetime(until)
    events = lake.events().filter(pl.col(c.TIME) < moment)
    events = events.with_columns(
        pl.when(pl.col(c.happened_at(name)) < moment).then(pl.col(column))
        for name in feedback_in(events.columns)
        for column in (name, c.happened_at(name))
    )
    return Log(events, lake.items(), lake.users(), workspace.settings)


@contextmanager
def _limit(seconds: float) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # No other gets signals.
        yield
        return

    def stop(*_: object) -> NoReturn:
        raise OutOfTime("the time budget ran out")

    before = signal.signal(signal.SIGALRM, stop)
    # It repeats, since one that is raised inside a finaliser or a compiler's callback is lost.
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-3), 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
