"""The BentoML service. Its supervisor imports this too, so the models' libraries load later."""

import fcntl
import logging
import os
import sys
from typing import TYPE_CHECKING, Any

import bentoml

from watchnext.core.orphans import stop_with
from watchnext.deploy.guard import Guard
from watchnext.deploy.home import BESIDE, LABEL, Home

if TYPE_CHECKING:
    from watchnext.deploy.worker import Worker

WORKERS_VARIABLE = "WATCHNEXT_WORKERS"
# A request gives up the interpreter at each array operation, and waits this long to get it back
# from a thread that is loading a model.
SWITCH_SECONDS = 0.0002
_worker: "Worker | None" = None


class Guarded(bentoml.Service[Any]):  # type: ignore[misc]
    def to_asgi(self, is_main: bool = True) -> Any:
        """Runs in each worker, before it takes its first connection."""
        global _worker
        # Workers are the unit of parallelism. Each library reads its variable on import.
        for name in ("OMP_NUM_THREADS", "POLARS_MAX_THREADS"):
            os.environ.setdefault(name, "1")
        stop_with(os.getppid())
        if (BESIDE / LABEL).exists():
            # Held until exit, which keeps later builds from deleting a Bento that serves.
            fcntl.flock(os.open(BESIDE / LABEL, os.O_RDONLY), fcntl.LOCK_SH)
        logging.getLogger("watchnext").setLevel(logging.INFO)
        from watchnext.deploy.routes import Front
        from watchnext.deploy.worker import Worker

        rest, guard = super().to_asgi(is_main), Guard(os.environ)
        _worker = Worker(Home.find())
        sys.setswitchinterval(SWITCH_SECONDS)
        return Front(rest, guard, _worker)


@bentoml.service(
    name="watchnext",
    service_class=Guarded,
    workers=int(os.environ.get(WORKERS_VARIABLE, 1)),
    http={"host": "127.0.0.1"},
    metrics={"enabled": False},
    logging={"access": {"enabled": False}},
)
class Watchnext:
    """Video and feed recommendations."""

    @bentoml.on_deployment  # type: ignore[untyped-decorator]
    def check() -> None:
        """In the supervisor, so that bad settings stop it and do not restart workers for ever."""
        Guard(os.environ)
        Home.find()

    @bentoml.on_shutdown  # type: ignore[untyped-decorator]
    def close(self) -> None:
        if _worker:
            _worker.close()
