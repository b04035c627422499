"""One service with two workers, on a workspace whose MLflow server is down from the start."""

import json
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import jsonschema
import polars as pl
import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema
from typer.testing import CliRunner

import watchnext.cli.__main__  # noqa: F401  (registers the commands)
from watchnext import Recommender
from watchnext.cli.app import app
from watchnext.components.data.feedback import all_events, stage_all
from watchnext.components.data.ingest import commit
from watchnext.components.data.lake import Lake
from watchnext.components.data.served import ServedLog
from watchnext.components.experiments.assignment import assign
from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.recommender.bundle import SHIPPED, Bundle, Lineage
from watchnext.components.recommender.refresh import refresh_features

NOON = "2025-01-12T12:00:00Z"
VIDEOS = [f"v{number}" for number in range(400)]


@pytest.fixture(scope="module")
def server(copied, running):
    workspace = copied(max_waiting=32)
    first = Bundle.open(workspace.bundle("1"))
    model = first.model()
    model.facts.weights = dict.fromkeys(model.weights, 0.37)
    Bundle.write(workspace.bundle("2"), {SHIPPED: model}, first.items(), Lineage())
    with socket.socket() as deaf:  # bound, and never listening
        deaf.bind(("127.0.0.1", 0))
        uri = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        (workspace.root / "mlflow.yaml").write_text(
            f"tracking_uri: {uri}\nexperiment: watchnext\nregistered_model: watchnext\n"
        )
        command = ["watchnext", "serve", "--workers=2"]
        with running(command, workspace.root, workspace, workers=2) as server:
            yield server


def ingest(workspace):
    with workspace.writing():
        if staged := stage_all(workspace):
            commit(workspace, staged)
        refresh_features(workspace)


def click(user, item, **more):
    return {"user_id": user, "item_id": item, "click": 1, **more}


def command(server, *words):
    result = CliRunner().invoke(app, [*words, "--workspace", str(server.workspace.root)])
    assert result.exit_code == 0, result.exception
    return result.stdout


@contextmanager
def load(call, threads=2):
    """Repeats the call during the block, and then the list holds every result."""
    results, stop = [], threading.Event()

    def repeat(thread):
        while not stop.is_set():
            results.append(call(thread))

    with ThreadPoolExecutor(threads) as pool:
        running = [pool.submit(repeat, thread) for thread in range(threads)]
        try:
            yield results
        finally:
            stop.set()
        for future in running:
            future.result()


def serving(server, version):
    server.eventually(lambda: server.post("recommend")["model_version"] == version, times=12)


def test_http_gives_the_lists_that_python_does_while_mlflow_is_down(server):
    python = Recommender.open(server.workspace.root)
    for user in ("u1", "u2", "stranger"):
        reply = server.post("recommend", user_id=user, timestamp=NOON, explain=True)
        assert (reply["arm"], reply["model_version"], reply["degraded"]) == ("champion", "1", False)
        expected = python.recommend(user, timestamp=NOON)
        assert [v["score"] for v in reply["items"]] == pytest.approx([v.score for v in expected])
        assert len({v["item_id"] for v in reply["items"]} & {v.item_id for v in expected}) >= 9
        assert set(reply["items"][0]["predictions"]) == set(server.workspace.settings.objectives)
        assert all(video["sources"] for video in reply["items"])
    ranked = server.ids("rank", user_id="u1", item_ids=["nope", *VIDEOS[:9]], timestamp=NOON)
    assert ranked == [v.item_id for v in python.rank("u1", VIDEOS[:9], timestamp=NOON)] + ["nope"]
    similar = server.ids("similar", item_id="v3", k=5, timestamp=NOON)
    assert similar == [v.item_id for v in python.similar("v3", 5, timestamp=NOON)]


