import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from watchnext.components.experiments.record import Deployment, DeploymentRecord
from watchnext.core.workspace import Workspace
from watchnext.flows.processes import free_port


class Server:
    """A real service process. Each call opens a connection, so calls spread over the workers."""

    def __init__(self, command, folder, workspace=None, environment=None, workers=1):
        self.workspace, self.port = workspace, free_port()
        self.url, self.log = f"http://127.0.0.1:{self.port}", folder / f"{self.port}.log"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("WATCHNEXT_")}
        with self.log.open("wb") as output:
            self.process = subprocess.Popen(
                [Path(sys.executable).with_name(command[0]), *command[1:], f"--port={self.port}"],
                cwd=folder,
                stdout=output,
                stderr=output,
                env=inherited | (environment or {}),
            )
        limits = httpx.Limits(max_keepalive_connections=0, max_connections=None)
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, limits=limits)
        self._workers = workers

    def wait(self):
        def started():
            text = self.log.read_text()
            assert self.process.poll() is None and "Traceback" not in text, text
            return text.count("Service watchnext initialized") >= self._workers

        self.eventually(started, 240)

    @property
    def workers(self):
        return psutil.Process(self.process.pid).children()

    def post(self, call, **body):
        reply = self.http.post(f"/{call}", json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def ids(self, call="recommend", **body):
        return [item["item_id"] for item in self.post(call, **body)["items"]]

    def deploy(self, **changes):
        record = DeploymentRecord(self.workspace)
        record.write(Deployment(revision=record.read().revision, **changes), "test", "test")

    def eventually(self, condition, seconds=40, times=1):
        """Waits until the condition has held that many times in a row."""
        deadline = time.monotonic() + seconds
        while not all(condition() for _ in range(times)):
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.05)

    def stop(self):
        workers = self.workers if self.process.poll() is None else []
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.send_signal(signal.SIGKILL)
        self.process.kill()
        self.process.wait()
        self.http.close()


@pytest.fixture(scope="session")
def running():
    @contextmanager
    def running(*args, **options):
        server = Server(*args, **options)
        try:
            server.wait()
            yield server
        finally:
            server.stop()

    return running


@pytest.fixture(scope="session")
def copied(trained, tmp_path_factory):
    def copied(**serving):
        folder = tmp_path_factory.mktemp("served") / "workspace"
        shutil.copytree(trained.root, folder)
        path = folder / "watchnext.yaml"
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"serving": serving}))
        return Workspace.open(folder)

    return copied
