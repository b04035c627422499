"""What a trained model is like inside, as a few numbers that travel in its bundle."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from watchnext.components.evaluation.offline import Evaluation
from watchnext.components.ranking.position import POSITIONS
from watchnext.components.ranking.ranker import Ranker
from watchnext.components.recommender.bundle import Diagnostics
from watchnext.components.training.fitting import Trained
from watchnext.features.ids import Array

BINS = 10


def diagnose(trained: Trained, evaluation: Evaluation, parent: Diagnostics | None) -> Diagnostics:
    """A warm start keeps its parent's score weights, and so its trade-off."""
    ranker = trained.model.ranker
    names = list(ranker.heads.objectives)
    found: dict[str, Any] = {
        "position_bias": {name: bias.tolist() for name, bias in position_bias(ranker).items()},
        "trade_off": parent and parent.trade_off,
    }
    if evaluation.labels.size:
        found["expert_use"] = dict(zip(names, evaluation.expert_use.tolist(), strict=True))
        columns = zip(names, evaluation.labels.T, evaluation.predictions.T, strict=True)
        found["calibration"] = {name: _calibration(*values) for name, *values in columns}
    if trained.trade_off is not None and trained.trade_off.satisfaction:
        found["trade_off"] = asdict(trained.trade_off)
    return Diagnostics(**found)


@torch.no_grad()
def position_bias(ranker: Ranker) -> dict[str, Array]:
    """By device, the first engagement objective's logit at each position against the first."""
    if ranker.treatment != "tower" or not ranker.biased.any():
        return {}
    column, slots = int(ranker.biased.argmax()), torch.arange(1, POSITIONS + 1)
    slots = slots[ranker.position.shared[1:, column] != 0]
    rows = ranker.position.devices or {"any device": 0}
    curves = {
        n: ranker.position(slots, torch.full_like(slots, r))[:, column] for n, r in rows.items()
    }
    return {name: (curve - curve[:1]).numpy() for name, curve in curves.items()}


def _calibration(label: Array, predicted: Array) -> list[tuple[float, float]]:
    order = np.flatnonzero(np.isfinite(label))
    bins = [b for b in np.array_split(order[np.argsort(predicted[order])], BINS) if len(b)]
    return [(float(predicted[rows].mean()), float(label[rows].mean())) for rows in bins]
