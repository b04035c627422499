"""Position bias: the shallow tower of Zhao et al. (2019), and the adversary it was compared to."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from watchnext.features.ids import Array, Lists

MISSING = 0
# Later positions share the last row.
POSITIONS = 50
# Biases reach several logits, much further than Adam moves a weight in a short fit.
GAIN = 10.0


class ShallowTower(nn.Module):
    """A bias for each position × device. A missing position is a learnt token of its own."""

    def __init__(self, devices: Sequence[str], outputs: int) -> None:
        super().__init__()
        self.devices = {device: row for row, device in enumerate(devices, start=1)}
        self.shared = nn.Parameter(torch.zeros(POSITIONS + 1, outputs))
        self.by_device = nn.Parameter(torch.zeros((len(devices) + 1) * (POSITIONS + 1), outputs))

    def device_rows(self, devices: Lists) -> Array:
        """0 stands for a device that is unknown or not given."""
        lookup = np.array([self.devices.get(name, 0) for name in devices.ids.names] + [0])
        values, owner = devices.flat()
        rows = np.zeros(len(devices), np.int64)
        rows[owner] = lookup[values]
        return rows

    def forward(self, position: Tensor, device: Tensor) -> Tensor:  # [batch, outputs]
        crossed = self.by_device.index_select(0, device * (POSITIONS + 1) + position)
        return GAIN * (self.shared.index_select(0, position) + crossed / 3)


class Adversary(nn.Module):
    """Guesses the position from the shared layer, whose gradient is reversed to hide it."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.guess = nn.Linear(inputs, POSITIONS + 1)

    def forward(self, shared: Tensor, position: Tensor) -> Tensor:
        reversed_ = 1.1 * shared.detach() - 0.1 * shared
        return nn.functional.cross_entropy(self.guess(reversed_), position)
