"""Every move of the deployment record: release, start, promote, roll back and resume.

Each writes the record first and tells MLflow and the webhook afterwards, so neither can delay it.
"""

import json
import logging
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from watchnext.components.experiments.outcomes import primary_metric
from watchnext.components.experiments.record import (
    EXTERNAL,
    KEPT_CHAMPIONS,
    Deployment,
    DeploymentRecord,
)
from watchnext.components.experiments.status import last_analysis
from watchnext.components.experiments.webhook import notify
from watchnext.components.training.registry import Registry
from watchnext.core.errors import ModelError, SettingsError, WatchnextError
from watchnext.core.workspace import Workspace

__all__ = ["Outcome", "notify", "promote", "release", "resume", "rollback", "start"]

log = logging.getLogger(__name__)

State = Literal["champion", "challenger", "waiting", "held"]
OVERTAKEN = (
    "the champion's weights or rules have changed since it was trained. The next retrain takes "
    "its place."
)


@dataclass(frozen=True)
class Outcome:
    state: State
    """What the version now is. `held` is waiting because releases are paused."""
    message: str


@dataclass(frozen=True)
class Order:
    """Who asks for a change by hand, and the `Deployment.situation` that they were shown."""

    actor: str | None = None
    seen: str | None = None

    def check(self, now: Deployment) -> None:
        if self.seen not in (None, now.situation):
            raise WatchnextError("What serves has changed since you looked, so nothing was done.")


AT_THE_TERMINAL = Order()


def release(workspace: Workspace, version: str) -> Outcome:
    """Sends a version that passed its gates as far towards users as it may go."""
    Registry(workspace).fetch(version)
    record = DeploymentRecord(workspace)
    with record.locked() as now:
        changed, outcome = next_place(now, version, workspace)
        saved = record.write(changed, f"release as {outcome.state}", outcome.message)
    announce(
        workspace, saved, "promotion" if outcome.state == "champion" else None, outcome.message
    )
    return outcome


def next_place(now: Deployment, version: str, workspace: Workspace) -> tuple[Deployment, Outcome]:
    passed = f"Version {version} passed its gates"
    if now.paused:
        message = f"{passed}, and is held until `watchnext rollout resume`."
        return now.but(waiting=version), Outcome("held", message)
    if now.challenger:
        message = f"{passed}, and waits for the experiment on version {now.challenger} to end."
        return now.but(waiting=version), Outcome("waiting", message)
    if is_overtaken(workspace, version, now.champion):
        return now.but(waiting=version), Outcome("waiting", f"{passed}, but {OVERTAKEN}")
    now = now.but(waiting=None)
    if not now.champion or (workspace.settings.rollout.mode == "immediate" and not now.external):
        return crowned(now, version), Outcome("champion", f"{passed} and is the champion.")
    changed = _challenged(now, version, workspace)
    message = f"{passed}, and is on trial with {changed.share * 100:g}% of users."
    return changed, Outcome("challenger", message)


def start(
    workspace: Workspace,
    version: str,
    force: bool = False,
    external: bool = False,
    metric: str | None = None,
) -> Deployment:
    """Starts an experiment by hand. With nothing to compare with, the version becomes champion."""
    gates, metric = _gates(workspace, version), primary_metric(workspace.settings, metric)
    if gates != "passed" and not force:
        raise ModelError(
            f"Version {version} did not pass its gates (they say: {gates}). "
            "Add --force to show it to users all the same."
        )
    record = DeploymentRecord(workspace)
    with record.locked() as now:
        if now.challenger:
            raise WatchnextError(
                f"Version {now.challenger} is already on trial. End that with "
                "`watchnext rollout promote` or `watchnext rollout rollback` first."
            )
        if external:
            now = now.but(external=True, champion=now.champion or version)
        if version == now.incumbent:
            raise WatchnextError(
                f"Version {version} is already the champion. Name another, or add --external to "
                "test it against your own recommender."
            )
        now = now.but(waiting=None if now.waiting == version else now.waiting)
        changed = (
            _challenged(now, version, workspace, metric) if now.champion else crowned(now, version)
        )
        forced = "" if gates == "passed" else f", overriding gates that say: {gates}"
        saved = record.write(changed, "start", f"Version {version} was started by hand{forced}.")
    announce(workspace, saved)
    return saved


def promote(workspace: Workspace, order: Order = AT_THE_TERMINAL) -> Deployment:
    """Makes the challenger champion without waiting for its results."""
    record = DeploymentRecord(workspace)
    with record.locked() as now:
        order.check(now)
        if not now.challenger:
            raise WatchnextError(
                "No version is on trial. Start one with `watchnext rollout start VERSION`."
            )
        reason = f"Version {now.challenger} was promoted by hand."
        changed, evidence = crowned(now, now.challenger), _known(workspace, now)
        saved = record.write(changed, "promote", reason, evidence, order.actor)
    announce(workspace, saved, "promotion", reason)
    return saved


