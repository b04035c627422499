import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from watchnext.components.data.lake import Lake
from watchnext.components.training.tracking_settings import write_default
from watchnext.core.workspace import Workspace
from watchnext.flows.processes import free_port


@contextmanager
def ui(root, port, **environment):
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("PREFECT_", "WATCHNEXT_"))
    }
    command = [sys.executable, "-m", "watchnext.cli", "ui", f"--port={port}", f"--workspace={root}"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=inherited | environment, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def stop(process, number):
    servers = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    output = process.communicate(timeout=60)[0]
    # Python reports an interrupt that came inside `exec`, as in an import, even if it was caught.
    assert process.returncode in (0, -signal.SIGINT) and output.startswith("They have stopped."), (
        output
    )
    assert servers
    for server in servers:
        with suppress(psutil.NoSuchProcess):
            assert server.status() == psutil.STATUS_ZOMBIE


@pytest.fixture
def bare(tmp_path):
    (tmp_path / "watchnext.yaml").write_text("{}")
    return write_default(tmp_path).parent


def test_ui_links_its_four_servers_on_loopback_and_sigterm_stops_them(trained, tmp_path):
    root = shutil.copytree(trained.root, tmp_path / "workspace")
    docs = Lake(Workspace.open(root)).reports / "docs"
    docs.mkdir(parents=True, exist_ok=True)
    (docs / "index.html").write_text("The last batch")
    with ui(root, free_port()) as process, httpx.Client(trust_env=False, timeout=60) as http:
        lines = [process.stdout.readline().strip() for _ in range(6)]
        assert lines[-1] == "Ctrl-C stops them.", lines
        pages = dict(line.rsplit(maxsplit=1) for line in lines[1:5])
        console, mlflow, prefect, data_docs = pages.values()
        model = http.get(f"{console}/model").text
        assert all(f'href="{url}"' in model for url in (mlflow, prefect, data_docs))
        run_id = model.partition(f"{mlflow}/#/runs/")[2][:32]
        run = http.get(f"{mlflow}/api/2.0/mlflow/runs/get?run_id={run_id}").json()["run"]["info"]
        where = {"experiment_id": run["experiment_id"]}
        experiment = http.get(f"{mlflow}/api/2.0/mlflow/experiments/get", params=where).text
        assert all(f"({url})" in experiment for url in (console, prefect, data_docs))
        artifact = http.get(f"{prefect}/api/artifacts/watchnext-pages/latest").text
        assert all(f"({url})" in artifact for url in (console, mlflow, data_docs))
        assert all("<html" in http.get(u, follow_redirects=True).text for u in (mlflow, prefect))
        assert http.get(data_docs).text == "The last batch"
        servers = psutil.Process(process.pid).children(recursive=True)
        assert {c.laddr.ip for s in servers for c in s.net_connections()} == {"127.0.0.1"}
        stop(process, signal.SIGTERM)


def test_ctrl_c_during_the_start_leaves_nothing_running(bare):
    with ui(bare, free_port()) as process:
        assert process.stdout.readline().startswith("Starting.")
        while not psutil.Process(process.pid).children():
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.2)
        stop(process, signal.SIGINT)


def test_a_port_in_use_is_refused(bare):
    with socket.create_server(("127.0.0.1", 0)) as held, ui(bare, held.getsockname()[1]) as process:
        assert "Choose another with --port" in process.stdout.read()
        assert process.wait() == 2
