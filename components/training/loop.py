"""The one training loop. It needs only torch and NumPy."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from watchnext.components.training.embedding import IdTable
from watchnext.core.errors import ModelError
from watchnext.core.progress import track
from watchnext.core.settings.models import TrainingSettings
from watchnext.features.ids import Array

# Training stops after this many passes and steps with no gain, or once the loss has clearly risen.
PATIENCE, PATIENCE_STEPS, MIN_GAIN, CLEAR_RISE = 2, 200, 0.9995, 1.003
Losses = dict[str, Tensor]


@dataclass(frozen=True)
class Parting:
    """How a task is shared among workers."""

    user: Callable[[Array], Array]  # of each example
    # For these examples alone, numbered from 0. It must hold no reference to the log.
    losses: Callable[[Array], Callable[[Array], Losses]]


@dataclass(frozen=True)
class Task:
    """Examples are numbers that only the task understands."""

    name: str
    model: nn.Module
    examples: Callable[[], Array]  # those of one epoch
    losses: Callable[[Array], Losses]  # means over a batch, which are added up
    batch_size: int
    embedding_rate: float = 0.0
    damping: float = 0.0
    parting: Parting | None = None


@dataclass
class Fit:
    epochs: int = 0
    """The number of passes behind the state that was kept."""
    curves: dict[str, list[float]] = field(default_factory=dict)


@dataclass
class Progress:
    fit: Fit
    epoch: int = 0
    stopped: bool = False
    best: float = math.inf
    best_state: dict[str, Tensor] | None = None


class Alone:
    """The points at which workers that train one model meet. One alone has nothing to do."""

    def mean(self, values: Sequence[float]) -> list[float]:
        return list(values)

    def resume(self, optimizer: torch.optim.Optimizer, progress: Progress) -> Progress:
        return progress

    def begin(self, epoch: int) -> None: ...

    def stepped(self, step: int) -> None: ...

    def passed(self, optimizer: torch.optim.Optimizer) -> None: ...

    def save(self, optimizer: torch.optim.Optimizer, progress: Progress) -> None: ...


@contextmanager
def on_device(model: nn.Module, settings: TrainingSettings) -> Iterator[None]:
    """Models train on a GPU where there is one, and live on the CPU the rest of the time."""
    model.to(settings.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    try:
        yield
    finally:
        model.cpu()


def batch_size_for(examples: int, settings: TrainingSettings) -> int:
    """About 150 steps an epoch, within what keeps the processor busy."""
    return settings.batch_size or 2 ** int(np.clip(math.log2(examples / 150 + 1), 7, 11))


def fit(
    task: Task,
    epochs: int,
    rate: float,
    validation: Array | None = None,
    team: Alone | None = None,
) -> Fit:
    """With `validation`, stops when its loss no longer falls and keeps the best state."""
    model, team = task.model, team or Alone()
    dense = list(model.parameters())
    optimizer = torch.optim.AdamW(dense, rate, fused=True)
    (size,) = team.mean([len(task.examples())])
    patience = max(PATIENCE, PATIENCE_STEPS * task.batch_size / max(size, 1))
    now = team.resume(optimizer, Progress(Fit(epochs)))
    while now.epoch < epochs and not now.stopped:
        now.epoch += 1
        team.begin(now.epoch)
        losses = _epoch(task, optimizer, f"{task.name}, pass {now.epoch}", team)
        team.passed(optimizer)
        for name, loss in zip(losses, team.mean([*losses.values()]), strict=True):
            now.fit.curves.setdefault(f"{task.name}.train.{name}", []).append(loss)
        if validation is not None and len(validation):
            total, count = team.mean(
                [_validate(task, validation) * len(validation), len(validation)]
            )
            now.fit.curves.setdefault(f"{task.name}.validation", []).append(loss := total / count)
            if loss < now.best * MIN_GAIN:
                now.best, now.fit.epochs = loss, now.epoch
                now.best_state = {name: value.clone() for name, value in model.state_dict().items()}
            else:
                now.stopped = now.epoch - now.fit.epochs >= patience or loss > CLEAR_RISE * now.best
        team.save(optimizer, now)
    return finish(model, now)


def finish(model: nn.Module, progress: Progress) -> Fit:
    if progress.best_state is not None:
        model.load_state_dict(progress.best_state)
    model.eval()
    return progress.fit


def _epoch(
    task: Task, optimizer: torch.optim.Optimizer, label: str, team: Alone
) -> dict[str, float]:
    model, examples = task.model.train(), task.examples()
    if not len(examples):
        return {}
    examples = examples[torch.randperm(len(examples)).numpy()]
    batches = np.array_split(examples, math.ceil(team.mean([len(examples)])[0] / task.batch_size))
    tables = [module for module in model.modules() if isinstance(module, IdTable)]
    dense = [parameter.data for parameter in model.parameters()]
    average, device = [parameter.clone() for parameter in dense], dense[0].device
    totals: dict[str, float] = {}
    for step, batch in enumerate(track(batches, label)):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            losses = task.losses(batch)
        stacked = torch.stack(list(losses.values()))
        for name, loss in zip(losses, stacked.tolist(), strict=True):
            if not math.isfinite(loss):
                raise ModelError(
                    f"The {task.name}'s loss for '{name}' became {loss} in step {step + 1}. Check "
                    "that column for extreme values, or lower training.learning_rate."
                )
            totals[name] = totals.get(name, 0.0) + loss / len(batches)
        optimizer.zero_grad()
        torch.autograd.backward(stacked.sum())
        optimizer.step()
        for table in tables:
            table.step(task.embedding_rate, len(batch), task.damping)
        team.stepped(step + 1)
        # The mean of an epoch's second half is less noisy than its last step.
        if (averaged := step + 1 - len(batches) // 2) > 0:
            torch._foreach_lerp_(average, dense, 1 / averaged)
    torch._foreach_copy_(dense, average)
    return totals


@torch.no_grad()
def _validate(task: Task, examples: Array) -> float:
    task.model.eval()
    batches = np.array_split(examples, math.ceil(len(examples) / task.batch_size / 4))
    # The same sampled negatives each time, so that epochs differ only in the model.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return float(np.mean([float(sum(task.losses(batch).values())) for batch in batches]))


def sample(rows: Array, most: int) -> Array:
    """A random subset, in its original order."""
    if len(rows) <= most:
        return rows
    return np.take(rows, np.sort(torch.randperm(len(rows))[:most].numpy()))


def capped(owner: Array, most: int) -> Array:
    """The positions of a random subset with no more than `most` for any owner."""
    shuffled = torch.randperm(len(owner)).numpy()
    order = shuffled[np.argsort(owner[shuffled], kind="stable")]
    rank = np.arange(len(order)) - np.searchsorted(owner[order], owner[order])
    return np.sort(order[rank < most])
