"""One candidate, from the log to a registered version: train, gate, catch up, track."""

import logging
import math
import tempfile
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from watchnext.components.data.lake import Lake
from watchnext.components.evaluation.gates import GateReport, health_checks
from watchnext.components.evaluation.health import health
from watchnext.components.evaluation.judge import Verdict, judge
from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.recommender.bundle import (
    EVALUATED,
    MODEL_SETTINGS,
    SHIPPED,
    Bundle,
    Lineage,
)
from watchnext.components.recommender.model import Model, parameter_count
from watchnext.components.recommender.refresh import load_log
from watchnext.components.training import fitting
from watchnext.components.training.diagnostics import diagnose
from watchnext.components.training.pictures import pictures
from watchnext.components.training.registry import Registry
from watchnext.components.training.timeline import Timeline
from watchnext.components.training.tracking import Run, Tracker
from watchnext.components.training.warm_start import parent_model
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


def latest_attempt(workspace: Workspace) -> str | None:
    """The version that a retrain already made from this very data and these settings, if any."""
    lake = Lake(workspace)
    now = (lake.revision(), [batch.number for batch in lake.batches()], True)
    settings = workspace.settings.model_dump(mode="json", include=MODEL_SETTINGS)
    for version in Registry(workspace).local_versions():
        made = Bundle.open(workspace.bundle(version)).manifest
        # One that passed and is in no record was cut off before its release, and is made again.
        settled = made.gates["outcome"] != "passed" or _was_released(workspace, version)
        if (
            (made.revision, made.batches, made.shipping) == now
            and made.settings == settings
            and settled
        ):
            return version
    return None


def _was_released(workspace: Workspace, version: str) -> bool:
    records = [entry.deployment for entry in DeploymentRecord(workspace).audit(last=1_000)]
    return any(version in (r.champion, r.challenger, r.waiting) for r in records)


def build_candidate(workspace: Workspace, shipping: bool, name: str | None = None) -> Candidate:
    """Registers the model whatever the gates say, and changes nothing that is served.

    Only a candidate that is meant for `shipping` may continue from the champion.
    """
    name = name or f"{'run' if shipping else 'train'} {datetime.now(UTC):%Y-%m-%d %H:%M:%S}"
    with workspace.writing():
        log = load_log(workspace)
        timeline = Timeline.cut(log)
        with Tracker(workspace).run(name) as run:
            if (reports := Lake(workspace).reports / "docs").is_dir():
                run.folder(reports, "data_docs")
            return _build(workspace, log, timeline, run, shipping)


def _build(
    workspace: Workspace, log: Log, timeline: Timeline, run: Run, shipping: bool
) -> Candidate:
    settings, lake, store = workspace.settings, Lake(workspace), Store(workspace.feast)
    name, champion = champion_of(workspace) or (None, None)
    parent: Model | str = "it is an experiment"
    if shipping:
        parent = parent_model(champion, settings, log, timeline, lake.revision())
    lineage = Lineage(
        fingerprint=lake.fingerprint(),
        batches=[batch.number for batch in lake.batches()],
        revision=lake.revision(),
        shipping=shipping,
        parent=None if isinstance(parent, str) else name,
    )
    how = (
        f"full retrain, because {parent}"
        if isinstance(parent, str)
        else f"warm start from version {name}"
    )
    run.settings(settings)
    run.tags(
        {
            "training": how,
            "data_fingerprint": lineage.fingerprint,
            "data_batches": f"{len(lineage.batches)}, up to number {lineage.batches[-1]}",
            "gate_window_from": to_datetime(timeline.gate).isoformat(timespec="seconds"),
        }
    )

    logger.info("Training on %s impressions: %s.", f"{len(log.time):,}", how)
    started = time.perf_counter()
    if isinstance(parent, str):
        trained = fitting.train(log, settings, timeline)
    else:
        trained = fitting.advance(parent, log, timeline.gate)
    seconds = time.perf_counter() - started

    logger.info("Judging it on the last %s.", f"{len(log.between(timeline.gate, log.end)):,}")
    verdict = judge(trained.model, champion, log, timeline.gate, store, settings)
    shipped, report = _catch_up(trained.model, verdict, log, store, workspace)
    lineage.gates = report.model_dump()

    metrics = _metrics(trained.model, verdict, log, settings.gates.confidence) | {
        "training_seconds": seconds
    }
    run.metrics(metrics)
    run.curves(trained.curves)
    run.json(lineage.gates, "gates.json")
    run.tags({"gates": report.outcome})
    inherited = champion.manifest.diagnostics if champion and lineage.parent else None
    lineage.diagnostics = diagnose(trained, verdict.evaluation, inherited)
    lineage.created, lineage.run_id = datetime.now(UTC), run.id
    lineage.training, lineage.metrics = how, metrics
    for file, figure in pictures(trained.curves, lineage.diagnostics):
        run.figure(figure, file)
    with tempfile.TemporaryDirectory(dir=workspace.state) as scratch:
        states = {SHIPPED: shipped, EVALUATED: trained.model}
        bundle = Bundle.write(
            Path(scratch) / "bundle", states, Snapshot.read(store.items_file), lineage
        )
        tags = {"gates": report.outcome, "gate_summary": report.summary()[:2_000], "training": how}
        version = Registry(workspace).register(bundle.folder, run, tags)
    return Candidate(version, report, how, metrics)


def _catch_up(
    model: Model, verdict: Verdict, log: Log, store: Store, workspace: Workspace
) -> tuple[Model, GateReport]:
    shipped = fitting.caught_up(model, log)
    checks = health_checks(health(shipped, log, store), workspace.settings.gates)
    after = [
        check.model_copy(update={"name": f"{check.name} after catching up"}) for check in checks
    ]
    return shipped, GateReport.of(verdict.report.checks + after)


def _metrics(model: Model, verdict: Verdict, log: Log, confidence: float) -> dict[str, float]:
    found = dict(verdict.evaluation.figures)
    for name, estimate in verdict.evaluation.metrics.items():
        found[name] = estimate.value
        found[f"{name}.low"], found[f"{name}.high"] = estimate.interval(confidence)
    found |= {f"weight.{name}": weight for name, weight in model.weights.items()}
    found["parameters.ranker"] = parameter_count(model.ranker)
    if model.neural is not None:
        found["parameters.network"] = parameter_count(model.neural)
    if model.ranker.user.hashed:
        active = log.users.ids.keys[np.unique(log.user[-model.facts.span :])]
        found["user_collision_rate"] = model.ranker.user.collision_rate(active)
    return {name: float(value) for name, value in found.items() if math.isfinite(value)}
