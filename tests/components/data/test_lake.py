import json
import shutil
import signal
import subprocess
import sys
from datetime import timedelta

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from watchnext.components.data.ingest import commit, stage
from watchnext.components.data.lake import Lake
from watchnext.core.errors import DataError
from watchnext.core.workspace import Workspace


def test_undo_restores_the_lake_and_raises_the_revision(lake_of, make_log, write, add):
    lake = lake_of(make_log(), "item_id,title\n1,One\n")
    before, root = lake.fingerprint(), lake.workspace.root
    files = set(lake.root.glob("events/*/*"))
    bad = write(root / "bad.csv", make_log(seed=1)), write(root / "i.csv", "item_id,title\n1,?\n")
    add(lake.workspace, *bad)
    lake.undo(2)
    assert (lake.fingerprint(), lake.revision()) == (before, 1)
    assert set(lake.root.glob("events/*/*")) == files
    with pytest.raises(DataError, match="no batch 2"):
        lake.undo(2)
    assert add(lake.workspace, *bad).number == 3


def test_undo_keeps_rows_that_a_later_export_also_brought(lake_of, make_log, write, add):
    log = make_log()
    lake = lake_of(log[:40], "item_id,title\n1,One\n")
    root = lake.workspace.root
    again = write(root / "b.csv", log[10:]), write(root / "i.csv", "item_id,title\n1,One\n")
    add(lake.workspace, *again)
    lake.undo(1)
    assert_frame_equal(lake.events(), lake_of(log[10:]).events())
    assert lake.items()["title"].to_list() == ["One"]


def test_an_undone_export_stays_out_until_it_is_mended(lake_of, make_log, write, add, caplog):
    lake = lake_of(make_log())
    write(lake.workspace.root / "events.csv", make_log(first_day=4))
    add(lake.workspace)
    lake.undo(2)
    assert add(lake.workspace) is None
    assert "batch 2 was undone" in caplog.text
    write(lake.workspace.root / "events.csv", make_log(9, first_day=4))
    assert add(lake.workspace).events == 9


def test_mending_one_file_of_an_undone_batch_brings_the_others_back(lake_of, make_log, write, add):
    lake = lake_of(make_log(), "item_id,title\n1,One\n")
    lake.undo(1)
    assert (lake.events().height, lake.items().height) == (0, 0)
    write(lake.workspace.root / "events.csv", make_log(seed=1))
    assert add(lake.workspace).items == 1


def test_undoing_an_export_gives_the_live_rows_beside_it_back(lake_of, make_log, write, add):
    lake = lake_of(make_log())
    add(lake.workspace, live_events=make_log(first_day=4), cursor={"row": 1})
    bad = write(lake.workspace.root / "bad.csv", make_log(seed=1))
    add(lake.workspace, bad, live_events=make_log(first_day=8), cursor={"row": 2})
    lake.undo(3)
    assert lake.cursor() == {"row": 1}


def test_a_batch_staged_before_an_undo_cannot_be_committed(lake_of, make_log, write):
    lake = lake_of(make_log()[:50])
    staged = stage(lake.workspace, write(lake.workspace.root / "all.csv", make_log()))
    lake.undo(1)
    with pytest.raises(DataError, match="Ingest again"):
        commit(lake.workspace, staged)


def test_a_forgotten_user_is_in_no_file_and_never_returns(lake_of, make_log, write, add):
    name = "ann@example.org"
    log = make_log().with_columns(pl.col("user_id").replace("003", name))
    shifted = f"x,y,{name},1,tv,0,0,0\n"
    lake = lake_of(log.write_csv() + shifted, users=f"user_id,age\n{name},30\n004,40\n")
    root = lake.workspace.root
    later = write(root / "later.csv", log.with_columns(pl.col("timestamp") + timedelta(days=4)))
    stage(lake.workspace, later)
    kept = lake.events().filter(pl.col("user_id") != name)
    assert lake.forget(name) > 60 - kept.height > 0
    assert_frame_equal(lake.events(), kept)
    assert lake.revision() == 1
    add(lake.workspace, later, None, root / "users.csv", live_events=log)
    assert lake.events().height == 2 * kept.height
    lake.undo(2)
    assert lake.users()["user_id"].to_list() == ["004"]
    for file in filter(lambda path: path.is_file(), lake.workspace.state.rglob("*")):
        text = (
            pl.read_parquet(file).write_ndjson() if file.suffix == ".parquet" else file.read_text()
        )
        assert name not in text


