"""Ingest to a decided rollout, on machines that share nothing but the stores.

The tests run in order, on one pair of replicas.
"""

import itertools
import json
import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import httpx
import polars as pl
import psycopg
import pytest

from tests.cluster.servers import BUCKET, SECRETS, eventually, program, spare_port
from tests.deploy.conftest import Server
from watchnext.components.data.feedback import stage_all
from watchnext.components.data.ingest import commit
from watchnext.components.data.lake import Lake
from watchnext.components.data.served import ServedLog
from watchnext.components.experiments.assignment import assign
from watchnext.components.experiments.check import check
from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.experiments.release import start
from watchnext.components.recommender.refresh import refresh_features
from watchnext.components.simulation import World, WorldSettings
from watchnext.components.simulation.traffic import Traffic
from watchnext.components.training.candidate import latest_attempt
from watchnext.components.training.registry import Registry

QUICK = ["rollout.steps=[0.5]", "rollout.window_hours=6", "rollout.deadline_days=1"]
UNEXPLORED = ["serving.swap_share=0", "serving.fresh_share=0"]
USERS = [f"u{number}" for number in range(40)]


@pytest.fixture(scope="module")
def story(new_site, new_stores, mlflow, prefect, tmp_path_factory):
    stores = new_stores() | {"prefect": prefect.url}
    site = new_site(*QUICK, *UNEXPLORED, mlflow=mlflow, stores=stores)
    printed, bentos = [], tmp_path_factory.mktemp("bentos")

    def watchnext(*words, statuses=(0,), **environment):
        """Each command runs on a machine that has never run one."""
        done = subprocess.run(
            [program("watchnext"), *words],
            cwd=site.machine().root,
            env=os.environ | {"BENTOML_HOME": str(bentos)} | environment,
            capture_output=True,
            text=True,
        )
        printed.append(done.stdout + done.stderr)
        assert done.returncode in statuses and "Traceback" not in printed[-1], printed[-1]
        return json.loads(done.stdout)

    first = watchnext("run", "--json")
    with ExitStack() as running:
        replicas = []
        for workspace in (site.machine(), site.machine()):
            replicas.append(Server(["watchnext", "serve"], workspace.root, workspace))
            running.callback(replicas[-1].stop)
        for replica in replicas:
            replica.wait()
        yield SimpleNamespace(
            site=site,
            watchnext=watchnext,
            first=first,
            replicas=replicas,
            printed=printed,
            bentos=bentos,
        )


def on_all(story, condition):
    logs = lambda: "\n".join(replica.log.read_text() for replica in story.replicas)  # noqa: E731
    eventually(lambda: all(map(condition, story.replicas)), why=logs)


def is_whole(replica):
    return not replica.post("recommend", user_id="u1")["degraded"]


def ingest(workspace):
    with workspace.writing():
        if staged := stage_all(workspace):
            commit(workspace, staged)
        refresh_features(workspace)


def test_replicas_serve_a_model_and_features_that_another_machine_made(story, prefect):
    assert (story.first["outcome"], story.first["version"]) == ("champion", "1")
    on_all(story, is_whole)
    asked = {"item_ids": [f"v{n}" for n in range(50)], "timestamp": datetime.now(UTC).isoformat()}
    lists = [
        [tuple(replica.ids("rank", user_id=user, **asked)[:5]) for user in USERS]
        for replica in story.replicas
    ]
    assert lists[0] == lists[1] and len(set(lists[0])) > 5
    runs = httpx.post(f"{prefect.url}/flow_runs/filter", trust_env=False, timeout=60).json()
    assert "Champion" in {run["state_name"] for run in runs}
    assert latest_attempt(story.site.machine()) == "1"


def test_the_loop_runs_to_a_decided_rollout_and_the_replicas_agree_on_arms(story):
    world = World(WorldSettings(users=400, videos=400, seed=0))
    world.run(6)
    traffic, turns = Traffic(world, ""), itertools.cycle(story.replicas)

    def steps(days):
        traffic.url = next(turns).url
        for step in traffic.steps(days, hours=6):
            traffic.url = next(turns).url
            yield step

    sent = pl.concat(step.events for step in steps(0.5)).drop_nulls("item_id")
    second = story.watchnext("run", "--json", statuses=(0, 3))
    operator = story.site.machine()
    stored = Lake(operator).events().filter(pl.col("timestamp") >= sent["timestamp"].min())
    pairs = ["user_id", "item_id", "position"]
    assert sorted(stored.drop_nulls("item_id").select(pairs).rows()) == sorted(
        sent.select(pairs).rows()
    )
    assert second["version"] == "2"
    if second["outcome"] != "challenger":  # Half a day of so few users may leave the gates unsure.
        start(operator, "2", force=True)

    on_all(story, lambda replica: replica.http.get("/readyz").json()["loaded"] == ["1", "2"])
    record = DeploymentRecord(operator)
    expected = [assign(record.read(), user) for user in USERS]
    assert {each.version for each in expected} == {"1", "2"}
    for replica in story.replicas:
        replies = [replica.post("recommend", user_id=u, timestamp=str(world.now)) for u in USERS]
        assert [(r["arm"], r["model_version"]) for r in replies] == [
            (each.arm, each.version) for each in expected
        ]

    for _ in steps(4):
        decision = check(story.site.machine()).decision
        if not record.read().challenger:
            break
    last = record.audit(1)[0]
    assert last.action in ("promote", "rollback") and decision.reason in last.reason
    assert min(last.evidence["challenger_users"], last.evidence["control_users"]) > 0
    champion = "2" if last.action == "promote" else "1"
    assert story.watchnext("status", "--json")["champion"] == champion
    on_all(story, lambda replica: replica.http.get("/readyz").json()["loaded"] == [champion])
    registry = Registry(operator)
    with registry.store.connected() as client:
        aliases = client.get_registered_model(registry.name).aliases
    assert aliases == {"champion": champion}
    for replica in story.replicas:
        assert replica.http.get("/console", follow_redirects=True).status_code == 200


