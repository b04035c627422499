"""Each shared store does what the embedded one does, seen from two machines."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
import yaml
from polars.testing import assert_frame_equal

from tests.cluster.servers import BUCKET, SECRETS, eventually, spare_port
from watchnext.components.data.feedback import stage_all
from watchnext.components.data.inbox import RECEIVED, SEQ, Inbox
from watchnext.components.data.ingest import commit, stage
from watchnext.components.data.lake import Lake
from watchnext.components.data.served import Served, ServedLog, new_request_id
from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.training.registry import Registry
from watchnext.components.training.tracking import Tracker
from watchnext.core import workspace as workspaces
from watchnext.core.errors import BusyError, StoreError, WatchnextError
from watchnext.core.writer import WriterLock
from watchnext.features.clock import SECOND, wall_clock
from watchnext.flows.doctor import examine

MOMENT = wall_clock() - 3600 * SECOND


def click(user, item, **more):
    return {"user_id": user, "item_id": item, "click": 1, "timestamp": MOMENT, **more}


def ingest(workspace):
    with workspace.writing():
        return (staged := stage_all(workspace)) and commit(workspace, staged)


def test_a_lake_in_a_bucket_is_the_lake_on_a_disk(new_site, exports, tmp_path, s3):
    site = new_site()
    writer, reader, alone = (Lake(s.machine()) for s in (site, site, new_site(stores={})))
    later = pl.read_parquet(exports[0]).tail(500)
    later = later.with_columns(pl.col("timestamp") + pl.duration(days=1), request_id=None)
    later.drop("request_id").write_parquet(tmp_path / "later.parquet")
    user = later["user_id"][0]

    def add(lake, *paths):
        return commit(lake.workspace, stage(lake.workspace, *paths)).events

    steps = [
        add,
        lambda lake: add(lake, tmp_path / "later.parquet"),
        lambda lake: lake.forget(user),
        lambda lake: lake.undo(2).events,
    ]
    for step in steps:
        assert step(writer) == step(alone) > 0
        assert reader.fingerprint() == alone.fingerprint()
    prefix = f"{str(writer.root).split('/', 3)[3]}/events/"
    objects = s3.client().list_objects_v2(Bucket=BUCKET, Prefix=prefix)["Contents"]
    assert sorted(o["Key"].removeprefix(prefix) for o in objects) == alone.partitions(
        alone.batches()
    )
    assert not list(writer.workspace.state.rglob("*.parquet"))


def test_a_bucket_that_refuses_us_does_not_pass_for_an_empty_lake(new_site):
    workspace = new_site().machine()
    ingest(workspace)
    listing = [sys.executable, "-m", "watchnext.cli", "ingest", "--list", "-w", workspace.root]
    for fault in (
        {"AWS_SECRET_ACCESS_KEY": "another"},
        {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{spare_port()}"},
    ):
        done = subprocess.run(listing, env=os.environ | fault, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (2, "")
        assert "Check stores.files" in done.stderr and "Traceback" not in done.stderr


def test_the_journals_answer_alike_on_both_databases(new_site):
    odd = 'it\'s 100% "odd"\t\\N?\n\U0001f600'
    detail, now = {"score": [0.5, 0.25]}, wall_clock()
    fields = ("recommend", odd, MOMENT, "tv", None, None, None, "salt", "control", "champion")
    served = Served(now, new_request_id(now), *fields, "1", True, False, 1.5)
    served.items, served.detail = ["v1", odd], detail
    found = []
    for site in (new_site(), new_site(stores={})):
        inbox, log = Inbox(workspace := site.machine()), ServedLog(workspace)
        inbox.add_events([click(odd, "v1", watch_seconds=1.1), click("b", odd), click("b", odd)])
        inbox.add_events([click(odd, "v1", watch_seconds=60.3, like=1), click("b", odd)])
        inbox.add_items([{"item_id": "v1", "available": False}, {"item_id": odd, "title": odd}])
        log.append([served])
        assert log.find(served.request_id) == served
        assert inbox.withdrawn(0) == ["v1"]
        assert len(inbox.events()) == 3
        found.append(
            [
                inbox.events().drop(SEQ, RECEIVED),
                inbox.items().drop(RECEIVED),
                inbox.changes(0, inbox.ends().signals).sort(pl.all()),
                log.exposures("salt"),
                log.lists(2**62, now + 1, [served.request_id]).drop(SEQ),
            ]
        )
        assert ingest(workspace).live > 3
        ingest(workspace)
        found[-1].append(Lake(workspace).events())
        found[-1].append(pl.DataFrame([batch.events for batch in Lake(workspace).batches()]))
        Lake(workspace).forget(odd)
        assert (inbox.forget(odd), log.forget(odd)) == (2, 1)
        inbox.add_events([click(odd, "v2")])
        assert inbox.events()["user_id"].to_list() == ["b"]
    for shared, embedded in zip(*found, strict=True):
        assert len(shared)
        assert_frame_equal(shared, embedded)


def test_a_cursor_passes_no_event_whose_commit_is_slow(new_site):
    site = new_site()
    slow, quick, reader = (Inbox(site.machine()) for _ in range(3))
    numbered, go_on = threading.Event(), threading.Event()
    start = reader.ends().events

    def dawdle():
        with slow.database.writing():
            slow.add_events([click("slow", "v1")])
            numbered.set()
            go_on.wait(25)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(dawdle)
        assert numbered.wait(60)
        second = pool.submit(quick.add_events, [click("quick", "v1")])
        waiting = "SELECT 1 FROM pg_locks WHERE NOT granted"
        eventually(lambda: second.done() or reader.query(waiting))
        cursor = reader.ends().events
        seen = reader.events(start, cursor)["user_id"].to_list()
        go_on.set()
        first.result(), second.result()
    assert seen + reader.events(cursor)["user_id"].to_list() == ["slow", "quick"]


@pytest.mark.parametrize("stores", [None, {}], ids=["shared", "embedded"])
def test_an_inbox_restored_from_a_backup_numbers_on_past_the_cursor(new_site, stores):
    inbox = Inbox(workspace := new_site(stores=stores).machine())
    inbox.add_events([click("before", "v1")])
    cursor = inbox.ends().events
    inbox.query("DELETE FROM events")
    rewind = "ALTER TABLE events ALTER seq RESTART WITH 1"
    inbox.query(rewind if stores is None else "UPDATE sqlite_sequence SET seq = 1")
    with ThreadPoolExecutor(1) as pool:  # on a new connection, as after a restart
        pool.submit(Inbox(workspace).add_events, [click("after", "v1")]).result()
    assert inbox.events(cursor)["user_id"].to_list() == ["after"]


def test_machines_that_change_the_record_at_once_lose_no_change(new_site):
    site = new_site()
    records = [DeploymentRecord(site.machine()) for _ in range(4)]

    def add(number):
        for step in range(10):
            with records[number].locked() as now:
                records[number].write(now.but(previous=(*now.previous, f"{number}{step}")), "", "")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(4)))
    assert len(set(records[0].read().previous)) == len(records[1].audit()) == 40
    with pytest.raises(WatchnextError, match="changed while"):
        records[0].write(records[0].read().but(revision=3), "", "")
    assert records[0].read().revision == 40


def test_mlflow_needs_no_server_with_a_database_and_a_bucket(new_site, postgres, tmp_path):
    site = new_site()
    tracking = {
        "tracking_uri": postgres.address(postgres.create("tracking"), "${DATABASE_PASSWORD}"),
        "artifact_location": f"s3://{BUCKET}/artifacts",
    }
    names = {"experiment": "direct", "registered_model": "direct"}
    (site.folder / "mlflow.yaml").write_text(yaml.safe_dump(tracking | names))
    maker, taker = site.machine(), site.machine()
    (tmp_path / "weights").write_text("learnt")
    with Tracker(maker).run("first") as run:
        version = Registry(maker).register(tmp_path, run)
    assert (Registry(taker).fetch(version) / "weights").read_text() == "learnt"
    assert Registry(taker).mirror(version, None)
    assert {finding.state for finding in examine(taker)} == {"ok"}


HOLD = """
import sys
from watchnext.core.workspace import Workspace
with Workspace.open(sys.argv[1]).writing():
    print(flush=True)
    sys.stdin.read()
