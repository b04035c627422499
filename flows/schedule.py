"""Ingest, retraining and rollout checks on cron."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from prefect import Flow, flow, serve, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import (
    ConcurrencyLimitConfig,
    ConcurrencyLimitStrategy,
    FlowRun,
    State,
)
from prefect.deployments.runner import RunnerDeployment
from prefect.schedules import Cron
from prefect.states import Completed
from prefect.types.entrypoint import EntrypointType

from watchnext.components.experiments.turn import turn
from watchnext.components.experiments.webhook import notify
from watchnext.core.errors import DataError, ModelError, SettingsError, WatchnextError
from watchnext.core.files import replacing
from watchnext.core.settings import Settings
from watchnext.core.workspace import Workspace

T = TypeVar("T")

RETRAIN_PATIENCE_SECONDS = 3600


def _report(scheduled: Flow[..., Any], run: FlowRun, state: State[Any]) -> None:
    """Tells the webhook of a failure once, not at every run until someone mends it."""
    # Not opened, since broken settings may be the very failure to report.
    workspace = Workspace(Path(run.parameters["workspace"]), Settings())
    told = workspace.state / "failures" / scheduled.name
    message = f"{scheduled.name} {state.name}: {state.message}"
    if state.is_completed():
        told.unlink(missing_ok=True)
        return
    known = told.exists() and told.read_text("utf-8") == message
    if not known and notify(workspace, "failure", message):
        with replacing(told) as scratch:
            scratch.write_text(message, "utf-8")


HOOKS: dict[str, Any] = {on: [_report] for on in ("on_completion", "on_failure", "on_crashed")}


@flow(name="watchnext-scheduled-ingest", **HOOKS)
def scheduled_ingest(workspace: str) -> State[Any]:
    from watchnext.flows.ingest import ingest

    opened = Workspace.open(workspace)
    with turn(opened) as ours:
        if not ours:
            return Completed(name="Skipped", message="Another run is changing the workspace.")
        _retried(opened, "ingest", lambda: ingest(workspace))
    return Completed()


@flow(name="watchnext-scheduled-retrain", **HOOKS)
def scheduled_retrain(workspace: str) -> State[Any]:
    from watchnext.components.experiments.prune import prune
    from watchnext.flows.retrain import retrain

    opened = Workspace.open(workspace)
    with turn(opened, RETRAIN_PATIENCE_SECONDS) as ours:
        if not ours:
            raise WatchnextError(f"Another command kept {workspace} locked for an hour.")
        result = _retried(opened, "retrain", lambda: retrain(workspace, skip_unchanged=True))
        deleted = _retried(opened, "prune", lambda: prune(opened))
    pruned = f" Pruned versions: {', '.join(deleted)}." if deleted else ""
    return Completed(name=result.outcome.title(), message=result.message + pruned)


@flow(name="watchnext-scheduled-check", **HOOKS)
def scheduled_check(workspace: str) -> str:
    """Takes no turn, so that a harmful model leaves even while the next one trains."""
    from watchnext.flows.rollout import check_rollout

    return _retried(Workspace.open(workspace), "check", lambda: check_rollout(workspace))


def serve_schedule(workspace: Workspace, url: str, say: Callable[[str], None]) -> None:
    """Blocks until interrupted."""
    served = deployments(workspace)
    for name in served:
        say(f"{name:8} {getattr(workspace.settings.schedule, name) or 'only by hand'}")
    say(f"Times are {workspace.settings.schedule.timezone}. Prefect is at {url}. Ctrl-C stops.")
    serve(*served.values(), print_starting_message=False)


def deployments(workspace: Workspace) -> dict[str, RunnerDeployment]:
    settings = workspace.settings.schedule
    # Two workspaces of one name may share a team's server.
    digest = hashlib.sha256(bytes(workspace.root)).hexdigest()[:6]
    label = f"{re.sub(r'[^A-Za-z0-9_-]', '-', workspace.root.name)}-{digest}"
    flows: dict[str, Flow[..., Any]] = {
        "ingest": scheduled_ingest,
        "retrain": scheduled_retrain,
        "check": scheduled_check,
    }
    served = {}
    for name, scheduled in flows.items():
        cron = getattr(settings, name)
        try:
            served[name] = RunnerDeployment.from_flow(
                scheduled,
                label,
                schedules=[Cron(cron, timezone=settings.timezone)] if cron else [],
                paused=False,
                parameters={"workspace": str(workspace.root)},
                # Runs that fall due during a long one, or an outage, are dropped, not queued.
                concurrency_limit=ConcurrencyLimitConfig(
                    limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
                ),
                entrypoint_type=EntrypointType.MODULE_PATH,
            )
        except ValueError:
            raise SettingsError(
                f"schedule.{name}: {cron!r} in {settings.timezone!r} is not a schedule. Write "
                'five cron fields, such as "20 3 * * *", and a time zone such as Europe/Paris.'
            ) from None
    return served


def _retried(workspace: Workspace, name: str, work: Callable[[], T]) -> T:
    settings = workspace.settings.schedule

    @task(
        name=name,
        cache_policy=NO_CACHE,
        retries=settings.retries,
        retry_delay_seconds=settings.retry_seconds,
        retry_condition_fn=_may_pass,
    )
    def attempt() -> T:
        return work()

    return attempt()


def _may_pass(_task: Any, _run: Any, state: State[Any]) -> bool:
    return not isinstance(state.data, DataError | SettingsError | ModelError)