def test_ten_swaps_under_load_fail_no_request_and_mix_no_versions(server):
    expected = {
        v: [
            x.score
            for x in Recommender.open(server.workspace.root, v).recommend("u1", timestamp=NOON)
        ]
        for v in "12"
    }
    assert expected["1"] != pytest.approx(expected["2"], rel=0.01)
    with load(lambda _: server.post("recommend", user_id="u1", timestamp=NOON)) as replies:
        for version in "21" * 5:
            server.deploy(champion=version)
            serving(server, version)
    assert {reply["model_version"] for reply in replies} == {"1", "2"}
    for reply in replies:
        scores = [item["score"] for item in reply["items"]]
        assert scores == pytest.approx(expected[reply["model_version"]], rel=1e-3)
        assert not reply["degraded"]


def test_a_corrupt_bundle_is_refused_and_the_old_model_stays(server):
    shutil.copytree(server.workspace.bundle("2"), server.workspace.bundle("3"))
    weights = server.workspace.bundle("3") / f"{SHIPPED}.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"rust")
    server.deploy(champion="3")
    server.eventually(lambda: server.log.read_text().count("Version 3 was refused") >= 2)
    assert {server.post("recommend", user_id="u1")["model_version"] for _ in range(8)} == {"1"}
    server.deploy(champion="1")


def test_users_get_their_arms_and_the_log_records_each_exposure(server):
    server.deploy(champion="1", challenger="2", share=0.25, salt="pepper")
    server.eventually(lambda: server.http.get("/readyz").json()["loaded"] == ["1", "2"], times=20)
    deployment = DeploymentRecord(server.workspace).read()
    expected = {f"u{n}": assign(deployment, f"u{n}") for n in range(30)}
    for user, assigned in expected.items():
        reply = server.post("recommend", user_id=user)
        assert (reply["arm"], reply["model_version"]) == (assigned.arm, assigned.version)
    log = ServedLog(server.workspace)
    server.eventually(lambda: len(log.exposures("pepper")) == 30)
    logged = log.exposures("pepper").select("user_id", "group", "model_version", "failed").rows()
    assert set(logged) == {(user, x.group, x.version, False) for user, x in expected.items()}
    assert 'stage="ranker"' in (text := server.http.get("/metrics").text)
    assert 'watchnext_list_seconds_count{arm="challenger",call="recommend"' in text

    server.deploy(champion="1", challenger="2", share=0.25, salt="pepper", external=True)
    outsider = next(user for user, x in expected.items() if x.group == "control")
    server.eventually(lambda: server.post("recommend", user_id=outsider)["items"] == [], times=12)
    assert server.post("recommend", user_id=outsider)["arm"] == "external"
    server.deploy(champion="1")
    serving(server, "1")


def test_with_the_online_store_down_lists_are_degraded_until_it_is_back(server):
    path = server.workspace.feast / "online.db"
    path.rename(aside := path.with_name("aside"))
    server.eventually(lambda: server.post("recommend", user_id="u1")["degraded"], times=12)
    assert len(server.ids(user_id="u1")) == 10
    aside.rename(path)
    server.eventually(lambda: not server.post("recommend", user_id="u1")["degraded"], times=12)


def test_explain_says_why_each_video_of_an_earlier_list_was_shown(server):
    reply = server.post("recommend", user_id="u4", device="tv", explain=True)
    log = ServedLog(server.workspace)
    sql = "SELECT 1 FROM lists WHERE request_id = ?"
    server.eventually(lambda: log.query(sql, reply["request_id"]))
    told = json.loads(command(server, "explain", reply["request_id"], "--json"))
    assert (told["device"], told["arm"], told["model_version"]) == ("tv", "champion", "1")
    for place, (logged, sent) in enumerate(zip(told["items"], reply["items"], strict=True), 1):
        assert (logged["position"], logged["sources"]) == (place, sent["sources"])
        assert logged["predictions"] == pytest.approx(sent["predictions"])
    assert reply["items"][0]["item_id"] in command(server, "explain", reply["request_id"])


def test_an_event_shows_in_the_next_list_on_any_worker(server):
    for _ in range(8):
        watched = server.ids(user_id="u5")[0]
        assert server.post("events", events=[click("u5", watched)]) == {"accepted": 1}
        assert watched not in server.ids(user_id="u5", k=1000)


