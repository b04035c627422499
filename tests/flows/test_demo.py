import os
import subprocess
import sys

import pytest

from watchnext.components.experiments.record import DeploymentRecord
from watchnext.core.errors import WatchnextError
from watchnext.core.workspace import Workspace
from watchnext.flows.demo import demo


def test_the_demo_never_replaces_a_folder_that_it_did_not_make(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(WatchnextError, match="did not make"):
        demo(tmp_path, print)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


@pytest.mark.skipif(not os.environ.get("WATCHNEXT_TEST_DEMO"), reason="takes minutes")
def test_the_demo_ramps_a_retrain_decides_on_it_and_stops_clickbait(tmp_path):
    subprocess.run([sys.executable, "-m", "watchnext.cli", "demo"], cwd=tmp_path, check=True)
    audit = DeploymentRecord(Workspace.open(tmp_path / "watchnext-demo")).audit()
    assert "2" in [entry.deployment.challenger for entry in audit if entry.action == "ramp"]
    assert len([entry for entry in audit if entry.evidence and entry.action != "ramp"]) == 2
    assert audit[-1].action == "rollback"
    assert audit[-1].deployment.champion != "3"
