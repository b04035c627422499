"""The commands, as a user runs them."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import httpx
import polars as pl
import pytest

from watchnext import Recommender
from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.training.candidate import latest_attempt
from watchnext.core.workspace import Workspace
from watchnext.flows.processes import background, free_port

COMMAND = [sys.executable, "-m", "watchnext.cli"]


def watchnext(folder, *words, status=0):
    done = subprocess.run([*COMMAND, *map(str, words)], cwd=folder, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


@pytest.fixture
def workspace(trained, tmp_path):
    return Workspace.open(shutil.copytree(trained.root, tmp_path / "workspace"))


@pytest.mark.parametrize(
    ("name", "files", "user", "objective"),
    [
        (
            "kuairand-pure",
            {
                "events": "log_standard.csv",
                "items": "video_features_basic_pure.csv",
                "users": "user_features_pure.csv",
            },
            "712",
            "click",
        ),
        ("ml-latest-small", {"events": "ratings.csv", "items": "movies.csv"}, "1", "rating"),
    ],
)
def test_a_public_log_goes_from_its_files_to_a_served_list(
    real_data, tmp_path, name, files, user, objective
):
    paths = {table: real_data / name / file for table, file in files.items()}
    watchnext(tmp_path, "init", *(f"--{table}={path}" for table, path in paths.items()))
    result = json.loads(watchnext(tmp_path, "run", "--json").stdout)
    assert (result["outcome"], result["version"]) == ("champion", "1")

    watchnext(tmp_path, "recommend", user, "nobody", "-k", 7, "--output", "lists.parquet")
    lists = pl.read_parquet(tmp_path / "lists.parquet")
    assert lists.columns == ["user_id", "item_id", "rank", "score"]
    assert lists["rank"].to_list() == [*range(1, 8)] * 2

    with paths["events"].open() as log:
        (tmp_path / "pairs.csv").write_text("".join(log.readlines()[:1_001]))
    watchnext(tmp_path, "score", "pairs.csv", "--output", "scores.csv")
    scores = pl.read_csv(tmp_path / "scores.csv")
    assert (
        len(scores) == 1_000 and scores[objective].std() > 0 and scores["score"].is_finite().all()
    )

    port = free_port()
    serve = ["watchnext.cli", "serve", "--port", str(port), "--workspace", str(tmp_path)]
    with background(serve, port, "/readyz", tmp_path / "serve.log", {}):
        reply = httpx.post(
            f"http://127.0.0.1:{port}/recommend", json={"user_id": user, "k": 7}
        ).json()
    assert (reply["model_version"], reply["degraded"], len(reply["items"])) == ("1", False, 7)


def test_a_killed_run_leaves_the_champion_whole_and_the_next_one_starts_a_rollout(workspace):
    before = Recommender.open(workspace.root).recommend("u1")
    killed = subprocess.Popen([*COMMAND, "run"], cwd=workspace.root, start_new_session=True)
    # The version is registered by now, and the Bento and the release are still to come.
    while not workspace.bundle("2").exists():
        assert killed.poll() is None
        time.sleep(0.01)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.wait()
    assert Recommender.open(workspace.root).recommend("u1") == before
    assert DeploymentRecord(workspace).read().challenger is None

    result = json.loads(watchnext(workspace.root, "run", "--json").stdout)
    record = DeploymentRecord(workspace).read()
    assert (result["outcome"], record.champion, record.challenger) == ("challenger", "1", "3")
    assert Recommender.open(workspace.root, "3").recommend("u1") == before  # same data, same seed
    assert latest_attempt(workspace) is not None


def test_a_rejection_exits_3_names_the_gate_and_leaves_serving_untouched(workspace):
    with (workspace.root / "watchnext.yaml").open("a") as settings:
        settings.write("\nranker: {relevance_weight: -1, epochs: 1}\n")
    before = DeploymentRecord(workspace).read()
    done = watchnext(workspace.root, "run", status=3)
    assert "ndcg_at_10 against trending" in done.stdout and "a gain of -" in done.stdout
    assert DeploymentRecord(workspace).read() == before


def test_an_experiment_is_registered_and_never_ships(workspace):
    before = DeploymentRecord(workspace).read()
    changes = ["ranker.experts=3", "retrieval.network.encoder=attention"]
    watchnext(
        workspace.root, "train", *(f"--set={change}" for change in changes), "--name", "trial"
    )
    assert DeploymentRecord(workspace).read() == before
    assert "attention" in watchnext(workspace.root, "compare", "1", "trial").stdout


def test_bad_input_exits_2_with_one_message(workspace):
    assert (
        "ranker.expertz"
        in watchnext(workspace.root, "train", "--set", "ranker.expertz=2", status=2).stderr
    )
    assert (
        ".csv or .parquet"
        in watchnext(workspace.root, "recommend", "u1", "-o", "x.xls", status=2).stderr
    )