def test_two_workers_lose_no_event_and_count_replays_once_while_ingests_run(server):
    sent = iter(enumerate(VIDEOS[:240]))

    def post(_):
        if (found := next(sent, None)) is None:
            return time.sleep(0.05)
        number, item = found
        events = [click(user, item, watch_seconds=number) for user in ("twin-a", "twin-b")]
        server.post("events", events=events)
        server.post("events", events=events)
        if number % 8 == 0:
            assert item not in server.ids(user_id="twin-a", k=1000)
        return item

    with load(post, threads=4) as posted:
        server.eventually(lambda: len(posted) > 20)
        ingest(server.workspace)
    posted = {*posted} - {None}
    late = VIDEOS[300]
    with server.workspace.writing():  # This event comes after staging and before the refresh.
        server.post("events", events=[click("twin-a", VIDEOS[301])])
        commit(server.workspace, stage_all(server.workspace))
        server.post("events", events=[click("twin-a", late)])
        refresh_features(server.workspace)
    for _ in range(10):
        time.sleep(0.1)
        assert not {late, VIDEOS[301], *posted} & {*server.ids(user_id="twin-a", k=1000)}
    stored = Lake(server.workspace).events().filter(user_id="twin-b")["item_id"]
    assert sorted(stored) == sorted(posted)


def test_a_new_video_arrives_within_seconds_and_a_withdrawn_one_leaves_at_once(server):
    video = {"item_id": "upload", "channel_id": "c1", "tags": "gaming|brand-new"}
    assert server.post("items", items=[video | {"views": 3}]) == {
        "accepted": 1,
        "ignored": ["views"],
    }
    tagged = {"user_id": "u6", "filter": {"tags": "brand-new"}}
    server.eventually(lambda: server.ids(**tagged) == ["upload"], 15, times=12)
    best = server.ids(user_id="u6")[0]
    gone = [{"item_id": name, "available": False} for name in ("upload", best)]
    server.post("items", items=gone)
    for _ in range(6):
        assert not {"upload", best} & {*server.ids(user_id="u6", k=1000)}
        assert not {"upload", best} & {*server.ids("similar", item_id="v399", k=1000)}
        assert server.ids("rank", user_id="u6", item_ids=["upload", best]) == []
    server.post("items", items=[{"item_id": "upload", "available": True}])
    server.eventually(lambda: server.ids(**tagged) == ["upload"], 15, times=12)


def test_a_forgotten_user_leaves_no_trace_and_does_not_come_back(server):
    user = "someone-to-erase"
    reply = server.post("recommend", user_id=user)
    events = [
        click(user, item["item_id"], request_id=reply["request_id"]) for item in reply["items"]
    ]
    server.post("events", events=events[:5])
    time.sleep(0.5)
    ingest(server.workspace)
    server.post("events", events=events[5:])

    def traces():
        found = set()
        for path in server.workspace.state.rglob("*"):
            if path.suffix == ".parquet" and path.is_file():
                content = pl.read_parquet(path, hive_partitioning=False).write_ndjson().encode()
            else:
                # Another process reads it: closing a database file here would drop our locks on it.
                content = subprocess.check_output(["cat", path]) if "db" in path.suffix else b""
            if user.encode() in content:
                found.add(path.name.removesuffix("-wal"))
        return found

    assert {"inbox.db", "served.db", "online.db", "users.parquet", "items.parquet"} < traces()
    assert "10 live events and 1 served lists" in command(server, "forget", user)
    server.post("events", events=[click(user, "v1"), click("bystander", "v1")])
    server.post("recommend", user_id=user)
    time.sleep(0.5)
    ingest(server.workspace)
    assert traces() == set()


