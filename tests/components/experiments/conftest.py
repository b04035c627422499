import json
import socket
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import polars as pl
import pytest

from watchnext.components.experiments.webhook import URL_VARIABLE
from watchnext.components.training.tracking_settings import write_default
from watchnext.core.workspace import Workspace

START = datetime(2025, 3, 1, tzinfo=UTC)


@pytest.fixture
def traffic():
    """Rows that serve as both requests and feedback: users come evenly, once each, for `days`."""

    def make(users=6000, days=3.0, seed=0, **challenger):
        rng = np.random.default_rng(seed)
        treated = np.arange(users) % 2 == 0
        rates = {"click": 0.6, "seconds": 100, "like": 0.2, "dismiss": 0.05, "failed": 0, "ms": 8}
        rate = {k: np.where(treated, challenger.get(k, v), v) for k, v in rates.items()}
        click = rng.random(users) < rate["click"]
        return pl.DataFrame(
            {
                "user_id": [f"u{user}" for user in range(users)],
                "item_id": "v",
                "timestamp": [START + timedelta(days=d) for d in np.linspace(0, days, users)],
                "group": np.where(treated, "challenger", "control"),
                "model_version": np.where(treated, "2", "1"),
                "failed": rng.random(users) < rate["failed"],
                "latency_ms": rng.exponential(rate["ms"]),
                "click": click.astype(float),
                "watch_seconds": click * rng.exponential(rate["seconds"]),
                "like": click * (rng.random(users) < rate["like"]) * 1.0,
                "dismiss": click * (rng.random(users) < rate["dismiss"]) * 1.0,
            }
        )

    return make


@pytest.fixture
def webhook(monkeypatch):
    """The bodies that a local listener was sent."""
    heard = []

    class Listener(BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(500 if "broken" in self.path else 204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Listener) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv(URL_VARIABLE, f"http://127.0.0.1:{server.server_port}/secret")
        yield heard
        server.shutdown()


@pytest.fixture
def closed_port():
    """Held by this test, with nothing listening."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture(scope="session")
def stocked(tmp_path_factory):
    """Makes a workspace with local versions that hold only their gates' outcome."""

    def make(*overrides, versions=4, rejected=None):
        root = tmp_path_factory.mktemp("workspace")
        (root / "watchnext.yaml").write_text(
            "objectives: {click: {role: engagement}, dismiss: {negative: true}}"
        )
        write_default(root)
        workspace = Workspace.open(root, overrides)
        for version in map(str, range(1, versions + 1)):
            gates = {"outcome": "rejected" if version == rejected else "passed"}
            workspace.bundle(version).mkdir(parents=True)
            (workspace.bundle(version) / "manifest.json").write_text(json.dumps({"gates": gates}))
        return workspace

    return make
