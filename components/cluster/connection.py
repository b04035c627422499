"""Joining a running Ray cluster, and sending it objects."""

import io
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from watchnext.core.addresses import cause_of, require_extra
from watchnext.core.errors import StoreError
from watchnext.core.settings.compute import ComputeSettings

CONNECT_SECONDS = 10


def connect(settings: ComputeSettings) -> None:
    """For the life of the process, since each new connection starts new workers."""
    require_extra("ray", "compute.ray")
    import ray

    if not ray.is_initialized():
        host, _, port = str(settings.ray).rpartition(":")
        try:
            # Ray itself would go on trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
            ray.init(settings.ray, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, RuntimeError, ray.exceptions.RayError) as error:
            raise StoreError(
                f"Cannot join the Ray cluster at {settings.ray}: {cause_of(error)}. Check "
                f"compute.ray, and that `ray start --address {settings.ray}` has run here."
            ) from None


def require_room(settings: ComputeSettings, workers: int) -> None:
    """Ray would wait for ever for cores that the cluster does not have."""
    import ray

    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    cores = [int(node["Resources"].get("CPU", 0)) for node in nodes if node["Alive"]]
    if (room := sum(count // settings.worker_cpus for count in cores)) < workers:
        raise StoreError(
            f"The Ray cluster at {settings.ray} has room for {room} workers of "
            f"{settings.worker_cpus} cores, and this needs {workers}. Add nodes, or lower "
            "compute.workers or compute.worker_cpus."
        )


@contextmanager
def reporting(what: str, *kinds: type[Exception]) -> Iterator[None]:
    from ray.exceptions import RayError

    caught: tuple[type[Exception], ...] = (RayError, *kinds)
    try:
        yield
    except caught as error:
        cause = cause_of(Exception(str(error).strip().rpartition("\n")[2]))
        raise StoreError(
            f"{what} failed on Ray: {cause}. Each node needs this version of watchnext, the "
            "stores' variables and enough memory. Ray's logs on the nodes say more."
        ) from error


def packed(value: Any) -> bytes:
    """For `pickle.loads`. Ray's own form would make every array read-only."""
    from ray import cloudpickle

    pickler: Any = cloudpickle.CloudPickler

    class Packer(pickler):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, WeakKeyDictionary):  # a cache, which refills itself
                return WeakKeyDictionary, ()
            return super().reducer_override(part)

    Packer(content := io.BytesIO()).dump(value)
    return content.getvalue()
