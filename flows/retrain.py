"""The retraining flow, from ingest to release."""

from typing import Literal, cast

from prefect import flow, task
from prefect.artifacts import create_table_artifact
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed
from pydantic import BaseModel

from watchnext.components.experiments import release as releases
from watchnext.components.training.candidate import Candidate, build_candidate, latest_attempt
from watchnext.core.workspace import Workspace
from watchnext.deploy.bento import build_bento
from watchnext.flows.ingest import ingest
from watchnext.flows.noting import NOTED


class Result(BaseModel):
    outcome: Literal["champion", "challenger", "waiting", "held", "rejected", "deferred", "skipped"]
    message: str
    candidate: Candidate | None = None
    bento: str | None = None


@flow(name="watchnext-retrain", **NOTED)
def retrain(workspace: str, skip_unchanged: bool = False) -> Result:
    """The flow run's state is named after the outcome. A rejection is a result, not a failure."""
    opened = Workspace.open(workspace)
    with opened.writing():
        ingest(workspace)
        if skip_unchanged and (version := latest_attempt(opened)):
            return _end(
                Result(outcome="skipped", message=f"Nothing is new since version {version}.")
            )
        candidate = train_and_gate(workspace)
        if (verdict := candidate.report.outcome) != "passed":
            message = f"Version {candidate.version} does not ship. {candidate.report.summary()}"
            if verdict == "rejected":
                releases.notify(opened, "rejection", message)
            return _end(Result(outcome=verdict, message=message, candidate=candidate))
        bento = package(workspace, candidate.version)
        placed = release(workspace, candidate.version)
    return _end(
        Result(outcome=placed.state, message=placed.message, candidate=candidate, bento=bento)
    )


@task(cache_policy=NO_CACHE)
def train_and_gate(workspace: str) -> Candidate:
    candidate = build_candidate(Workspace.open(workspace), shipping=True)
    checks = [check.model_dump() for check in candidate.report.checks]
    create_table_artifact(checks, key="watchnext-gates")
    return candidate


@task(cache_policy=NO_CACHE)
def package(workspace: str, version: str) -> str:
    return build_bento(Workspace.open(workspace), version)


@task(cache_policy=NO_CACHE)
def release(workspace: str, version: str) -> releases.Outcome:
    with (opened := Workspace.open(workspace)).writing():
        return releases.release(opened, version)


def _end(result: Result) -> Result:
    # Prefect takes a returned state for the run's own, and hands its data to the caller.
    state: object = Completed(name=result.outcome.title(), message=result.message, data=result)
    return cast(Result, state)
