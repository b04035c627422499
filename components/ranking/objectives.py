"""Labels, losses and predictions for any mix of objectives."""

from collections.abc import Mapping

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from watchnext.core import columns as c
from watchnext.core.settings.objectives import Objective
from watchnext.features.ids import Array
from watchnext.features.log import Log

MAX_EMPHASIS = 4.0


def labels(log: Log, rows: Array, objectives: Mapping[str, Objective]) -> Array:
    """[rows, objectives], NaN wherever a value is unknown or could not have been observed."""
    found = np.full((len(rows), len(objectives)), np.nan, np.float32)
    for column, (name, objective) in enumerate(objectives.items()):
        if name in log.outcomes.columns:
            values = log.outcomes[name].gather(rows).cast(pl.Float32).to_numpy()
            found[:, column] = np.minimum(values, 1) if objective.kind == "binary" else values
        if objective.observed == "click":
            found[~log.watched[rows], column] = np.nan
    return found


class Heads(nn.Module):
    """Turns logits, [batch, objectives], into losses and values."""

    offset: Tensor  # added to the logits: the base rate at first, then the calibration
    centre: Tensor  # labels are learnt as (label - centre) / scale
    scale: Tensor
    low: Tensor
    high: Tensor
    emphasis: Tensor  # of each loss: a rare objective's is small, and would be drowned out

    def __init__(self, objectives: Mapping[str, Objective], watch_time_weights: bool) -> None:
        super().__init__()
        self.objectives, self.weighted = dict(objectives), watch_time_weights
        for name in ("offset", "centre", "scale", "low", "high", "emphasis"):
            self.register_buffer(name, torch.zeros(len(objectives)))
        for kind in ("binary", "regression", "watch_time"):
            marks = torch.tensor([o.kind == kind for o in objectives.values()], dtype=torch.bool)
            self.register_buffer(f"are_{kind}", marks, persistent=False)

    def fit(self, labels: Array) -> None:
        for column, objective in enumerate(self.objectives.values()):
            seen = labels[~np.isnan(labels[:, column]), column].astype(np.float64)
            seen = seen if len(seen) else np.zeros(1)
            self.low[column], self.high[column], self.scale[column] = seen.min(), seen.max(), 1.0
            self.emphasis[column] = 1.0
            if objective.kind == "regression":
                self.centre[column], self.scale[column] = seen.mean(), seen.std() or 1.0
            elif objective.kind == "watch_time":
                self.scale[column] = seen.mean() or 1.0
            else:
                self.offset[column] = np.log((seen.sum() + 0.5) / (len(seen) - seen.sum() + 0.5))
                self.emphasis[column] = min(0.5 / (seen.std() + 1e-3), MAX_EMPHASIS)

    def _are(self, kind: str) -> Tensor:
        return self.get_buffer(f"are_{kind}")

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Each objective's loss, summed over the rows that have its label, over the batch size."""
        logits, timed = logits.float() + self.offset, self._are("watch_time")
        target = ((labels - self.centre) / self.scale).nan_to_num(0.0, torch.inf, -torch.inf)
        # A positive is weighted by its watch time and also counts as one negative, which makes
        # the odds the expected watch time itself.
        negative = torch.where(timed, 1.0, 1 - target)
        if not self.weighted:
            target = torch.where(timed, target.sign(), target)
            negative = 1 - target
        loss = (target + negative) * F.softplus(logits) - target * logits
        loss = torch.where(self._are("regression"), (logits - target).square() / 2, loss)
        return torch.where(labels.isnan(), 0.0, loss).mean(0) * self.emphasis

    def values(self, logits: Tensor) -> Array:
        """Predictions where each objective is observed: given a click, for those that need one."""
        z = (logits.float() + self.offset).cpu().numpy().clip(-30, 30)
        centre, scale, low, high = (
            part.cpu().numpy() for part in (self.centre, self.scale, self.low, self.high)
        )
        values: Array = 1 / (1 + np.exp(-z))
        for k, objective in enumerate(self.objectives.values()):
            if objective.kind == "regression":
                values[:, k] = (z[:, k] * scale[k] + centre[k]).clip(low[k], high[k])
            elif objective.kind == "watch_time":
                odds = np.exp(z[:, k]) if self.weighted else values[:, k]
                values[:, k] = np.minimum(odds * scale[k], high[k])
        return values

    def calibrate(self, logits: Tensor, labels: Array) -> None:
        """Shifts each logit until predicted and actual totals agree on these rows."""
        seen, regression = ~np.isnan(labels), self._are("regression").cpu().numpy()
        actual, scale = np.nansum(labels, axis=0, dtype=np.float64), self.scale.cpu().numpy()
        binary = self._are("binary").cpu().numpy()
        for _ in range(6):
            predicted = (self.values(logits) * seen).sum(axis=0, dtype=np.float64)
            difference = (actual - predicted) / (seen.sum(axis=0) + 10) / scale
            # A few events of prior keep a rare objective from following noise.
            ratio = (abs(actual) + 3 * scale) / (abs(predicted) + 3 * scale)
            misses = seen.sum(axis=0) + 3
            ratio[binary] *= (misses - predicted)[binary] / (misses - actual)[binary]
            self.offset += torch.from_numpy(np.where(regression, difference, np.log(ratio))).to(
                self.offset
            )

    def per_impression(self, values: Array) -> Array:
        """Multiplies by the chance of a click where one must come first, ratings excepted."""
        if c.CLICK not in self.objectives:
            return values
        after = [o.observed == "click" and o.kind != "regression" for o in self.objectives.values()]
        return np.where(after, values * values[:, [list(self.objectives).index(c.CLICK)]], values)

    def log_terms(self, values: Array) -> Array:
        """The logs of the weighted product's factors, each of which rises with what is wanted."""
        terms = values.copy()
        low, high, scale = (part.cpu().numpy() for part in (self.low, self.high, self.scale))
        for k, objective in enumerate(self.objectives.values()):
            if objective.kind == "regression":
                terms[:, k] = 0.05 + 0.9 * (values[:, k] - low[k]) / max(high[k] - low[k], 1e-9)
            elif objective.kind == "watch_time":
                terms[:, k] /= high[k] + 1 if objective.negative else scale[k]
            if objective.negative:
                terms[:, k] = 1 - terms[:, k]
        logs: Array = np.log(np.maximum(terms, 1e-9))
        return logs
