"""The rollout check as a Prefect flow."""

from prefect import flow, get_run_logger
from prefect.artifacts import create_table_artifact

from watchnext.components.experiments.check import check
from watchnext.core.workspace import Workspace
from watchnext.flows.noting import NOTED


@flow(name="watchnext-check-rollout", **NOTED)
def check_rollout(workspace: str) -> str:
    """Takes the step that live results call for, and gives its name, or `idle`."""
    checked = check(Workspace.open(workspace))
    get_run_logger().info(checked.summary())
    if not checked.decision:
        return "idle"
    rows = [
        {"metric": estimate.name, "change": estimate.change(), "verdict": estimate.verdict}
        for estimate in checked.decision.estimates
    ]
    create_table_artifact(rows, key="watchnext-experiment")
    return checked.decision.action
