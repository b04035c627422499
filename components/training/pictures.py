"""The pictures that each training run logs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from watchnext.components.evaluation.offline import Evaluation
from watchnext.components.ranking.position import POSITIONS
from watchnext.components.ranking.ranker import Ranker
from watchnext.components.training.fitting import Trained
from watchnext.components.training.weights import TradeOff
from watchnext.features.ids import Array

BINS = 10


def pictures(trained: Trained, evaluation: Evaluation) -> Iterator[tuple[str, Figure]]:
    ranker = trained.model.ranker
    names = list(ranker.heads.objectives)
    if trained.curves:
        yield "loss_curves.png", _curves(trained.curves)
    if evaluation.labels.size:
        yield "expert_use.png", _experts(names, evaluation.expert_use)
        yield "calibration.png", _calibration(names, evaluation)
    if bias := position_bias(ranker):
        yield "position_bias.png", _position(bias)
    if trained.trade_off is not None and trained.trade_off.satisfaction:
        yield "trade_off.png", _trade_off(trained.trade_off)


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


def _panels(count: int) -> tuple[Figure, list[Any]]:
    columns = min(count, 4)
    rows = -(-count // columns)
    figure = Figure(figsize=(max(3.4 * columns, 5.5), 3.2 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _text(name: str) -> str:
    return name.replace("$", r"\$")  # Matplotlib would read it as mathematics


def _curves(curves: dict[str, list[float]]) -> Figure:
    models = list(dict.fromkeys(name.split(".")[0] for name in curves))
    figure, panels = _panels(len(models))
    for model, axes in zip(models, panels, strict=True):
        train = np.sum([v for n, v in curves.items() if n.startswith(f"{model}.train.")], axis=0)
        for label, values in (
            ("training", train),
            ("validation", curves.get(f"{model}.validation")),
        ):
            if values is not None:
                axes.plot(np.arange(len(values)) + 1, values, marker="o", label=label)
        axes.set(title=model, xlabel="pass", ylabel="loss")
        axes.legend()
    return figure


def _experts(names: list[str], use: Array) -> Figure:
    figure, (axes,) = _panels(1)
    for expert, left in enumerate((use.cumsum(axis=1) - use).T):
        axes.barh(list(map(_text, names)), use[:, expert], left=left, label=str(expert + 1))
    axes.set(title="Expert use", xlabel="mean gate weight")
    figure.legend(title="expert", loc="outside right upper")
    return figure


def _calibration(names: list[str], evaluation: Evaluation) -> Figure:
    figure, panels = _panels(len(names))
    for name, axes, label, predicted in zip(
        names, panels, evaluation.labels.T, evaluation.predictions.T, strict=True
    ):
        order = np.flatnonzero(np.isfinite(label))
        bins = [b for b in np.array_split(order[np.argsort(predicted[order])], BINS) if len(b)]
        x = [predicted[rows].mean() for rows in bins]
        axes.plot(x, x, color="lightgray")
        axes.plot(x, [label[rows].mean() for rows in bins], marker="o")
        axes.set(title=_text(name), xlabel="predicted", ylabel="actual")
        axes.locator_params(nbins=4)
    return figure


def _position(bias: dict[str, Array]) -> Figure:
    figure, (axes,) = _panels(1)
    for device, curve in bias.items():
        axes.plot(np.arange(len(curve)) + 1, curve, marker="o", label=_text(device))
    axes.set(title="Learnt position bias", xlabel="position", ylabel="logit, against the first")
    axes.legend()
    return figure


def _trade_off(trade_off: TradeOff) -> Figure:
    figure, panels = _panels(len(trade_off.satisfaction))
    chosen = trade_off.boosts.index(trade_off.chosen)
    for (name, margin), axes in zip(trade_off.satisfaction.items(), panels, strict=True):
        axes.axhline(0, color="lightgray", label="floor")
        axes.plot(trade_off.primary, margin, marker="o")
        axes.plot(trade_off.primary[chosen], margin[chosen], "*", markersize=16, label="chosen")
        axes.set(
            title=_text(name),
            xlabel="primary objective, relative",
            ylabel="better than its floor by",
        )
    panels[0].legend()
    return figure