"""


def test_one_machine_writes_at_a_time_and_a_killed_one_lets_go(new_site, monkeypatch):
    site = new_site()
    command, ours = [sys.executable, "-c", HOLD, site.machine().root], site.machine()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        with monkeypatch.context() as patch:
            patch.setattr(workspaces, "LOCK_WAIT_SECONDS", 0.1)
            with pytest.raises(BusyError, match=f"process {holder.pid} on"):
                ingest(ours)
        holder.kill()
    assert ingest(ours).number == 1


def test_a_writer_outlives_a_restart_of_the_database_and_keeps_its_lock(new_site, postgres):
    workspace = new_site().machine()
    with workspace.writing():
        staged = stage(workspace)
        postgres.crash()
        postgres.start()
        assert commit(workspace, staged).number == 1
        with pytest.raises(BusyError):
            WriterLock(workspace.settings.stores.database).acquire(0.1)


def test_a_writer_stops_when_another_wrote_while_it_was_cut_off(new_site):
    workspace = new_site().machine()
    rival, inbox = WriterLock(workspace.settings.stores.database), Inbox(workspace)
    locks = (
        "FROM pg_locks JOIN pg_database ON oid = database "
        "WHERE locktype = 'advisory' AND datname = current_database()"
    )
    with workspace.writing(), ThreadPoolExecutor(1) as pool:
        staged = stage(workspace)
        queued = pool.submit(rival.acquire, 120)
        eventually(lambda: inbox.query(f"SELECT 1 {locks} AND NOT granted"))
        inbox.query(f"SELECT pg_terminate_backend(pid, 60000) {locks} AND granted")
        queued.result()
        rival.release()
        with pytest.raises(StoreError, match="another command began to write"):
            commit(workspace, staged)
    assert Lake(workspace).batches() == []


def test_a_request_does_not_wait_for_a_database_that_is_known_to_be_down(new_site, postgres):
    inbox = Inbox(new_site().machine())
    inbox.add_events([click("a", "v1")])
    postgres.crash()
    try:
        with pytest.raises(StoreError, match="Check that PostgreSQL is up") as refusal:
            inbox.add_events([click("a", "v2")])
        assert SECRETS["DATABASE_PASSWORD"] not in str(refusal.value)
    finally:
        postgres.start()
    with pytest.raises(StoreError, match="out of reach"):
        inbox.changes_of("a", 0)
    inbox.ends()
    assert {change[1] for change in inbox.changes_of("a", 0)} == {"v1"}
