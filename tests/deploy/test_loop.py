"""From a service with no model, through traffic and a retrain, to the Bento that it built."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import psutil
import pytest

from watchnext.components.data.lake import Lake
from watchnext.components.recommender.bundle import Bundle
from watchnext.components.simulation import World, WorldSettings
from watchnext.components.simulation.traffic import Traffic
from watchnext.deploy.guard import KEY_VARIABLES
from watchnext.features.clock import to_micros

BIN = Path(sys.executable).parent


@pytest.fixture(scope="module")
def story(copied, running, tmp_path_factory):
    workspace, home = copied(), tmp_path_factory.mktemp("bentoml")
    (workspace.state / "deployment" / "record.json").unlink()
    world = World(WorldSettings(users=400, videos=400, seed=0))
    world.run(6)
    with running(["watchnext", "serve"], workspace.root, workspace) as server:
        before = server.post("recommend", user_id="stranger", timestamp=world.now.isoformat())
        server.deploy(champion="1")
        server.eventually(lambda: server.http.get("/readyz").json()["serving"] == "1")
        traffic = Traffic(world, server.url)
        sent = pl.concat(log.events for log in traffic.steps(days=1))
        server.deploy(champion=None)  # so that the retrain has only trending to beat
        run = subprocess.run(
            [BIN / "watchnext", "run", "--json"],
            cwd=workspace.root,
            env=os.environ | {"BENTOML_HOME": str(home)},
            capture_output=True,
            text=True,
        )
        assert run.returncode == 0, run.stdout + run.stderr
        result = json.loads(run.stdout)
        server.eventually(lambda: server.post("recommend")["model_version"] == result["version"])
        workers = server.workers
        server.process.kill()
        server.eventually(lambda: not any(map(alive, workers)))
    return SimpleNamespace(workspace=workspace, home=home, before=before, sent=sent, result=result)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_with_no_champion_the_service_gives_trending_and_says_degraded(story, trained):
    assert (story.before["degraded"], story.before["model_version"]) == (True, None)
    watches = Lake(trained).events().filter(click=1)["item_id"].value_counts(sort=True)
    listed = {item["item_id"] for item in story.before["items"]}
    assert len(listed) == 10
    assert len(listed & {*watches["item_id"].head(30)}) >= 8


def test_the_next_run_trains_on_what_simulated_users_were_served(story):
    start, lake = story.sent["timestamp"].min(), Lake(story.workspace)
    columns = ["user_id", "item_id", "position", "device", "click", "like"]
    sent = story.sent.drop_nulls("item_id").select(columns)
    stored = lake.events().filter(pl.col("timestamp") >= start).drop_nulls("item_id")
    assert sorted(stored.select(columns).rows(), key=str) == sorted(
        sent.cast({"click": float, "like": float}).rows(), key=str
    )
    manifest = Bundle.open(story.workspace.bundle(story.result["version"])).manifest
    assert manifest.batches == [1, 2]
    assert manifest.states["shipped"].seen_until > to_micros(stored["timestamp"].median())


def test_the_bento_serves_from_another_folder_behind_its_keys(story, running, tmp_path):
    story.workspace.root.rename(story.workspace.root.with_name("elsewhere"))
    environment = {name: f"{role}-key" for role, name in KEY_VARIABLES.items()}
    environment["BENTOML_HOME"] = str(story.home)
    command = ["bentoml", "serve", story.result["bento"]]
    with running(command, tmp_path, environment=environment) as server:

        def status(method, path, role):
            headers = {"Authorization": f"Bearer {role}-key"} if role else {}
            return server.http.request(method, path, json={}, headers=headers).status_code

        roles = [None, "wrong", "app", "view", "admin"]
        assert [status("POST", "/recommend", role) for role in roles] == [401, 401, 200, 403, 403]
        assert [status("GET", "/metrics", role) for role in roles] == [401, 401, 403, 200, 200]
        assert [status("POST", "/admin/resume", role) for role in roles[:4]] == [401, 401, 403, 403]
        assert status("GET", "/readyz", None) == 200
        listening = psutil.Process(server.process.pid).net_connections()
        assert {c.laddr.ip for c in listening if c.laddr.port == server.port} == {"127.0.0.1"}

        server.http.headers["Authorization"] = "Bearer app-key"
        reply = server.post("recommend", user_id="u1", history=["v1"])
        assert (reply["model_version"], reply["degraded"]) == (story.result["version"], True)
        assert len(reply["items"]) == 10
        events = {"events": [{"user_id": "u1", "item_id": "v1"}]}
        assert server.http.post("/events", json=events).status_code == 503
