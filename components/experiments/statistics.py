"""Two-arm statistics on per-user values."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln, ndtri

Values = NDArray[np.float64]
Mask = NDArray[np.bool_]

CAP_QUANTILE = 0.999


@dataclass(frozen=True)
class Comparison:
    users: int
    """In both arms together."""
    control: float
    difference: float
    """The challenger's mean less the control's."""
    error: float
    """The standard error of that."""

    def sequence_radius(self, alpha: float, planned_users: int) -> float:
        """Half of an interval that holds however often one looks (Waudby-Smith et al. 2021)."""
        x = self.users * (-2 * math.log(alpha) + math.log(1 - 2 * math.log(alpha))) / planned_users
        return self.error * math.sqrt((1 + 1 / x) * math.log((1 + x) / alpha**2))

    def fixed_radius(self, alpha: float) -> float:
        """The distance to a one-sided bound that holds for a single look planned in advance."""
        return self.error * float(ndtri(1 - alpha))

    def users_to_rule_out(self, loss: float, alpha: float, power: float = 0.8) -> int:
        """How many users a model equal to the control needs for its bound to clear `loss`."""
        reach = self.fixed_radius(alpha) + self.error * float(ndtri(power))
        return math.ceil(self.users * (reach / loss) ** 2)


def compare_means(values: Values, treated: Mask) -> Comparison:
    challenger, control = values[treated], values[~treated]
    variance = challenger.var(ddof=1) / len(challenger) + control.var(ddof=1) / len(control)
    baseline = float(control.mean())
    # Without a floor, rounding error would pass for an effect when every user has one value.
    error = max(math.sqrt(variance), 1e-9 * abs(baseline))
    return Comparison(len(values), baseline, float(challenger.mean()) - baseline, error)


def compare_ratios(totals: Values, counts: Values, treated: Mask) -> Comparison:
    """Sum of totals over sum of counts in each arm, with users as the unit (the delta method)."""
    linear = np.empty(len(totals))
    for arm in (treated, ~treated):
        total, count = totals[arm], counts[arm]
        ratio = total.sum() / count.sum()
        linear[arm] = ratio + (total - ratio * count) / count.mean()
    return compare_means(linear, treated)


def cuped(values: Values, before: Values) -> Values:
    """Takes out what a value from before the experiment predicts (Deng et al. 2013)."""
    centred = before - before.mean()
    spread = np.square(centred).sum()
    return values - centred * ((centred * values).sum() / spread) if spread > 0 else values


def capped(values: Values) -> Values:
    """Trims the very top, alike in both arms, so that one bot cannot hide an effect."""
    active = values[values > 0]
    if not len(active):
        return values
    rank = int(CAP_QUANTILE * (len(active) - 1))
    return values.clip(max=float(np.partition(active, rank)[rank]))


def arms_are_unequal(challenger: int, control: int, alpha: float) -> bool:
    """A sequential test of an even split (Lindon and Malek 2020)."""
    prior = 50
    evidence = betaln(prior + challenger, prior + control) - betaln(prior, prior)
    return bool(evidence + (challenger + control) * math.log(2) >= -math.log(alpha))