def test_what_one_replica_is_told_shows_in_the_others_next_list(story):
    for told, asked in itertools.permutations(story.replicas):
        watched, withdrawn = asked.ids(user_id="u5")[:2]
        told.post("events", events=[{"user_id": "u5", "item_id": watched, "click": 1}])
        told.post("items", items=[{"item_id": withdrawn, "available": False}])
        assert not {watched, withdrawn} & {*asked.ids(user_id="u5", k=1000)}


def test_restarts_of_redis_and_postgresql_under_traffic_lose_no_acknowledged_event(
    story, redis, postgres
):
    acknowledged, refused, replies, stop = [], [], [], threading.Event()

    def app(replica):
        for number in itertools.count():
            if stop.wait(0.05):
                return
            event = {"user_id": f"{replica.port}-{number}", "item_id": "v1", "click": 1}
            status = replica.http.post("/events", json={"events": [event]}).status_code
            assert status in (200, 503)
            (acknowledged if status == 200 else refused).append(event["user_id"])
            replies.append(replica.post("recommend", user_id="u1"))

    def more(log):
        enough = len(log) + 10
        eventually(lambda: len(log) > enough or [each.result() for each in apps if each.done()])

    workers = [replica.workers for replica in story.replicas]
    with ThreadPoolExecutor(2) as pool:
        apps = [pool.submit(app, replica) for replica in story.replicas]
        try:
            for server, meanwhile in ((redis, acknowledged), (postgres, refused)):
                more(acknowledged)
                server.crash()
                try:
                    on_all(story, lambda replica: not is_whole(replica))
                    more(meanwhile)
                finally:
                    server.start()
                on_all(story, is_whole)
            more(acknowledged)
        finally:
            stop.set()
        for each in apps:
            each.result()
    assert [replica.workers for replica in story.replicas] == workers
    assert {len(reply["items"]) for reply in replies} == {10}

    ingest(operator := story.site.machine())
    stored = Lake(operator).events().filter(pl.col("user_id").is_in(acknowledged))
    assert sorted(stored["user_id"]) == sorted(acknowledged)
    # Lists that were served meanwhile waited in memory.
    logged = lambda: {r for (r,) in ServedLog(operator).query("SELECT request_id FROM lists")}  # noqa: E731
    eventually(lambda: {reply["request_id"] for reply in replies} <= logged())


def test_doctor_passes_the_stores_and_names_each_that_is_wrong(story):
    found = story.watchnext("doctor", "--json")
    assert {each["state"] for each in found} == {"ok"}, found
    assert found[-1]["message"].startswith("any number")

    wrong = {name: f"{value}x" for name, value in SECRETS.items() if "KEY_ID" not in name}
    wrong["PREFECT_API_URL"] = f"http://127.0.0.1:{spare_port()}/api"
    found = story.watchnext("doctor", "--json", statuses=(2,), **wrong)
    failed = {each["store"]: each["message"] for each in found if each["state"] == "failed"}
    assert list(failed) == ["database", "online", "files", "prefect"]
    assert all("Check" in message for message in failed.values())


def test_the_alerts_read_metrics_that_a_replica_has(story):
    rules = (Path(__file__).parents[2] / "deploy" / "alerts.yaml").read_text()
    exposed = re.findall(r"^\w+", story.replicas[0].http.get("/metrics").text, re.M)
    assert set() < set(re.findall(r"watchnext_\w+", rules)) <= set(exposed)


def test_no_credential_is_in_a_log_a_store_a_bundle_or_a_bento(story, s3, postgres):
    folders = [story.site.folder.parent, story.bentos]
    texts = {str(f): f.read_bytes() for top in folders for f in top.rglob("*") if f.is_file()}
    texts["printed"] = "".join(story.printed).encode()
    client = s3.client()
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix="mlflow/"):
        for key in (each["Key"] for each in page["Contents"] if not each["Key"].endswith(".py")):
            texts[key] = client.get_object(Bucket=BUCKET, Key=key)["Body"].read()
    ours = story.replicas[0].workspace.settings.stores.database.rpartition("/")[2]
    for name in ("mlflow", "prefect", ours):
        with psycopg.connect(postgres.address(name)) as connection:
            tables = "SELECT relid::regclass::text FROM pg_stat_user_tables"
            for (table,) in connection.execute(tables).fetchall():
                rows = connection.execute(f"SELECT * FROM {table}").fetchall()
                texts[f"{name}.{table}"] = repr(rows).encode()

    for searched in ("safetensors", "bento.yaml", "MLmodel", ".log", "feature_store.yaml"):
        assert any(name.endswith(searched) for name in texts), searched
    assert b"ranker.experts" in texts["mlflow.params"] and b"Champion" in texts["prefect.flow_run"]
    forms = {form.encode() for each in SECRETS.values() for form in (each, quote(each, safe=""))}
    assert [name for name, text in texts.items() if any(form in text for form in forms)] == []
    needed = next(text for name, text in texts.items() if name.endswith("python/requirements.txt"))
    assert all(package in needed for package in (b"psycopg", b"redis", b"s3fs"))
