"""Census-Income as Ma et al. (2018) set it up, on the production MMoE module and training loop."""

from functools import cache

import numpy as np
import polars as pl
import torch
from torch.nn import functional as F

from benchmarks.splits import table_path
from watchnext.components.evaluation.estimates import auc
from watchnext.components.ranking.mmoe import MixtureOfExperts
from watchnext.components.training import loop
from watchnext.components.training.quantiles import Quantiles
from watchnext.features.attributes import Features

# Tasks, experts and each expert's width.
VARIANTS = {"MMoE": (2, 8, 8), "shared bottom": (2, 1, 80), "single task": (1, 1, 80)}
EDUCATION, MARITAL_STATUS, WEIGHT, INCOME = 4, 7, 24, 41
NUMERIC = (0, 5, 16, 17, 18, 30, 39)


@cache
def _data() -> tuple[torch.Tensor, torch.Tensor, int]:
    folder = table_path("kuairand-pure", "events").parents[1] / "census-income"
    train, test = (
        pl.read_csv(folder / f"{name}.csv.gz", has_header=False, infer_schema=False)
        for name in ("train", "test")
    )
    rows = pl.concat([train, test]).select(pl.all().str.strip_chars())
    labels = [
        rows[:, INCOME].str.contains("+", literal=True),
        rows[:, MARITAL_STATUS] == "Never married",
    ]
    numbers = Features(
        tuple(map(str, NUMERIC)), rows[:, NUMERIC].cast(pl.Float32).to_numpy(order="c")
    )
    quantiles = Quantiles(numbers.names)
    quantiles.fit(numbers.take(slice(len(train))))
    others = set(range(rows.width)) - {EDUCATION, MARITAL_STATUS, WEIGHT, INCOME, *NUMERIC}
    dummies = rows[:, sorted(others)].to_dummies().to_numpy(order="c")
    inputs = torch.cat([quantiles(numbers) * 4 - 2, torch.from_numpy(dummies)], dim=1)
    return inputs, torch.from_numpy(np.stack(labels, axis=1)).float(), len(train)


def fit(variant: str, seed: int) -> dict[str, float]:
    (inputs, labels, count), (tasks, experts, width) = _data(), VARIANTS[variant]
    torch.manual_seed(seed)
    model = MixtureOfExperts(inputs.shape[1], tasks, experts, [width], [8], gate_dropout=0.1)
    held = count + torch.randperm(len(inputs) - count).numpy()
    validation, test = np.array_split(held, 2)

    def losses(rows: np.ndarray) -> loop.Losses:
        index = torch.from_numpy(rows)
        logits = model(inputs.index_select(0, index))
        return {"both": F.binary_cross_entropy_with_logits(logits, labels[index, :tasks])}

    loop.fit(
        loop.Task("census", model, lambda: np.arange(count), losses, 1024), 4, 0.005, validation
    )
    with torch.no_grad():
        scores = model(inputs[test]).numpy()
    people = np.arange(len(test))
    names = ("income AUC", "never-married AUC")[:tasks]
    return {
        n: auc(labels[test, k].numpy(), scores[:, k], people, len(test)).value
        for k, n in enumerate(names)
    }