def rollback(
    workspace: Workspace, to: str | None = None, order: Order = AT_THE_TERMINAL
) -> Deployment:
    """Ends the experiment, or else restores the previous champion, and pauses releases."""
    record = DeploymentRecord(workspace)
    now = record.read()
    order.check(now)
    target = to or now.way_back
    if not target:
        raise WatchnextError(
            "No experiment is running and there is no earlier champion, so nothing was rolled "
            "back. Name a version with --to."
        )
    if target not in (now.incumbent, EXTERNAL):
        gates = _gates(workspace, target)  # This also proves that the bundle is here to serve.
        if gates != "passed" and target not in now.previous:
            raise ModelError(
                f"Version {target} is not a recent champion and did not pass its gates. "
                f"Use `watchnext rollout start {target} --force` to try it."
            )
    with record.locked() as latest:
        order.check(latest)
        # A check that ramped meanwhile must not make a rollback fail.
        changed = latest.without_experiment().but(
            paused=True,
            external=target == EXTERNAL,
            champion=latest.champion if target == EXTERNAL else target,
            previous=tuple(version for version in latest.previous if version != target),
            waiting=None if latest.waiting == target else latest.waiting,
        )
        left = latest.challenger or latest.incumbent
        reason = f"Rolled back by hand from {describe(left)} to {describe(target)}."
        saved = record.write(changed, "rollback", reason, _known(workspace, latest), order.actor)
    announce(workspace, saved, "rollback", reason)
    return saved


def resume(workspace: Workspace, order: Order = AT_THE_TERMINAL) -> Deployment:
    record = DeploymentRecord(workspace)
    with record.locked() as now:
        order.check(now)
        if not now.paused:
            return now
        reason = "Automatic releases were resumed."
        return record.write(now.but(paused=False), "resume", reason, actor=order.actor)


def crowned(now: Deployment, version: str) -> Deployment:
    earlier = [name for name in now.previous if name not in (version, now.incumbent)]
    previous = (*earlier, now.incumbent)[-KEPT_CHAMPIONS:] if now.incumbent else ()
    return now.without_experiment().but(champion=version, external=False, previous=previous)


def announce(
    workspace: Workspace, saved: Deployment, event: str | None = None, message: str = ""
) -> None:
    if event:
        notify(workspace, event, message)
    try:
        Registry(workspace).mirror(saved.champion, saved.challenger)
    except SettingsError as error:
        log.warning("MLflow's aliases were not updated: %s", error)


def describe(version: str | None) -> str:
    return "your own recommender" if version == EXTERNAL else f"version {version}"


def _known(workspace: Workspace, now: Deployment) -> dict[str, Any] | None:
    try:
        return last_analysis(workspace, now)
    except (OSError, ValueError):  # A damaged analysis must not stand in the way of a rollback.
        return None


def _challenged(
    now: Deployment, version: str, workspace: Workspace, metric: str | None = None
) -> Deployment:
    steps, days = workspace.settings.rollout.steps, workspace.settings.rollout.deadline_days
    if days >= workspace.settings.serving.keep_days:
        raise SettingsError(
            f"An experiment of {days:g} days would outlast its served log. Raise "
            "serving.keep_days above rollout.deadline_days."
        )
    return now.but(
        challenger=version,
        share=steps[0],
        steps=steps,
        salt=uuid.uuid4().hex,
        metric=primary_metric(workspace.settings, metric),
        started_at=datetime.now(UTC),
    )


def is_overtaken(workspace: Workspace, version: str, champion: str | None) -> bool:
    """Whether releasing a retrain would undo weights or rules that have won, or lost, since."""
    made = _manifest(workspace, version)
    if champion is None or made.get("inherited") is None:
        return False
    own, theirs = (m["states"]["shipped"]["pins"] for m in (made, _manifest(workspace, champion)))
    return theirs not in (own, made["inherited"])


def _gates(workspace: Workspace, version: str) -> str:
    return str((_manifest(workspace, version).get("gates") or {}).get("outcome", "never run"))


def _manifest(workspace: Workspace, version: str) -> dict[str, Any]:
    # A local copy is enough, so a rollback works even when mlflow.yaml does not load.
    local = version.isdigit() and workspace.bundle(version).is_dir()
    folder = workspace.bundle(version) if local else Registry(workspace).fetch(version)
    path = folder / "manifest.json"
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError:
        raise ModelError(f"{path} is damaged, so version {version} cannot serve.") from None
    return manifest
