import json
import socket
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from watchnext.components.simulation import World, WorldSettings
from watchnext.components.simulation.files import load_world, save_world
from watchnext.components.simulation.traffic import KEY_VARIABLE, drive
from watchnext.core.errors import WatchnextError


@pytest.fixture
def folder(tmp_path):
    save_world(World(WorldSettings(users=40)), tmp_path)
    return tmp_path


@pytest.fixture
def service():
    """Needs a key, is overloaded once, and puts users with odd numbers in the external arm."""
    posted, overloaded = defaultdict(list), [503]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = 200 if self.headers["Authorization"] == "Bearer key" else 401
            if status == 200 and self.path == "/events" and overloaded:
                status = overloaded.pop()
            reply = {}
            if self.path == "/recommend":
                external = int(body["user_id"][1:]) % 2
                reply = {
                    "request_id": f"{body['user_id']} {body['timestamp']}",
                    "arm": "external" if external else "champion",
                    "items": [] if external else [{"item_id": "v1"}],
                }
            elif status == 200:
                posted[self.path] += body[self.path[1:]]
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *_):  # Callers hang up on the rest once one call is refused.
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", posted
        server.shutdown()


def test_every_list_gets_its_feedback_and_the_external_arm_gets_the_worlds_own(
    folder, service, monkeypatch
):
    url, posted = service
    monkeypatch.setenv(KEY_VARIABLE, "key")
    arms = drive(folder, url, days=1)
    shown = [row for row in posted["/events"] if "item_id" in row]
    assert all(row["request_id"] == f"{row['user_id']} {row['timestamp']}" for row in shown)
    assert len(shown) == arms["champion"] + 10 * arms["external"]
    assert min(arms["champion"], arms["external"]) > 0
    assert [row["item_id"] for row in posted["/items"]] == [f"v{n}" for n in range(600, 620)]
    assert load_world(folder).hour == 24


def test_a_refusal_is_passed_on(folder, service, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    with pytest.raises(WatchnextError, match="answered 401"):
        drive(folder, service[0], days=1)


def test_a_service_that_is_down_is_named_and_the_world_stays_where_it_was(folder):
    with socket.socket() as silent, pytest.raises(WatchnextError, match="watchnext serve"):
        silent.bind(("127.0.0.1", 0))
        drive(folder, f"http://127.0.0.1:{silent.getsockname()[1]}", days=1)
    assert load_world(folder).hour == 0
