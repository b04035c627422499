import shutil
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import pytest
import uvicorn
from starlette.responses import Response

from watchnext.core.workspace import Workspace
from watchnext.deploy.guard import Guard
from watchnext.deploy.home import Home
from watchnext.deploy.routes import Front
from watchnext.deploy.worker import Worker


@dataclass
class Site:
    workspace: Workspace
    worker: Worker
    url: str
    http: httpx.Client

    def post(self, call, **body):
        return self.http.post(f"/{call}", json=body).raise_for_status().json()

    def holds(self, *versions):
        deadline = time.monotonic() + 120
        while set(self.worker.fleet.lineup.models) != set(versions):
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture(scope="session")
def hosting():
    """The service's own front and worker on a thread, which spares BentoML's start."""

    @contextmanager
    def hosting(workspace, **keys):
        worker = Worker(Home(workspace, workspace.settings))
        front = Front(Response(status_code=404), Guard(keys), worker)
        server = uvicorn.Server(uvicorn.Config(front, lifespan="off", ws="none", log_config=None))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            try:
                with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
                    yield Site(workspace, worker, url, http)
            finally:
                server.should_exit = server.force_exit = True
                thread.join()
                worker.close()

    return hosting


@pytest.fixture(scope="module")
def two_versions(copied):
    """Version 2 is a copy of the champion, and MLflow is at a port where nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))

        def make(**serving):
            root = copied(swap_share=0, fresh_share=0, **serving).root
            (root / "mlflow.yaml").write_text(
                f"tracking_uri: http://127.0.0.1:{held.getsockname()[1]}\n"
                "experiment: watchnext\nregistered_model: watchnext\n"
            )
            quick = ["rollout.steps=[0.4, 0.5]", "rollout.step_hours=4", "rollout.window_hours=1"]
            workspace = Workspace.open(root, [*quick, "rollout.min_users=10"])
            shutil.copytree(workspace.bundle("1"), workspace.bundle("2"))
            return workspace

        yield make


@pytest.fixture
def page(browser):
    """Fails the test if a page breaks its content policy or asks for anything from elsewhere."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or faults.append(r.url))
        yield page
    assert not faults
