"""One step over many parts: in turn, or as Ray tasks."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from watchnext.components.cluster.connection import connect, packed, reporting, require_room
from watchnext.core.errors import WatchnextError
from watchnext.core.progress import track
from watchnext.core.settings.compute import ComputeSettings

P = TypeVar("P")
T = TypeVar("T")
Call = Callable[[], bytes]
CANCEL_SECONDS = 60


class Pending(NamedTuple):
    reference: Any
    """Ray's, by which the task can be cancelled."""
    result: Call


def as_ray_task(call: Call, name: str, cpus: int) -> Pending:
    import ray

    task: Any = ray.remote(lambda call: call())
    reference = task.options(name=name, num_cpus=cpus).remote(call)
    return Pending(reference, lambda: ray.get(reference))


submit: ContextVar[Callable[[Call, str, int], Pending]] = ContextVar("submit", default=as_ray_task)
"""A flow sets this, to make each part a task of its own."""


def spread(
    settings: ComputeSettings,
    step: Callable[[P], T],
    parts: Iterable[P],
    description: str,
    total: int | None = None,
) -> list[T]:
    """The results, in order. Ray repeats a part whose worker died, so that must be safe.

    A worker unpacks `step` once, and parts are drawn only a little ahead of the results.
    """
    if not settings.ray:
        return [step(part) for part in track(parts, description, total)]
    connect(settings)
    require_room(settings, 1)
    import ray

    shared, ahead = ray.put(packed(step)), 2 * int(ray.cluster_resources().get("CPU", 1))
    pending: deque[Pending] = deque()
    results: list[T] = []

    def finish(down_to: int) -> None:
        while len(pending) > down_to:
            if isinstance(result := pickle.loads(pending[0].result()), WatchnextError):
                raise result
            results.append(result)
            pending.popleft()

    try:
        with reporting(description):
            for part in track(parts, description, total):
                call = partial(_perform, shared, packed(part))
                pending.append(submit.get()(call, description, settings.worker_cpus))
                finish(ahead)
            finish(0)
    finally:
        # The caller is about to delete what these would go on writing.
        if left := [task.reference for task in pending]:
            for reference in left:
                ray.cancel(reference, force=True)
            ray.wait(left, num_returns=len(left), timeout=CANCEL_SECONDS)
    return results


def _perform(shared: Any, part: bytes) -> bytes:
    try:
        return packed(_step(shared)(pickle.loads(part)))
    except WatchnextError as error:
        return packed(error)


@lru_cache(1)
def _step(shared: Any) -> Any:
    import ray

    return pickle.loads(ray.get(shared))
