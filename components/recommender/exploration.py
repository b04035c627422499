"""Small random changes to live lists, whose feedback shows what the ranking alone would hide."""

import random
from dataclasses import dataclass

import numpy as np

from watchnext.features.ids import Array


@dataclass(frozen=True)
class Exploration:
    swap_share: float
    fresh_share: float

    def choose(self, seed: float, length: int, fresh: Array) -> tuple[Array, Array, str | None]:
        """Which candidates to show, the chance that each had of its place, and what was done.

        The first `length` candidates are the list as ranked, and `fresh` are places below it.
        `seed` is uniform in [0, 1).
        """
        swap = self.swap_share if length > 1 else 0.0
        upload = self.fresh_share if length > 1 and len(fresh) else 0.0
        each_swap, shown = swap / max(length - 1, 1), np.arange(length)
        chance = np.full(length, 1 - 2 * each_swap)
        chance[:1], chance[-1:] = 1 - each_swap, 1 - each_swap - upload
        if seed < swap:
            upper = random.Random(seed).randrange(length - 1)
            shown[upper : upper + 2], chance[upper : upper + 2] = (upper + 1, upper), each_swap
            return shown, chance, "swap"
        if seed < swap + upload:
            shown[-1], chance[-1] = random.Random(seed).choice(fresh), upload / len(fresh)
            return shown, chance, "fresh"
        return shown, chance, None
