import os
import shutil
import signal
import subprocess
import sys

import psutil

from watchnext.components.experiments.runs import last_runs
from watchnext.core.workspace import Workspace
from watchnext.flows.processes import free_port


def test_sigterm_to_the_whole_group_ends_a_run_on_record_with_its_server(trained, tmp_path):
    root = shutil.copytree(trained.root, tmp_path / "workspace")
    with subprocess.Popen(
        [sys.executable, "-m", "watchnext.cli", "run", f"--workspace={root}"],
        env={name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as run:
        assert any(line.startswith("Training on") for line in run.stderr)
        servers = psutil.Process(run.pid).children()
        os.killpg(run.pid, signal.SIGTERM)
        assert "Traceback" not in run.stderr.read()
    assert run.returncode == 130
    assert servers and not any(server.is_running() for server in servers)
    # Prefect calls the hook only after its server has taken the new state.
    outcomes = [(each.flow, each.outcome) for each in last_runs(Workspace.open(root))]
    assert outcomes == [("retrain", "crashed"), ("ingest", "completed")]


def test_a_server_does_not_outlive_a_command_that_was_killed(tmp_path):
    script = f"""
import pathlib, time
from watchnext.flows.processes import background
command = ["http.server", "--bind=127.0.0.1", "--directory={tmp_path}", "{(port := free_port())}"]
with background(command, {port}, "/", pathlib.Path("{tmp_path}/log")) as server:
    print(server.pid, flush=True)
    time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as command:
        server = psutil.Process(int(command.stdout.readline()))
        command.kill()
    alive = psutil.wait_procs([server], timeout=10)[1]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
