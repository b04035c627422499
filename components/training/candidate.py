"""One candidate, from the log to a registered version: train, gate, catch up, track."""

import logging
import math
import tempfile
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

import numpy as np

from watchnext.components.cluster.training import training_for
from watchnext.components.data.lake import Lake
from watchnext.components.evaluation.gates import GateReport, health_checks
from watchnext.components.evaluation.health import health
from watchnext.components.evaluation.judge import Verdict, judge, numbers
from watchnext.components.evaluation.offline import Evaluation
from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.plugins.rehearsal import rehearse
from watchnext.components.recommender.bundle import (
    EVALUATED,
    MODEL_SETTINGS,
    SHIPPED,
    Bundle,
    Lineage,
)
from watchnext.components.recommender.model import Model, parameter_count
from watchnext.components.recommender.refresh import load_log
from watchnext.components.training import fitting, pages
from watchnext.components.training.diagnostics import diagnose
from watchnext.components.training.pictures import pictures
from watchnext.components.training.registry import Registry
from watchnext.components.training.timeline import Timeline
from watchnext.components.training.tracking import Run, Tracker
from watchnext.components.training.warm_start import parent_model
from watchnext.core.settings import Settings
from watchnext.core.settings.pins import pins_between, with_pins
from watchnext.core.workspace import Workspace
from watchnext.features.clock import to_datetime
from watchnext.features.log import Log
from watchnext.features.store import Snapshot, Store

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    version: str
    report: GateReport
    training: str
    """Whether it was a warm start or a full retrain, and why."""
    metrics: dict[str, float]


def champion_of(workspace: Workspace) -> tuple[str, Bundle] | None:
    version = DeploymentRecord(workspace).read().champion
    return (version, Bundle.open(Registry(workspace).fetch(version))) if version else None


def with_pins_of(champion: Bundle | None, workspace: Workspace) -> Workspace:
    """The workspace with the weights and rules that won, where its own have not changed since."""
    if champion is None or not champion.pins:
        return workspace
    return Workspace(workspace.root, with_pins(workspace.settings, champion.pins))


def latest_attempt(workspace: Workspace) -> str | None:
    """The version that a retrain already made from this very data and these settings, if any."""
    lake = Lake(workspace)
    now = (lake.revision(), [batch.number for batch in lake.batches()], True)
    _, champion = champion_of(workspace) or (None, None)
    chosen = with_pins_of(champion, workspace).settings
    settings = chosen.model_dump(mode="json", include=MODEL_SETTINGS)
    for version in Registry(workspace).gather():
        made = Bundle.open(workspace.bundle(version)).manifest
        # One that passed and is in no record was cut off before its release, and is made again.
        settled = made.gates["outcome"] != "passed" or _was_released(workspace, version)
        if (
            (made.revision, made.batches, made.shipping) == now
            and made.settings == settings
            and made.states[SHIPPED].pins == pins_between(workspace.settings, chosen)
            and settled
        ):
            return version
    return None


def _was_released(workspace: Workspace, version: str) -> bool:
    records = [entry.deployment for entry in DeploymentRecord(workspace).audit(last=1_000)]
    return any(version in (r.champion, r.challenger, r.waiting) for r in records)


def build_candidate(
    workspace: Workspace, shipping: bool, name: str | None = None, label: str = ""
) -> Candidate:
    """Registers the model whatever the gates say, and changes nothing that is served.

    Only a candidate that is meant for `shipping` may continue from the champion. With no `name`,
    the run is called by its version and its `label`.
    """
    with workspace.writing():
        saved, lake = Workspace.open(workspace.root).settings, Lake(workspace)
        version, champion = champion_of(workspace) or (None, None)
        workspace = with_pins_of(champion, workspace) if shipping else workspace
        settings, log = workspace.settings, load_log(workspace)
        timeline = Timeline.cut(log)
        rehearse(workspace.root, settings, log)
        parent: Model | str = "it is an experiment"
        if shipping:
            parent = parent_model(champion, settings, log, timeline, lake.revision())
        lineage = Lineage(
            fingerprint=lake.fingerprint(),
            batches=[batch.number for batch in lake.batches()],
            revision=lake.revision(),
            shipping=shipping,
            inherited=champion.pins if champion and shipping else None,
            training=f"full retrain, because {parent}",
        )
        if not isinstance(parent, str):
            lineage.parent, lineage.training = version, f"warm start from version {version}"
        kind = f"warm from v{version}" if lineage.parent else "full retrain"
        label = label or (kind if shipping else "experiment")
        with Tracker(workspace).run(name or label) as run, training_for(workspace):
            making = Making(workspace, saved, log, run, lineage)
            making.announce(timeline.gate)
            return _train(making, timeline, parent, champion, None if name else label)


