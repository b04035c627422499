"""A server that runs for as long as a block does."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from watchnext.core.errors import WatchnextError

START_SECONDS = 180
STOP_SECONDS = 15


def free_port(port: int = 0) -> int:
    """The given port if nothing listens on it, or any free one for 0."""
    try:
        with socket.create_server(("127.0.0.1", port)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise WatchnextError(
            f"Cannot listen on port {port}: {cause}. Choose another with --port."
        ) from None


@contextmanager
def background(
    module: Sequence[str],
    port: int,
    ready: str,
    log: Path,
    environment: Mapping[str, str] | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs `python -m MODULE…`, and enters the block once the path `ready` answers on loopback."""
    free_port(port)
    with spawned(module, log, environment) as process:
        wait_for(process, port, ready, log)
        yield process


def wait_for(process: subprocess.Popen[bytes], port: int, ready: str, log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    # One client, since making one costs more than the starting server can spare.
    with httpx.Client(trust_env=False) as client:
        while not _answers(client, f"http://127.0.0.1:{port}{ready}"):
            if process.poll() is not None or time.monotonic() > deadline:
                raise WatchnextError(f"The server on port {port} did not start. See {log}.")
            time.sleep(0.2)


@contextmanager
def spawned(
    module: Sequence[str], log: Path, environment: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as output:
        # In a session of its own, Ctrl-C reaches it only after its clients have finished.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "watchnext.core.orphans", str(os.getpid()), *module],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, **(environment or {})},
            start_new_session=True,
        )
    handlers = {
        number: signal.signal(number, signal.default_int_handler)
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) == signal.SIG_DFL
    }
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _answers(client: httpx.Client, url: str) -> bool:
    try:
        return client.get(url).is_success
    except httpx.TransportError:
        return False
