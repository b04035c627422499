"""What the model benchmarks share: logs, fits over seeds as MLflow runs, and tables with spread.

Each finished fit is kept under `benchmarks/out/studies`, so a command resumes where it stopped.
Delete that folder to measure everything again.
"""

import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import torch

from benchmarks.splits import LOGS, OUT, table_path
from watchnext.components.data.infer import init_workspace
from watchnext.components.data.ingest import commit, stage
from watchnext.components.data.lake import Lake
from watchnext.components.ranking.examples import row_features
from watchnext.components.recommender.model import Model
from watchnext.components.simulation import World, WorldSettings
from watchnext.components.simulation.files import write_log
from watchnext.components.training import fitting
from watchnext.components.training.timeline import Timeline
from watchnext.components.training.tracking import Tracker
from watchnext.core.settings import Settings
from watchnext.core.workspace import Workspace
from watchnext.features.clock import micros
from watchnext.features.log import Log, contexts

FOLDER = OUT / "studies"
SEEDS = (0, 1, 2)
Metrics = dict[str, float]


@dataclass(frozen=True)
class Data:
    """Files as `init` and `ingest` leave them."""

    events: pl.DataFrame
    items: pl.DataFrame
    users: pl.DataFrame
    settings: Settings

    @classmethod
    def read(cls, *paths: Path) -> "Data":
        with tempfile.TemporaryDirectory() as folder:
            workspace = init_workspace(Path(folder), *paths).workspace
            with workspace.writing():
                commit(workspace, stage(workspace))
            lake = Lake(workspace)
            return cls(lake.events(), lake.items(), lake.users(), workspace.settings)

    @classmethod
    def played(cls, world: World, days: float) -> "Data":
        with tempfile.TemporaryDirectory() as folder:
            return cls.read(*write_log(world.run(days), Path(folder), "parquet"))

    def only(self, *objectives: str) -> "Data":
        kept = {name: self.settings.objectives[name] for name in objectives}
        return replace(self, settings=self.settings.model_copy(update={"objectives": kept}))

    def set(self, seed: int, *overrides: str) -> "Data":
        settings = self.settings.with_overrides([f"training.seed={seed}", *overrides])
        return replace(self, settings=settings)

    def log(self, asked: pl.DataFrame | None = None) -> Log:
        return Log(self.events, self.items, self.users, self.settings, asked)


@cache
def real(name: str) -> Data:
    return Data.read(*(table_path(name, table) for table in LOGS[name].files))


@cache
def simulated(days: int, **settings: object) -> tuple[Data, World]:
    world = World(WorldSettings(**settings))
    return Data.played(world, days), world


def fit_ranker(data: Data, log: Log, until: int | None = None) -> tuple[Model, Timeline]:
    """The production ranker alone, trained up to the gate window or to `until`."""
    timeline = Timeline.cut(log)
    model = fitting.new_model(log, data.settings, timeline)
    fitting.fit_ranker(model, log, timeline)
    fitting.advance_ranker(model, log, timeline.validation, timeline.gate)
    if until is not None:
        fitting.advance_ranker(model, log, timeline.gate, until)
    return model, timeline


@torch.no_grad()
def predict(model: Model, log: Log, pairs: pl.DataFrame) -> pl.DataFrame:
    """The ranker's part of `watchnext score`, which then needs no candidate sources."""
    ranker, now = model.ranker, np.full(len(pairs), log.end)
    now = micros(pairs["timestamp"]) if "timestamp" in pairs.columns else now
    queries = log.queries(log.users.ids.index(pairs["user_id"]), now)
    queries = replace(queries, **contexts(pairs, log.catalog.ids))
    items = log.items(log.catalog.ids.index(pairs["item_id"]), now)
    query, item, pair = row_features(queries, items, model.facts.shape.priors)
    logits, _ = ranker(
        ranker.query_side(queries, ranker.query_quantiles(query)),
        ranker.item_side(items, ranker.item_quantiles(item)),
        ranker.pair_quantiles(pair),
        ranker.position.device_rows(queries.device),
        lists=(queries, items),
    )
    values = ranker.heads.per_impression(ranker.heads.values(logits))
    return pl.DataFrame(values, list(ranker.heads.objectives), orient="row")


def measure(
    study: str, variant: str, fit: Callable[[int], Metrics], seeds: Sequence[int] = SEEDS
) -> pl.DataFrame:
    """One row of metrics for each seed."""
    rows = []
    for seed in seeds:
        path = FOLDER / "results" / study / f"{variant} {seed}.json"
        if not path.exists():
            metrics = {name: float(value) for name, value in fit(seed).items()}
            with _tracker(study).run(f"{variant}, seed {seed}") as run:
                run.settings({"variant": variant, "seed": seed})
                run.metrics({name: value for name, value in metrics.items() if np.isfinite(value)})
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(metrics))
        rows.append({"variant": variant, **json.loads(path.read_text())})
    return pl.DataFrame(rows)


def table(title: str, results: Sequence[pl.DataFrame], *columns: str, digits: int = 4) -> None:
    """Prints Markdown: each variant's mean ± standard deviation over seeds."""
    frame = pl.concat(results, how="diagonal")
    names = columns or frame.columns[1:]
    print(f"\n{title}\n\n| | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for (variant,), rows in frame.group_by("variant", maintain_order=True):
        cells = [_spread(rows[name].drop_nulls().to_numpy(), digits) for name in names]
        print(f"| {variant} | {' | '.join(cells)} |", flush=True)


def main(studies: Sequence[Callable[[], None]]) -> None:
    """Runs the studies named on the command line, or else all."""
    known = {study.__name__: study for study in studies}
    if unknown := set(sys.argv[1:]) - set(known):
        raise SystemExit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(known)}.")
    for name in sys.argv[1:] or known:
        known[name]()


def _spread(values: np.ndarray, digits: int) -> str:
    if not len(values):
        return ""
    digits = 0 if abs(values.mean()) >= 1000 else 2 if abs(values.mean()) >= 10 else digits
    return f"{values.mean():.{digits}f} ± {values.std(ddof=min(len(values) - 1, 1)):.{digits}f}"


@cache
def _tracker(study: str) -> Tracker:
    """One MLflow experiment for each study, in one store."""
    folder = FOLDER / "experiments" / study
    folder.mkdir(parents=True, exist_ok=True)
    store = {"tracking_uri": f"sqlite:///{FOLDER / 'mlflow.db'}", "experiment": study}
    (folder / "mlflow.yaml").write_text(json.dumps(store | {"registered_model": study}))
    return Tracker(Workspace(folder, Settings()))
