"""The training loop on Ray Train's workers, when the settings ask for it and a fit is long."""

import logging
import math
import pickle
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from watchnext.components.cluster.connection import connect, packed, reporting, require_room
from watchnext.components.training import loop
from watchnext.core.errors import WatchnextError
from watchnext.core.files import is_local, remove
from watchnext.core.workspace import Workspace
from watchnext.features.ids import Array

MAX_FAILURES = 3
_workspace: ContextVar[Workspace | None] = ContextVar("workspace", default=None)
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Share:
    """All that one worker is sent."""

    task: loop.Task
    epochs: list[Array]
    validation: Array


@contextmanager
def training_for(workspace: Workspace) -> Iterator[None]:
    """Within this, `fit` uses the workspace's cluster. The caller holds the workspace's lock."""
    token = _workspace.set(workspace if workspace.settings.compute.ray else None)
    try:
        yield
    finally:
        _workspace.reset(token)


def fit(task: loop.Task, epochs: int, rate: float, validation: Array | None = None) -> loop.Fit:
    """As `loop.fit`."""
    workspace, parting = _workspace.get(), task.parting
    if workspace is None or parting is None:
        return loop.fit(task, epochs, rate, validation)
    settings = workspace.settings.compute
    with torch.random.fork_rng(devices=[]):  # so that a short fit is as with no cluster
        steps = math.ceil(len(task.examples()) / task.batch_size)
    if epochs * steps < settings.min_steps:
        return loop.fit(task, epochs, rate, validation)
    drawn = [task.examples() for _ in range(epochs)]
    drawn.append(np.empty(0, np.int64) if validation is None else validation)
    worker = [parting.user(examples) % settings.workers for examples in drawn]
    fewest = [np.bincount(each, minlength=settings.workers).min() for each in worker]
    if min(fewest[:-1]) <= steps or (len(drawn[-1]) and not fewest[-1]):
        return loop.fit(task, epochs, rate, validation)  # too few users to share out

    connect(settings)
    require_room(settings, settings.workers)
    logger.info("Training the %s on %s Ray workers.", task.name, settings.workers)
    device = next(task.model.parameters()).device
    task.model.cpu()
    try:
        import ray

        shares = [
            ray.put(packed(_share(task, parting, drawn, [w == rank for w in worker])))
            for rank in range(settings.workers)
        ]
        work = partial(_work, shares, rate, int(torch.randint(2**31, ())))
        return loop.finish(task.model, _run(workspace, work, task))
    finally:
        task.model.to(device)


def _run(workspace: Workspace, work: Any, task: loop.Task) -> loop.Progress:
    from pyarrow.fs import FSSpecHandler, PyFileSystem
    from ray import train
    from ray.train.torch import TorchConfig, TorchTrainer

    from watchnext.components.cluster.team import restore

    place: Any = workspace.scratch / "checkpoints"
    name, local = f"{task.name}-{uuid.uuid4().hex}", is_local(place)
    trainer = TorchTrainer(
        lambda: work(),
        torch_config=TorchConfig(backend="gloo"),
        scaling_config=train.ScalingConfig(
            num_workers=workspace.settings.compute.workers,
            resources_per_worker={"CPU": workspace.settings.compute.worker_cpus},
        ),
        run_config=train.RunConfig(
            name=name,
            storage_path=str(place) if local else place.path,
            storage_filesystem=None if local else PyFileSystem(FSSpecHandler(place.fs)),
            failure_config=train.FailureConfig(MAX_FAILURES),
            checkpoint_config=train.CheckpointConfig(num_to_keep=2),
        ),
    )
    on_interrupt = signal.getsignal(signal.SIGINT)
    try:
        with reporting(f"Training the {task.name}", train.TrainingFailedError):
            try:
                return restore(trainer.fit().checkpoint, task.model)[0]
            except train.WorkerGroupError as error:
                for cause in error.worker_failures.values():
                    if isinstance(cause, WatchnextError):
                        raise cause from None
                raise
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, on_interrupt)  # Ray Train leaves its own in place.
        remove(place)


def _share(task: loop.Task, parting: loop.Parting, drawn: list[Array], own: list[Array]) -> Share:
    drawn = [examples[mine] for examples, mine in zip(drawn, own, strict=True)]
    held = np.unique(np.concatenate(drawn))
    *epochs, validation = (np.searchsorted(held, examples) for examples in drawn)
    part = replace(task, examples=lambda: epochs[0], losses=parting.losses(held), parting=None)
    return Share(part, epochs, validation)


def _work(shares: list[Any], rate: float, seed: int) -> None:
    import ray

    from watchnext.components.cluster.team import Team

    share: Share = pickle.loads(ray.get(shares[torch.distributed.get_rank()]))
    team = Team(share.task.model, seed)
    task = replace(share.task, examples=lambda: share.epochs[team.epoch - 1])
    loop.fit(task, len(share.epochs), rate, share.validation, team)
