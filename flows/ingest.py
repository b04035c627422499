"""Files to features, as a Prefect flow."""

import logging
from pathlib import Path

from prefect import flow, task
from prefect.artifacts import create_link_artifact
from prefect.cache_policies import NO_CACHE

from watchnext.components.data import ingest as steps
from watchnext.components.data.feedback import stage_all
from watchnext.components.recommender.refresh import refresh_features
from watchnext.core.workspace import Workspace
from watchnext.flows.cluster import parts_as_tasks
from watchnext.flows.noting import NOTED


@flow(name="watchnext-ingest", **NOTED)
def ingest(
    workspace: str,
    events: str | None = None,
    items: str | None = None,
    users: str | None = None,
    accept: bool = False,
) -> int | None:
    """Gives the number of the new batch, or None when nothing was new."""
    opened, batch = Workspace.open(workspace), None
    with opened.writing():
        try:
            if staged := stage(workspace, events, items, users):
                validate(workspace, staged, accept)
                batch = commit(workspace, staged)
        finally:
            steps.discard(opened)
        materialize(workspace)
    return batch


@task(cache_policy=NO_CACHE)
def stage(workspace: str, events: str | None, items: str | None, users: str | None) -> Path | None:
    return stage_all(Workspace.open(workspace), events, items, users)


@task(cache_policy=NO_CACHE)
def validate(workspace: str, staged: Path, accept: bool) -> None:
    report = steps.validate(Workspace.open(workspace), staged, accept)
    create_link_artifact(report.as_uri(), "Data Docs", key="watchnext-data-docs")


@task(cache_policy=NO_CACHE)
def commit(workspace: str, staged: Path) -> int:
    batch = steps.commit(Workspace.open(workspace), staged)
    logging.getLogger(__name__).info("Batch %s: %s.", batch.number, batch.summary())
    return batch.number


@task(cache_policy=NO_CACHE)
def materialize(workspace: str) -> int:
    with parts_as_tasks():
        return refresh_features(Workspace.open(workspace))
