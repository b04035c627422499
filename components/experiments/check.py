"""Reads an experiment's live results and takes the step that they call for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from watchnext.components.data.feedback import all_events
from watchnext.components.data.lake import Lake
from watchnext.components.data.served import ServedLog
from watchnext.components.experiments.decision import Decision, decide
from watchnext.components.experiments.outcomes import measure
from watchnext.components.experiments.record import Deployment, DeploymentRecord
from watchnext.components.experiments.release import (
    OVERTAKEN,
    announce,
    crowned,
    is_overtaken,
    next_place,
)
from watchnext.components.experiments.status import analysis_table, save_analysis
from watchnext.components.experiments.turn import turn
from watchnext.components.experiments.webhook import notify
from watchnext.core import columns as c
from watchnext.core.settings import Settings
from watchnext.core.workspace import Workspace
from watchnext.features.attributes import Catalog
from watchnext.features.clock import micros, to_datetime, watermark
from watchnext.features.expressions import with_expressions
from watchnext.features.ids import Ids


@dataclass(frozen=True)
class Checked:
    messages: list[str]
    decision: Decision | None
    """None when no experiment was running."""

    def summary(self) -> str:
        table = [analysis_table(self.decision.as_json())] if self.decision else []
        return "\n".join([*table, *self.messages])


def check(workspace: Workspace) -> Checked:
    """Safe to kill or repeat: each step is one write of the record, and the next check goes on."""
    record = DeploymentRecord(workspace)
    deployment = record.read()
    decision, messages = None, []
    if deployment.salt:
        exposures, events = ServedLog(workspace).exposures(deployment.salt), all_events(workspace)
        if workspace.settings.logged != workspace.settings.objectives:
            items = Lake(workspace).items()
            catalog = Catalog(Ids.distinct(items[c.ITEM]), items)
            events = with_expressions(events, catalog, workspace.settings)
        decision, now = analyse(exposures, events, deployment, workspace.settings)
        evidence = save_analysis(workspace, deployment, decision.as_json())
        messages.append(_act(workspace, deployment, decision, evidence, now))
    deployment = record.read()
    if deployment.waiting and not deployment.challenger and not deployment.paused:
        messages.append(_start_waiting(workspace, deployment, deployment.waiting))
    # Every check mirrors, which mends aliases left behind by a crash or by MLflow being down.
    if (deployment := record.read()).champion:
        announce(workspace, deployment)
    return Checked(messages or ["No experiment is running."], decision)


def analyse(
    exposures: pl.DataFrame, events: pl.DataFrame, deployment: Deployment, settings: Settings
) -> tuple[Decision, int]:
    """The decision, and the data's time at which it was made.

    The clock follows feedback, not requests, so windows stay open while feedback is delayed.
    """
    now = watermark(np.sort(micros(events[c.TIME])))
    # The same watermark backwards: a few requests with old stamps cannot bring the deadline on.
    start = -watermark(np.sort(-micros(exposures[c.TIME]))) if len(exposures) else now
    outcomes = measure(exposures, events, deployment, settings)
    return decide(outcomes, deployment, settings.rollout, start, now), now


def _act(
    workspace: Workspace, judged: Deployment, decision: Decision, evidence: dict[str, Any], now: int
) -> str:
    version = str(judged.challenger)
    if decision.action == "wait":
        return f"Version {version} stays at {judged.share * 100:g}% of users. {decision.reason}"
    record = DeploymentRecord(workspace)
    with record.locked() as latest:
        if (latest.salt, latest.share) != (judged.salt, judged.share):
            return "The experiment changed during the analysis, so this check did nothing."
        if decision.action == "ramp":
            changed = latest.but(share=decision.share, ramped_at=to_datetime(now))
            action, event, news = "ramp", None, f"now has {decision.share * 100:g}% of users"
        elif decision.action in ("win", "no_loss"):
            changed = crowned(latest, version)
            action, event, news = "promote", "promotion", "is the new champion"
        else:
            changed = latest.without_experiment()
            action, event, news = "rollback", "rollback", "was withdrawn"
        message = f"Version {version} {news}. {decision.reason}"
        record.write(changed, action, message, evidence)
    if event:
        notify(workspace, event, message)
    return message


def _start_waiting(workspace: Workspace, deployment: Deployment, version: str) -> str:
    record = DeploymentRecord(workspace)
    if is_overtaken(workspace, version, deployment.champion):
        message = f"Version {version} is dropped: {OVERTAKEN}"
        record.write(deployment.but(waiting=None), "drop", message)
        return message
    # Imported here because it loads torch, which a routine check does not need.
    from watchnext.components.evaluation.regate import regate

    with turn(workspace) as ours:
        if not ours:
            return f"Version {version} waits for another command to finish."
        report = regate(workspace, version)
    with record.locked() as latest:
        if latest.revision != deployment.revision:
            return f"The deployment changed while version {version} was gated again."
        if report.outcome == "passed":
            changed, outcome = next_place(latest, version, workspace)
            action, message = f"release as {outcome.state}", outcome.message
            event = "promotion" if outcome.state == "champion" else None
        else:
            # Deferred too: gating it at every check until it passed would pass it by luck.
            changed, action = latest.but(waiting=None), "drop"
            event = "rejection" if report.outcome == "rejected" else None
            message = f"Version {version} waited, then did not pass again. {report.summary()}"
        record.write(changed, action, message)
    if event:
        notify(workspace, event, message)
    return message
