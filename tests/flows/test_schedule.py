import logging
import os
import shutil
import subprocess
import sys
import time
from itertools import pairwise

import httpx
import pytest
import yaml

from watchnext.components.simulation import World, WorldSettings
from watchnext.components.simulation.files import write_log
from watchnext.components.training.registry import Registry
from watchnext.core.errors import DataError, SettingsError, WatchnextError
from watchnext.core.settings import Settings
from watchnext.core.workspace import Workspace
from watchnext.flows.processes import free_port


def set_schedule(root, **schedule):
    path = root / "watchnext.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"schedule": schedule}))


@pytest.fixture(scope="module")
def scheduled(trained, tmp_path_factory):
    """The real command and server, with one new day of data and a retrain due every 5 seconds."""
    folder = tmp_path_factory.mktemp("scheduled")
    root = shutil.copytree(trained.root, folder / "workspace")
    write_log(World(WorldSettings(users=400, videos=400)).run(7), root)
    set_schedule(root, retrain="* * * * * */5", ingest=None, check=None)
    port, log = free_port(), folder / "schedule.log"
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")} | {
        "BENTOML_HOME": str(folder / "bentoml"),
        "PREFECT_RUNNER_POLL_FREQUENCY": "1",
        "PREFECT_SERVER_UI_ENABLED": "false",
    }
    with log.open("wb") as output:
        command = [sys.executable, "-m", "watchnext.cli", "schedule", "--port", str(port)]
        process = subprocess.Popen(command, cwd=root, env=environment, stdout=output, stderr=output)
    api = httpx.Client(base_url=f"http://127.0.0.1:{port}/api", trust_env=False, timeout=60)
    try:
        deadline, runs = time.monotonic() + 900, []
        while not any(run["state_type"] == "COMPLETED" for run in runs):
            failed = any(run["state_type"] in ("FAILED", "CRASHED") for run in runs)
            assert process.poll() is None and time.monotonic() < deadline and not failed, (
                log.read_text()
            )
            time.sleep(1)
            if "Ctrl-C" in log.read_text():
                query = {
                    "flow_runs": {"deployment_id": {"is_null_": False}},
                    "sort": "EXPECTED_START_TIME_ASC",
                }
                runs = api.post("/flow_runs/filter", json=query).json()
        for deployment in api.post("/deployments/filter").json():
            api.post(f"/deployments/{deployment['id']}/pause_deployment").raise_for_status()
        yield Workspace.open(root), runs, str(api.base_url)
    finally:
        process.terminate()
        status = process.wait(120)
    assert status == 0, log.read_text()
    assert free_port(port) == port


def test_a_cron_scheduled_retrain_fires_and_finishes_and_never_overlaps(scheduled):
    workspace, runs, _ = scheduled
    assert Registry(workspace).local_versions() == ["1", "2"]
    assert {run["state_name"] for run in runs} & {"Challenger", "Deferred", "Rejected"}
    assert all(run["auto_scheduled"] for run in runs)
    assert any(run["state_type"] == "CANCELLED" for run in runs)
    ran = [run for run in runs if run["start_time"] and run["state_type"] != "CANCELLED"]
    assert all(first["end_time"] <= second["start_time"] for first, second in pairwise(ran))


@pytest.fixture
def checking(scheduled, tmp_path, monkeypatch):
    """Runs the scheduled check on that server, meeting the given faults, and counts its tries."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from watchnext.flows import rollout, schedule

    (tmp_path / "watchnext.yaml").write_text("schedule: {retry_seconds: 0}")
    real, told = rollout.check, []
    monkeypatch.setattr(schedule, "notify", lambda *message: told.append(message[1:]) or True)

    def run(*faults):
        tries = []

        def check(workspace):
            tries.append(workspace)
            if len(tries) <= len(faults):
                raise faults[len(tries) - 1]
            return real(workspace)

        monkeypatch.setattr(rollout, "check", check)
        state = schedule.scheduled_check(str(tmp_path), return_state=True)
        return state.name, len(tries)

    logging.disable(logging.CRITICAL)
    with temporary_settings({PREFECT_API_URL: scheduled[2]}):
        yield run, told
    logging.disable(logging.NOTSET)


def test_a_passing_fault_is_retried_and_nobody_is_woken(checking):
    run, told = checking
    assert run(OSError("the disk hiccuped")) == ("Completed", 2)
    assert told == []


def test_bad_data_is_not_retried_and_is_reported_once_until_it_is_mended(checking):
    run, told = checking
    bad = DataError("events.csv has no user_id")
    assert [run(bad), run(bad)] == [("Failed", 1)] * 2
    assert [(event, "no user_id" in message) for event, message in told] == [("failure", True)]
    assert [run(), run(bad)] == [("Completed", 1), ("Failed", 1)]
    assert len(told) == 2


@pytest.mark.parametrize("setting", ["retrain=nightly", "timezone=Mars/Olympus"])
def test_a_schedule_that_prefect_cannot_read_is_refused(tmp_path, setting):
    from watchnext.flows.schedule import deployments

    workspace = Workspace(tmp_path, Settings().with_overrides([f"schedule.{setting}"]))
    with pytest.raises(SettingsError, match=setting.split("=")[1]):
        deployments(workspace)


def test_a_port_in_use_is_refused(scheduled):
    with pytest.raises(WatchnextError, match="--port"):
        free_port(httpx.URL(scheduled[2]).port)