@pytest.mark.parametrize(
    ("call", "body", "field"),
    [
        ("recommend", {"k": 1001}, "k"),
        ("recommend", {"exclude": ["v"] * 5001}, "exclude"),
        ("recommend", {"filter": {"colour": "red"}}, "filter"),
        ("recommend", {"filter": {"duration_seconds": "long"}}, "duration_seconds"),
        ("recommend", {"page_token": "nonsense"}, "page_token"),
        ("similar", {"item_id": "nope"}, "item_id"),
        ("events", {"events": [click("u", "v")] * 5001}, "events"),
        ("events", {"events": [click("u", "v"), {"user_id": "u"}]}, "events.1"),
        ("events", {"events": [click("u", "v", clik=1)]}, "events.0.clik"),
        ("events", {"events": [click("u", "v", timestamp="2999-01-01T00:00Z")]}, "timestamp"),
        ("events", {"events": [click("u", "v", watch_seconds=-1)]}, "watch_seconds"),
        ("items", {"items": [{"item_id": "v", "title": "x" * 5_000_000}]}, "body"),
    ],
)
def test_input_past_a_limit_is_refused_by_name(server, call, body, field):
    reply = server.http.post(f"/{call}", json=body)
    assert 400 <= reply.status_code < 500
    assert field in reply.json()["error"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Content-Type": "text/plain"},
        {"Host": "page.example", "Origin": "http://page.example"},
        {"X-Forwarded-For": "192.0.2.1"},
    ],
)
def test_a_keyless_service_takes_nothing_from_web_pages_or_other_machines(server, headers):
    body = {"events": [click("intruder", "v1")]}
    assert server.http.post("/events", json=body, headers=headers).status_code in (403, 415)
    assert "intruder" not in all_events(server.workspace)["user_id"]


def test_the_openapi_page_loads_only_its_own_files(server):
    page = server.http.get("/").text
    assert "//" not in page
    for path in re.findall(r'(?:href=|src=|url: )"(.+?)"', page):
        assert server.http.get(f"/{path}").status_code == 200


def test_overload_is_turned_away_and_the_rest_is_answered(server):
    request = (
        b"POST /recommend HTTP/1.0\r\ncontent-type: application/json\r\ncontent-length: 2\r\n\r\n{}"
    )
    with ExitStack() as stack:
        for worker in server.workers:  # so that the whole burst is waiting when they look
            worker.suspend()
            stack.callback(worker.resume)
        sockets = [socket.create_connection(("127.0.0.1", server.port), 60) for _ in range(300)]
        for connection in sockets:
            connection.sendall(request)
    codes = Counter()
    for connection in sockets:
        with connection:
            codes[connection.recv(12)[-3:]] += 1
    assert set(codes) == {b"200", b"503"}
    assert len(server.ids()) == 10


@pytest.mark.parametrize("call", ["recommend", "rank", "similar", "events", "items"])
def test_requests_generated_from_the_schema_never_get_a_500(server, call):
    document = server.http.get("/openapi.json").json()
    operation, shared = (
        document["paths"][f"/{call}"]["post"],
        {"components": document["components"]},
    )
    body, reply = (
        part["content"]["application/json"]["schema"] | shared
        for part in (operation["requestBody"], operation["responses"]["200"])
    )

    @settings(max_examples=30, suppress_health_check=list(HealthCheck))
    @given(from_schema(body), st.booleans())
    def check(generated, known):
        if known and "item_id" in generated:
            generated["item_id"] = "v2"
        found = server.http.post(f"/{call}", json=generated)
        assert found.status_code in (200, 404, 422), found.text
        if found.is_success:
            jsonschema.validate(found.json(), reply)

    check()


def test_whatever_was_accepted_can_be_served_and_ingested(server):
    time.sleep(1)
    ingest(server.workspace)
    assert len(server.ids(user_id="u1")) == 10
    assert "Traceback" not in server.log.read_text()


def test_sigkill_under_load_loses_no_acknowledged_event(server):
    numbers = iter(range(10**6))

    def post(_):
        events = [click(f"killed-{next(numbers)}", "v1") for _ in range(5)]
        try:
            server.post("events", events=events)
        except httpx.TransportError:
            return []
        return [event["user_id"] for event in events]

    with load(post, threads=4) as acknowledged:
        server.eventually(lambda: len(acknowledged) > 30)
        workers = server.workers
        for process in (psutil.Process(server.process.pid), *workers):
            process.send_signal(signal.SIGKILL)
    ingest(server.workspace)
    stored = Counter(Lake(server.workspace).events()["user_id"])
    assert {stored[user] for users in acknowledged for user in users} == {1}
