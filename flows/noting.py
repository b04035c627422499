"""Hooks that keep a flow run's outcome for the console."""

from datetime import UTC, datetime
from typing import Any

from prefect import Flow
from prefect.client.schemas import objects

from watchnext.components.experiments.runs import FlowRun, note_run
from watchnext.core.addresses import without_credentials
from watchnext.core.workspace import Workspace


def _note(ended: Flow[..., Any], run: objects.FlowRun, state: objects.State[Any]) -> None:
    message = " ".join((state.message or "").split()) if state.is_completed() else _cause(state)
    now = datetime.now(UTC)
    noted = FlowRun(
        flow=ended.name.removeprefix("watchnext-"),
        outcome=(state.name or "").lower(),
        message=without_credentials(message)[:300],
        ended=now,
        seconds=(now - (run.start_time or run.created or now)).total_seconds(),
    )
    note_run(Workspace.open(run.parameters["workspace"]), noted)


def _cause(state: objects.State[Any]) -> str:
    """The first line alone: later ones may quote users' rows, which `forget` could not erase."""
    line = (state.message or "").partition("\n")[0]
    return line.removeprefix("Flow run encountered an exception: ")


NOTED: dict[str, Any] = {on: [_note] for on in ("on_completion", "on_failure", "on_crashed")}