@dataclass(frozen=True)
class Making:
    """A version on its way to the registry. `saved` is what `watchnext.yaml` says."""

    workspace: Workspace
    saved: Settings
    log: Log
    run: Run
    lineage: Lineage

    @cached_property
    def store(self) -> Store:
        return Store.of(self.workspace)

    def announce(self, gate: int) -> None:
        run, lineage = self.run, self.lineage
        pages.show_settings(run, self.workspace.settings)
        pages.show_data(run, lineage.fingerprint, lineage.batches)
        start = to_datetime(gate).isoformat(timespec="seconds")
        run.tags({"training": lineage.training, "gate_window_from": start})

    def judge(self, model: Model, champion: Bundle | None, start: int) -> Verdict:
        """Each model has the rules that it would serve under: the saved ones, and its own pins."""
        model.facts.pins = pins_between(self.saved, self.workspace.settings)
        settings = self.workspace.settings.model_copy(update={"serving": self.saved.serving})
        logger.info("Judging it on the last %s impressions.", f"{(self.log.time >= start).sum():,}")
        return judge(model, champion, self.log, start, self.store, settings)

    def register(
        self, states: dict[str, Model], verdict: Verdict, seconds: float, label: str | None
    ) -> Candidate:
        workspace, run, lineage = self.workspace, self.run, self.lineage
        checks = health_checks(
            health(states[SHIPPED], self.log, self.store), workspace.settings.gates
        )
        after = [x.model_copy(update={"name": f"{x.name} after catching up"}) for x in checks]
        report = GateReport.of(verdict.report.checks + after)
        metrics = metrics_of(states[EVALUATED], verdict.evaluation, self.log, seconds)
        lineage.gates, lineage.metrics = report.model_dump(), metrics
        lineage.created, lineage.run_id = datetime.now(UTC), run.id
        pages.show_metrics(run, metrics)
        run.json(lineage.gates, "gates.json")
        run.tags({"gates": report.outcome})
        with tempfile.TemporaryDirectory(dir=workspace.state) as scratch:
            items, registry = Snapshot.read(self.store.items_file), Registry(workspace)
            bundle = Bundle.write(Path(scratch) / "bundle", states, items, lineage)
            tags = {"gates": report.outcome, "training": lineage.training}
            with workspace.writing():  # which proves that the lock was not lost meanwhile
                version = registry.register(bundle.folder, run, tags)
        pages.show_gates(registry, run, version, lineage.training, report)
        if label:
            run.tags({"mlflow.runName": f"v{version} {label}"})
        return Candidate(version, report, lineage.training, metrics)


def _train(
    making: Making,
    timeline: Timeline,
    parent: Model | str,
    champion: Bundle | None,
    label: str | None,
) -> Candidate:
    log, run, lineage = making.log, making.run, making.lineage
    if (reports := Lake(making.workspace).reports / "docs").is_dir():
        run.folder(reports, "data_docs")
    logger.info("Training on %s impressions: %s.", f"{len(log.time):,}", lineage.training)
    started = time.perf_counter()
    if isinstance(parent, str):
        trained = fitting.train(log, making.workspace.settings, timeline)
    else:
        trained = fitting.advance(parent, log, timeline.gate)
    seconds = time.perf_counter() - started
    for own in trained.model.own:
        if own.name not in trained.model.facts.shape.pair_features:
            logger.warning("%s never varies, or repeats another, so it is left out.", own.part)

    verdict = making.judge(trained.model, champion, timeline.gate)
    run.curves(trained.curves)
    inherited = champion.manifest.diagnostics if champion and lineage.parent else None
    lineage.diagnostics = diagnose(trained, verdict.evaluation, inherited)
    for file, figure in pictures(trained.curves, lineage.diagnostics):
        run.figure(figure, file)
    states = {SHIPPED: fitting.caught_up(trained.model, log), EVALUATED: trained.model}
    return making.register(states, verdict, seconds, label)


def metrics_of(model: Model, evaluation: Evaluation, log: Log, seconds: float) -> dict[str, float]:
    """Under the same keys for a retrain, an experiment and a trial of a search."""
    found = numbers(evaluation, model.settings.gates.confidence) | {"training_seconds": seconds}
    found |= {f"weight.{name}": weight for name, weight in model.weights.items()}
    found["parameters.ranker"] = parameter_count(model.ranker)
    if model.neural is not None:
        found["parameters.network"] = parameter_count(model.neural)
    if model.ranker.user.hashed:
        active = log.users.ids.keys[np.unique(log.user[-model.facts.span :])]
        found["user_collision_rate"] = model.ranker.user.collision_rate(active)
    return {name: float(value) for name, value in found.items() if math.isfinite(value)}
