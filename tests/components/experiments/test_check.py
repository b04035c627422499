import json
import shutil
import signal
import subprocess
import sys

import polars as pl
import pytest
from typer.testing import CliRunner

from watchnext.cli.__main__ import run  # noqa: F401  (registers the commands)
from watchnext.cli.app import app
from watchnext.components.data.inbox import Inbox
from watchnext.components.data.served import Served, ServedLog, new_request_id
from watchnext.components.experiments import check as checking
from watchnext.components.experiments.check import check
from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.experiments.release import release, resume, rollback
from watchnext.components.experiments.status import status
from watchnext.core.workspace import Workspace
from watchnext.features.clock import wall_clock

BETTER, WORSE = {"click": 0.9, "dismiss": 0.02}, {"click": 0.3}

# Runs the real command, and dies at the given one of its writes to disk.
DYING_CHECK = """
import itertools, os, sys
from watchnext.cli.__main__ import run
writes, fatal, fsync = itertools.count(1), int(sys.argv.pop(1)), os.fsync
os.fsync = lambda file: os.kill(os.getpid(), 9) if next(writes) == fatal else fsync(file)
run()
"""


@pytest.fixture
def experiment(stocked, traffic):
    """Version 2 against version 1, with this traffic in the service's own logs."""

    def make(**world):
        workspace = stocked()
        for version in "12":
            release(workspace, version)
        rows = traffic(users=1500, **world).with_columns(pl.col("timestamp").dt.epoch("us"))
        salt, now = DeploymentRecord(workspace).read().salt, wall_clock()
        unplaced = dict.fromkeys(["device", "surface", "region", "context_item_id"])
        requests = rows.select("user_id", "timestamp", "group", "model_version", "latency_ms")
        ServedLog(workspace).append(
            [
                Served(now, new_request_id(now), "recommend", salt=salt, arm="", **unplaced, **row)
                for row in requests.to_dicts()
            ]
        )
        feedback = rows.select("user_id", "item_id", "timestamp", "click", "dismiss")
        Inbox(workspace).add_events(feedback.to_dicts())
        return workspace

    return make


@pytest.mark.parametrize(
    ("world", "champion", "event"),
    [(BETTER, "2", "promotion"), (WORSE, "1", "rollback"), ({"days": 8}, "1", "rollback")],
)
def test_a_check_ends_the_experiment_with_its_evidence_on_record(
    experiment, webhook, world, champion, event
):
    workspace = experiment(**world)
    checked = check(workspace)
    entry = DeploymentRecord(workspace).audit()[-1]
    assert (entry.deployment.champion, entry.deployment.challenger) == (champion, None)
    assert not entry.deployment.paused
    assert entry.evidence["estimates"][0]["name"] == "click per user"
    assert (webhook[-1]["event"], webhook[-1]["message"]) == (event, checked.messages[0])
    assert check(workspace).decision is None


def test_repeating_a_check_on_the_same_data_ramps_only_once(experiment):
    workspace = experiment(days=5, dismiss=0.03)
    assert [check(workspace).decision.action for _ in range(2)] == ["ramp", "wait"]
    assert status(workspace)["challenger_share"] == 0.25


def test_a_rollback_during_the_analysis_is_not_overruled_by_a_win(experiment, monkeypatch):
    workspace = experiment(**BETTER)
    monkeypatch.setattr(checking, "save_analysis", lambda *_: rollback(workspace))
    assert check(workspace).decision.action == "win"
    assert DeploymentRecord(workspace).read().champion == "1"


def test_the_commands_show_the_experiment_and_what_to_type_next(experiment):
    workspace = experiment(days=1.2)

    def watchnext(*words):
        return (
            CliRunner().invoke(app, [*words, "-w", workspace.root], catch_exceptions=False).output
        )

    assert "stays at 5% of users" in watchnext("rollout", "check")
    for part in (
        "Challenger: 2",
        "click per user",
        "Latest changes",
        "Next: watchnext rollout check",
    ):
        assert part in watchnext("status")
    found = json.loads(watchnext("status", "--json"))
    assert (found["champion"], found["challenger"], found["challenger_share"]) == ("1", "2", 0.05)
    assert "Champion:   2" in watchnext("rollout", "promote")
    assert "Next: watchnext rollout resume" in watchnext("rollout", "rollback")
    assert "paused" not in watchnext("rollout", "resume")
    assert "Challenger: 3" in watchnext("rollout", "start", "3")
    assert json.loads(watchnext("status", "--json"))["analysis"] is None


def test_killing_a_check_at_any_write_leaves_a_whole_record_and_the_next_completes(
    experiment, tmp_path
):
    original, left = experiment(**BETTER), []
    for fatal in range(1, 20):
        workspace = Workspace.open(shutil.copytree(original.root, tmp_path / str(fatal)))
        command = [sys.executable, "-c", DYING_CHECK, str(fatal), "rollout", "check"]
        ended = subprocess.run(command, cwd=workspace.root, capture_output=True).returncode
        record = DeploymentRecord(workspace)
        now = record.read()
        assert record.audit()[-1].deployment == now
        left.append((now.champion, status(workspace)["challenger"]))
        check(workspace)
        assert [entry.action for entry in record.audit()[2:]] == ["promote"]
        if ended != -signal.SIGKILL:
            break
    assert ended == 0
    assert set(left[:-1]) == {("1", "2"), ("2", None)}


@pytest.mark.parametrize(
    ("gates", "challenger", "events"),
    [("min_users=5", "2", []), ("max_latency_ms=0.001", None, ["rejection"])],
)
def test_a_waiting_version_is_gated_again_before_it_starts(
    trained, tmp_path, webhook, gates, challenger, events
):
    workspace = Workspace.open(shutil.copytree(trained.root, tmp_path / "copy"), [f"gates.{gates}"])
    shutil.copytree(workspace.bundle("1"), workspace.bundle("2"))
    record = DeploymentRecord(workspace)
    record.write(record.read().but(waiting="2", paused=True), "hold", "")
    check(workspace)
    assert record.read().waiting == "2"
    resume(workspace)
    check(workspace)
    assert (record.read().challenger, record.read().waiting) == (challenger, None)
    assert [body["event"] for body in webhook] == events
