"""Metrics with standard errors by user, so that two models can be compared in pairs."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from watchnext.features.ids import Array


@dataclass(frozen=True)
class Estimate:
    """`influence` is each user's part in the value's error, to first order."""

    value: float
    influence: Array
    evidence: int
    """The users, or the events of the rarer class, behind the value."""

    def interval(self, confidence: float) -> tuple[float, float]:
        radius = NormalDist().inv_cdf((1 + confidence) / 2) * float(np.linalg.norm(self.influence))
        return self.value - radius, self.value + radius

    def __sub__(self, other: "Estimate") -> "Estimate":
        evidence = min(self.evidence, other.evidence)
        return Estimate(self.value - other.value, self.influence - other.influence, evidence)

    def times(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, self.influence * factor, self.evidence)


def ratio(top: Array, bottom: Array, user: Array, users: int) -> Estimate:
    """The sum of `top` over the sum of `bottom`. Row i belongs to `user[i]`."""
    if not (total := float(bottom.sum(dtype=np.float64))):
        return Estimate(math.nan, np.zeros(users), 0)
    value = float(top.sum(dtype=np.float64)) / total
    influence = np.bincount(user, top - value * bottom, users) / total
    return Estimate(value, influence, len(np.unique(user[bottom != 0])))


def mean(values: Array, user: Array, users: int) -> Estimate:
    return ratio(values, np.ones(len(values)), user, users)


def auc(label: Array, prediction: Array, user: Array, users: int) -> Estimate:
    """With DeLong's placements, summed by user."""
    positive = label > 0
    counts = int(positive.sum()), int((~positive).sum())
    if not min(counts):
        return Estimate(math.nan, np.zeros(users), 0)
    above = _below(np.sort(prediction[~positive]), prediction[positive]) / counts[1]
    below = 1 - _below(np.sort(prediction[positive]), prediction[~positive]) / counts[0]
    parts = mean(above, user[positive], users), mean(below, user[~positive], users)
    return Estimate(parts[0].value, parts[0].influence + parts[1].influence, min(counts))


def user_auc(label: Array, prediction: Array, user: Array, users: int) -> Estimate:
    """The mean of each user's own AUC, over those with both outcomes."""
    positive = label > 0
    key = user.astype(np.int64) * (len(user) + 1) + np.unique(prediction, return_inverse=True)[1]
    negatives = np.sort(key[~positive])
    earlier = np.searchsorted(negatives, user[positive].astype(np.int64) * (len(user) + 1))
    wins = np.bincount(user[positive], _below(negatives, key[positive]) - earlier, users)
    pairs = np.bincount(user, positive, users) * np.bincount(user, ~positive, users)
    both = np.flatnonzero(pairs)
    return mean(wins[both] / pairs[both], both, users)


def normalised_cross_entropy(label: Array, prediction: Array, user: Array, users: int) -> Estimate:
    """Log loss over that of always predicting the base rate."""

    def loss(p: Array | float) -> Array:
        p = np.clip(p, 1e-7, 1 - 1e-7)
        losses: Array = -(label * np.log(p) + (1 - label) * np.log1p(-p))
        return losses

    if not (evidence := int(min(label.sum(), (1 - label).sum()))):
        return Estimate(math.nan, np.zeros(users), 0)
    found = ratio(loss(prediction.astype(np.float64)), loss(float(label.mean())), user, users)
    return Estimate(found.value, found.influence, evidence)


def rmse(label: Array, prediction: Array, user: Array, users: int) -> Estimate:
    squared = mean(np.square(label - prediction, dtype=np.float64), user, users)
    root = math.sqrt(squared.value)
    return Estimate(root, squared.influence / (2 * root or 1), squared.evidence)


def _below(ordered: Array, values: Array) -> Array:
    """How many of `ordered` lie below each value, a tie counting half."""
    count: Array = (
        np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")
    ) / 2
    return count
