"""Simulated workspaces to time, each from a fresh seed.

Trained ones are kept under benchmarks/out/platforms; delete that folder to train them again.
"""

import random
import shutil
from pathlib import Path

import polars as pl

from watchnext.components.data.infer import init_workspace
from watchnext.components.data.ingest import commit, stage
from watchnext.components.data.lake import Lake
from watchnext.components.experiments.record import Deployment, DeploymentRecord
from watchnext.components.recommender.bundle import SHIPPED, Bundle, Lineage
from watchnext.components.recommender.model import Model
from watchnext.components.recommender.refresh import feature_origin, load_log, refresh_features
from watchnext.components.simulation import World, WorldSettings
from watchnext.components.simulation.files import write_log
from watchnext.components.training import fitting
from watchnext.components.training.timeline import Timeline
from watchnext.core.workspace import Workspace
from watchnext.features.log import Log
from watchnext.features.rows import item_rows
from watchnext.features.store import Snapshot, Store

OUT = Path(__file__).parent / "out" / "platforms"
SMALL, LARGE, USERS = 100_000, 1_000_000, 2_000
# A user of the simulator has about this many impressions in a week.
WEEKLY_EVENTS = 92


def simulated(folder: Path, events: int, videos: int) -> Workspace:
    """A week's files, with `init` done."""
    folder.mkdir(parents=True)
    seed, users = random.randrange(10**6), events // WEEKLY_EVENTS
    world = World(WorldSettings(users=users, videos=videos, channels=videos // 50, seed=seed))
    return init_workspace(folder, *write_log(world.run(7), folder, "parquet")).workspace


def ingested(folder: Path, events: int, videos: int) -> Workspace:
    with (workspace := simulated(folder, events, videos)).writing():
        commit(workspace, stage(workspace))
    return workspace


def workspace_of(videos: int) -> Workspace:
    """With a champion of default settings, and no live events."""
    folder = OUT / str(videos)
    if not (folder / ".watchnext" / "deployment").exists():
        shutil.rmtree(folder, ignore_errors=True)
        workspace, log, model = (_trained if videos <= SMALL else _enlarged)(folder, videos)
        snapshot = Snapshot(*item_rows(log), feature_origin(workspace))
        snapshot.write(Store.of(workspace).items_file)
        Bundle.write(workspace.bundle("1"), {SHIPPED: model}, snapshot, Lineage())
        DeploymentRecord(workspace).write(Deployment(champion="1"), "promote", "benchmark")
    shutil.rmtree(folder / ".watchnext" / "live", ignore_errors=True)
    return Workspace.open(folder)


def _trained(folder: Path, videos: int) -> tuple[Workspace, Log, Model]:
    workspace = ingested(folder, USERS * WEEKLY_EVENTS, videos)
    refresh_features(workspace, log := load_log(workspace))
    return workspace, log, fitting.train(log, workspace.settings, Timeline.cut(log)).model


def _enlarged(folder: Path, videos: int) -> tuple[Workspace, Log, Model]:
    """The same log and networks, with unwatched videos added to the catalogue and the index."""
    shutil.copytree(workspace_of(SMALL).root, folder, ignore=shutil.ignore_patterns("deployment"))
    workspace = Workspace.open(folder)
    lake, model = Lake(workspace), Bundle.open(workspace.bundle("1")).model()
    count = videos - SMALL
    added = lake.items().select(pl.all().sample(count, with_replacement=True))
    added = added.with_columns(item_id="idle" + pl.int_range(count).cast(pl.String))
    log = Log(lake.events(), pl.concat([lake.items(), added]), lake.users(), workspace.settings)
    model.neural.learn(log, log.end)
    return workspace, log, model