def test_a_newer_format_is_refused(lake_of, make_log):
    lake = lake_of(make_log())
    (lake.root / "manifest.json").write_text(json.dumps({"format": 2, "batches": "changed"}))
    with pytest.raises(DataError, match="format 2.*Upgrade"):
        stage(lake.workspace)


def test_a_lost_manifest_does_not_pass_for_an_empty_lake(lake_of, make_log):
    lake = lake_of(make_log())
    (lake.root / "manifest.json").unlink()
    with pytest.raises(DataError, match="missing"):
        stage(lake.workspace)


def test_a_moved_workspace_carries_on(lake_of, make_log, write, add, tmp_path):
    lake = lake_of(make_log(), "item_id,title\n1,One\n")
    before = lake.fingerprint()
    moved = Workspace.open(shutil.move(lake.workspace.root, tmp_path / "my [new] 100% k=v"))
    assert (Lake(moved).fingerprint(), add(moved)) == (before, None)
    write(moved.root / "events.csv", make_log(first_day=4))
    assert add(moved).events == 60
    assert Lake(moved).forget("003") > 0


# Ingests, with a fault at the Nth call that changes a file or a folder.
INTERRUPTED = """
import os, resource, signal, sys
from watchnext.components.data.ingest import commit, stage
from watchnext.core.workspace import Workspace

workspace, fault, left = Workspace.open(sys.argv[1]), sys.argv[2], int(sys.argv[3])

def count(event, arguments):
    global left
    if event in ("os.rename", "shutil.rmtree"):
        left -= 1
        if left == 0 and fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if left == 0:
            resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))

sys.addaudithook(count)
with workspace.writing():
    if staged := stage(workspace):
        commit(workspace, staged)
"""


def ingest_process(lake, fault="none", step=-1):
    command = [sys.executable, "-B", "-c", INTERRUPTED, lake.workspace.root, fault, str(step)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def pending(lake_of, make_log, write):
    """A lake with new events and items waiting at its sources."""

    def build():
        lake = lake_of(make_log(days=2)[:20], "item_id,title\n1,One\n")
        write(lake.workspace.root / "events.csv", make_log(days=2))
        write(lake.workspace.root / "items.csv", "item_id,title\n1,Un\n")
        return lake

    return build


@pytest.mark.parametrize(("fault", "steps"), [("kill", (2, 4, 6, 7)), ("full", (1, 2))])
def test_a_kill_or_a_full_disk_loses_and_duplicates_nothing(fault, steps, pending, add):
    undisturbed = pending()
    before = undisturbed.fingerprint()
    add(undisturbed.workspace)
    for step in steps:
        lake = pending()
        process = ingest_process(lake, fault, step)
        errors = process.communicate()[1]
        if fault == "kill":
            assert process.returncode == -signal.SIGKILL
        else:
            # The command line prints these two kinds as one line, and exits 2.
            assert errors.splitlines()[-1].startswith(("OSError", "watchnext.core.errors"))
        assert lake.fingerprint() == before
        assert add(lake.workspace).number == 2
        assert lake.fingerprint() == undisturbed.fingerprint()


def test_two_ingests_at_once_add_one_batch(pending):
    lake = pending()
    processes = [ingest_process(lake) for _ in range(2)]
    assert [process.communicate()[1] for process in processes] == ["", ""]
    assert [batch.events for batch in lake.batches()] == [20, 40]
