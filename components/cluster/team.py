"""Workers that each train on their own users, and every few steps take the mean of their models.

Embedding rows have an optimiser of their own, so gradients are not what they exchange.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import ray.train
import torch
from torch import Tensor, nn
from torch import distributed as dist

from watchnext.components.training.embedding import IdTable
from watchnext.components.training.loop import Alone, Fit, Progress

MEETING_STEPS = 8
STATE = "state.pt"


class Team(Alone):
    def __init__(self, model: nn.Module, seed: int) -> None:
        self.model, self.seed, self.epoch = model, seed, 1
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._tables = [module for module in model.modules() if isinstance(module, IdTable)]
        self._squares: list[Tensor] = []

    def mean(self, values: Sequence[float]) -> list[float]:
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total)
        return list((total / self.size).tolist())

    def resume(self, optimizer: torch.optim.Optimizer, progress: Progress) -> Progress:
        if (checkpoint := ray.train.get_checkpoint()) is None:
            return progress
        progress, moments = restore(checkpoint, self.model)
        optimizer.load_state_dict(moments)
        return progress

    def begin(self, epoch: int) -> None:
        # A pass that is repeated after a failure then draws what it drew before.
        torch.manual_seed(self.seed + epoch * self.size + self.rank)
        self.epoch, self._squares = epoch, [table.squares.clone() for table in self._tables]

    def stepped(self, step: int) -> None:
        if step % MEETING_STEPS == 0:
            self._meet()

    def passed(self, optimizer: torch.optim.Optimizer) -> None:
        """All end a pass in one state, so that the first worker's checkpoint is everyone's."""
        self._meet()
        for table in self._tables:  # A step too small to show in `squares` escapes `_meet`.
            dist.broadcast(table.weight, 0)
        moments = [optimizer.state_dict()]
        dist.broadcast_object_list(moments, 0)
        optimizer.load_state_dict(moments[0])

    def save(self, optimizer: torch.optim.Optimizer, progress: Progress) -> None:
        if self.rank:
            ray.train.report({})
            return
        state = (self.model.state_dict(), optimizer.state_dict(), asdict(progress))
        with tempfile.TemporaryDirectory() as folder:
            torch.save(state, Path(folder, STATE))
            ray.train.report({}, ray.train.Checkpoint.from_directory(folder))

    @torch.no_grad()
    def _meet(self) -> None:
        dense = list(self.model.parameters())
        total = torch.cat([parameter.flatten() for parameter in dense])
        dist.all_reduce(total)
        for parameter, part in zip(
            dense, torch.split(total, [p.numel() for p in dense]), strict=True
        ):
            parameter.copy_(part.view_as(parameter) / self.size)
        for table, before in zip(self._tables, self._squares, strict=True):
            if len(before) and not table.resting:
                _merge_rows(table, before)


def _merge_rows(table: IdTable, before: Tensor) -> None:
    """A row becomes the mean of those who moved it, so a row that one alone saw keeps its step."""
    moved = table.squares != before
    movers = moved.int()
    dist.all_reduce(movers)
    rows = movers.nonzero()[:, 0]
    growth = table.squares[rows] - before[rows]
    total = torch.cat([table.weight[rows] * moved[rows, None], growth[:, None]], dim=1)
    if len(rows):
        dist.all_reduce(total)
    table.weight[rows] = total[:, :-1] / movers[rows, None]
    before[rows] += total[:, -1]
    table.squares[rows] = before[rows]


def restore(checkpoint: Any, model: nn.Module) -> tuple[Progress, dict[str, Any]]:
    """Loads the model, and gives the loop's progress and the optimiser's state."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(checkpoint.to_directory(folder), STATE)
        weights, moments, progress = torch.load(file, weights_only=True)
    model.load_state_dict(weights)
    return Progress(**progress | {"fit": Fit(**progress["fit"])}), moments
