"""How each flow's last runs ended, kept where the service can read it without Prefect."""

from datetime import datetime
from typing import Final

from pydantic import BaseModel, TypeAdapter

from watchnext.core.documents import Documents
from watchnext.core.workspace import Workspace

# The frequent flows would crowd out the retrains, so each flow has its own number.
KEPT: Final = {"retrain": 3, "ingest": 1, "check-rollout": 1}
_FILE: Final = "last.json"


class FlowRun(BaseModel):
    flow: str
    outcome: str
    message: str
    ended: datetime
    seconds: float


_RUNS: Final = TypeAdapter(list[FlowRun])


def last_runs(workspace: Workspace) -> list[FlowRun]:
    """Newest first."""
    return _RUNS.validate_json(Documents(workspace, "runs").read(_FILE) or "[]")


def note_run(workspace: Workspace, run: FlowRun) -> None:
    documents = Documents(workspace, "runs")
    with documents.locked():
        runs = [run, *last_runs(workspace)]
        stale = [each for each in runs if each.flow == run.flow][KEPT[run.flow] :]
        kept = [each for each in runs if each not in stale]
        documents.write(_FILE, _RUNS.dump_json(kept).decode())
