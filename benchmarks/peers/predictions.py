"""The peers' predictions for KuaiRand's last two days.

Run as `.venv-peers/bin/python -m benchmarks.peers.predictions`. Settings and the stopping point
are chosen on the last day before the cut, and each peer is then refitted on everything before the
cut, with three seeds. `mmoe` has ids and attributes, as in torch-rechub's own examples;
`mmoe-statistics` also has LightGBM's running counts and means.
"""

import contextlib
import io
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import cache, partial
from itertools import islice, product

import lightgbm
import numpy as np
import polars as pl
import polars.selectors as cs
import torch
from torch_rechub.basic.features import DenseFeature, SparseFeature
from torch_rechub.models.multi_task import MMOE
from torch_rechub.trainers import MTLTrainer

from benchmarks.peers.prediction_features import IDS, TARGETS, tables
from benchmarks.peers.results import read, result_path, save, show
from benchmarks.splits import Split, prediction_metrics, prediction_split

SEEDS = (0, 1, 2)
MAX_EPOCHS = 8
PATIENCE = 2
FEW_VALUES = 100

Predict = Callable[[int], pl.DataFrame]
"""Fits with a seed, and predicts the test rows."""


@cache
def _splits() -> tuple[Split, Split]:
    final = prediction_split()
    return Split.of(final.log, "validation", final.train, final.moment - timedelta(days=1)), final


def boosted_trees() -> Predict:
    validation, final = _splits()

    @cache
    def features(last: bool, daily: bool) -> list[pl.DataFrame]:
        return [table.drop(IDS) for table in tables(final if last else validation, daily)]

    def dataset(table: pl.DataFrame, labels: pl.Series) -> lightgbm.Dataset:
        codes = table.select(cs.integer()).columns
        few = [table.columns.index(name) for name in codes if table[name].max() < FEW_VALUES]
        return lightgbm.Dataset(table.to_numpy(), labels.to_numpy(), categorical_feature=few)

    def parameters(target: str, leaves: int, seed: int) -> dict[str, object]:
        return {
            "objective": "regression" if target == "watch_seconds" else "binary",
            "learning_rate": 0.03,
            "num_leaves": leaves,
            "min_data_in_leaf": 100,
            "feature_fraction": 0.4,
            "bagging_fraction": 0.8,
            "bagging_freq": 1,
            "lambda_l2": 20,
            "cat_smooth": 100,
            "seed": seed,
            "verbosity": -1,
        }

    def trial(target: str, daily: bool, leaves: int) -> tuple[float, bool, int, int]:
        train, test = features(False, daily)
        model = lightgbm.train(
            parameters(target, leaves, 0),
            dataset(train, validation.train[target]),
            num_boost_round=2000,
            valid_sets=[dataset(test, validation.test[target])],
            callbacks=[lightgbm.early_stopping(50, verbose=False)],
        )
        (loss,) = model.best_score["valid_0"].values()
        return loss, daily, leaves, model.best_iteration

    grid = list(product((False, True), (8, 31)))
    chosen = {target: min(trial(target, *point) for point in grid) for target in TARGETS}

    def predict(seed: int) -> pl.DataFrame:
        predicted = {}
        for target, (_, daily, leaves, rounds) in chosen.items():
            train, test = features(True, daily)
            labelled = dataset(train, final.train[target])
            model = lightgbm.train(parameters(target, leaves, seed), labelled, rounds)
            predicted[target] = model.predict(test.to_numpy())
        return pl.DataFrame(predicted)

    return predict


def mmoe(statistics: bool) -> Predict:
    validation, final = _splits()

    def trial(decay: float) -> tuple[float, float, int]:
        curve: list[float] = []
        for predicted in islice(_mmoe_epochs(validation, statistics, decay, 0), MAX_EPOCHS):
            figures = prediction_metrics(validation.test, predicted)
            error = figures["watch_rmse"] / validation.test["watch_seconds"].std()
            curve.append(figures["click_auc"] + figures["like_auc"] - error)
            if len(curve) - np.argmax(curve) > PATIENCE:
                break
        return max(curve), decay, int(np.argmax(curve))

    _, decay, epoch = max(trial(decay) for decay in (1e-5, 1e-4, 1e-3))
    return lambda seed: next(islice(_mmoe_epochs(final, statistics, decay, seed), epoch, None))


def _mmoe_epochs(split: Split, statistics: bool, decay: float, seed: int) -> Iterator[pl.DataFrame]:
    torch.manual_seed(seed)
    table = pl.concat(tables(split, daily=True))
    if not statistics:
        table = table.drop(cs.contains(":"))
    known = len(split.train)
    logged = cs.float().fill_null(0).log1p()
    table = table.with_columns((logged - logged.head(known).mean()) / logged.head(known).std())
    features = [
        SparseFeature(column.name, column.max() + 1, embed_dim=8)
        if column.dtype.is_integer()
        else DenseFeature(column.name)
        for column in table
    ]
    columns = {column.name: torch.tensor(column.cast(pl.Float32).to_numpy()) for column in table}
    spread = split.train["watch_seconds"].std()
    labels = torch.tensor(
        split.train.select("click", "like", pl.col("watch_seconds") / spread).to_numpy()
    )
    tasks = ["classification", "classification", "regression"]
    model = MMOE(features, tasks, 4, {"dims": [128, 64], "dropout": 0.1}, [{"dims": [32]}] * 3)
    trainer = MTLTrainer(model, tasks, optimizer_params={"lr": 1e-3, "weight_decay": decay})
    while True:
        batches = (
            ({name: values[rows] for name, values in columns.items()}, labels[rows])
            for rows in torch.randperm(known).tensor_split(known // 1024)
        )
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.train_one_epoch(batches)
        with torch.no_grad():
            outputs = model.eval()({name: values[known:] for name, values in columns.items()})
        yield pl.DataFrame(outputs.numpy(), TARGETS, orient="row").with_columns(
            pl.col("watch_seconds").clip(0) * spread
        )


PEERS = {
    "lightgbm": boosted_trees,
    "mmoe": partial(mmoe, statistics=False),
    "mmoe-statistics": partial(mmoe, statistics=True),
}


def main() -> None:
    for peer, tune in PEERS.items():
        path = result_path("predictions", peer)
        if path.exists():
            continue
        print(f"Measuring {peer}", file=sys.stderr)
        predict, rows = tune(), []
        for seed in SEEDS:
            start = time.process_time()
            figures = prediction_metrics(_splits()[1].test, predict(seed))
            rows.append(
                {"peer": peer, "seed": seed, **figures, "seconds": time.process_time() - start}
            )
        save(path, rows)
    by_peer = read("predictions").drop("seed").group_by("peer", maintain_order=True)
    print("Mean over the seeds")
    show(by_peer.mean())
    print("Standard deviation")
    show(by_peer.agg(pl.all().std()))


if __name__ == "__main__":
    main()
