"""Maps each continuous feature through its interpolated distribution function."""

from collections.abc import Sequence

import numpy as np
import torch
from numba import njit
from scipy.special import ndtr
from torch import Tensor, nn

from watchnext.features.attributes import Features
from watchnext.features.definitions import DEFAULTS
from watchnext.features.ids import Array

KNOTS = 48
# Knots crowd towards the tails, as normal scores do: the highest rates differ most in effect.
GRID = np.pad(ndtr(np.linspace(-2.8, 2.8, KNOTS // 2 - 2)), 1, constant_values=(0, 1))
SAMPLE = 50_000
# Missing is 0, and every real value is at least this.
FLOOR = 0.1


class Quantiles(nn.Module):
    knots: Tensor  # [features, KNOTS]
    levels: Tensor

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = tuple(names)
        self.register_buffer("knots", torch.full((len(names), KNOTS), torch.inf))
        self.register_buffer("levels", torch.ones(len(names), KNOTS))
        self._absent = np.array([DEFAULTS.get(name, np.nan) for name in names], np.float32)
        self._columns: dict[tuple[str, ...], Array] = {}

    @staticmethod
    def informative(features: Features) -> list[str]:
        """The features that vary, less those that only repeat another."""
        sample, names = _sample(features), dict[bytes, str]()
        for name, column in zip(features.names, np.nan_to_num(sample.T, nan=-1e30), strict=True):
            if len(column) and column.min() < column.max():
                names.setdefault(column.tobytes(), name)
        return list(names.values())

    def fit(self, features: Features) -> None:
        sample = Features(features.names, _sample(features))
        for row, name in enumerate(self.names):
            values = np.sort(sample[name][np.isfinite(sample[name])])
            if not len(values):
                continue
            # Half of the knots go by distinct values, so a column of mostly zeros keeps its tail.
            knots = np.unique(
                [np.quantile(v, GRID, method="nearest") for v in (values, np.unique(values))]
            )
            middle = np.searchsorted(values, knots) + np.searchsorted(values, knots, "right")
            level = (middle / (2 * len(values)) + 3 * np.linspace(0, 1, len(knots))) / 4
            level = np.pad(FLOOR + (1 - FLOOR) * level, (0, KNOTS - len(knots)), "edge")
            self.knots[row, : len(knots)] = torch.from_numpy(knots)
            self.levels[row] = torch.from_numpy(level)

    def forward(self, features: Features) -> Tensor:
        if (columns := self._columns.get(features.names)) is None:
            position = {name: column for column, name in enumerate(features.names)}
            columns = np.array([position.get(name, -1) for name in self.names], np.int64)
            self._columns[features.names] = columns
        knots, levels = self.knots.cpu().numpy(), self.levels.cpu().numpy()
        mapped = _interpolate(features.values, columns, self._absent, knots, levels)
        return torch.from_numpy(mapped).to(self.knots.device)


def with_powers(x: Tensor) -> Tensor:
    """x, x² and √x, centred."""
    return torch.cat([x, x * x, x.sqrt()], dim=-1).sub_(0.5)


def _sample(features: Features) -> Array:
    return features.values[:: max(len(features.values) // SAMPLE, 1)]


@njit(cache=True)
def _interpolate(
    values: Array, columns: Array, absent: Array, knots: Array, levels: Array
) -> Array:
    out = np.zeros((len(values), len(columns)), np.float32)
    for row in range(len(values)):
        for feature, column in enumerate(columns):
            x = values[row, column] if column >= 0 else absent[feature]
            if np.isnan(x):
                continue
            low, size = 0, KNOTS - 1
            while size > 1 and x > knots[feature, 0]:
                half = size // 2
                low += half * (knots[feature, low + half] <= x)
                size -= half
            left, right = knots[feature, low], knots[feature, low + 1]
            part = min(max((x - left) / (right - left), 0.0), 1.0) if right < np.inf else 0.0
            out[row, feature] = (1 - part) * levels[feature, low] + part * levels[feature, low + 1]
    return out
