"""The pictures that each training run logs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from watchnext.components.recommender.bundle import Diagnostics
from watchnext.components.training.weights import TradeOff
from watchnext.features.ids import Array


def pictures(curves: dict[str, list[float]], found: Diagnostics) -> Iterator[tuple[str, Figure]]:
    if curves:
        yield "loss_curves.png", _curves(curves)
    if use := found.expert_use:
        yield "expert_use.png", _experts(list(use), np.array(list(use.values())))
    if found.calibration:
        yield "calibration.png", _calibration(found.calibration)
    if found.position_bias:
        yield "position_bias.png", _position(found.position_bias)
    if found.trade_off:
        yield "trade_off.png", _trade_off(TradeOff(**found.trade_off))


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


def _calibration(calibration: dict[str, list[tuple[float, float]]]) -> Figure:
    figure, panels = _panels(len(calibration))
    for (name, bins), axes in zip(calibration.items(), panels, strict=True):
        predicted, actual = np.reshape(bins, (-1, 2)).T
        axes.plot(predicted, predicted, color="lightgray")
        axes.plot(predicted, actual, marker="o")
        axes.set(title=_text(name), xlabel="predicted", ylabel="actual")
        axes.locator_params(nbins=4)
    return figure


def _position(bias: dict[str, list[float]]) -> Figure:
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
