"""Runs, model versions and comparisons, against a real MLflow store."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import mlflow
import pytest
import yaml
from matplotlib.figure import Figure
from typer.testing import CliRunner

import watchnext.cli.__main__  # noqa: F401  (registers the commands)
from watchnext.cli.app import app
from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.training import registry as registry_module
from watchnext.components.training.compare import compare
from watchnext.components.training.registry import Registry
from watchnext.components.training.tracking import Tracker, code_version
from watchnext.components.training.tracking_settings import load_tracking_settings, write_default
from watchnext.components.training.tracking_store import TrackingError
from watchnext.core.errors import ModelError, SettingsError, WatchnextError
from watchnext.core.workspace import Workspace

DATABASE = Path(".watchnext/mlflow/mlflow.db")
ECHO_MODEL = """
from pathlib import Path
import mlflow
import pandas

class Echo(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input: pandas.DataFrame, params=None):
        weights = Path(context.artifacts["bundle"], "weights").read_text()
        return [weights, context.model_config["workspace"]]

mlflow.models.set_model(Echo())
"""


def make_workspace(folder, **tracking):
    folder.mkdir(exist_ok=True)
    (folder / "watchnext.yaml").touch()
    path = write_default(folder)
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | tracking))
    return Workspace.open(folder)


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    workspace = make_workspace(tmp_path_factory.mktemp("template"))
    with Tracker(workspace).store.connected():
        return workspace.root / DATABASE


@pytest.fixture
def workspace(tmp_path, empty_database):
    folder = tmp_path / "tést 100% mine"
    (folder / DATABASE).parent.mkdir(parents=True)
    shutil.copy(empty_database, folder / DATABASE)
    return make_workspace(folder)


@pytest.fixture
def shared_uri(tmp_path, empty_database):
    return f"sqlite:///{shutil.copy(empty_database, tmp_path / 'shared.db')}"


@pytest.fixture
def register(tmp_path, monkeypatch):
    """Registers a one-file bundle, with model code that reports what MLflow handed it."""
    (tmp_path / "echo.py").write_text(ECHO_MODEL)
    monkeypatch.setattr(registry_module, "MODEL_CODE", tmp_path / "echo.py")
    monkeypatch.setattr(sys, "path", list(sys.path))

    def register(workspace, weights):
        (tmp_path / "trained").mkdir(exist_ok=True)
        (tmp_path / "trained" / "weights").write_text(weights)
        with Tracker(workspace).run(weights) as run:
            return Registry(workspace).register(tmp_path / "trained", run, {"gates": "passed"})

    return register


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def client(workspace):
    settings = load_tracking_settings(workspace.root)
    return mlflow.MlflowClient(settings.tracking_uri, settings.registry_uri)


def aliases(workspace):
    found = client(workspace).get_registered_model("watchnext").aliases
    return {alias: str(version) for alias, version in found.items()}


def predict(workspace, version):
    uri = client(workspace).get_model_version_download_uri("watchnext", version)
    return mlflow.pyfunc.load_model(uri).predict(["user"])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_default_is_the_repositorys_file_and_never_replaces_an_edited_one(tmp_path):
    path = write_default(tmp_path)
    assert path.read_bytes() == (Path(__file__).parents[3] / "mlflow.yaml").read_bytes()
    path.write_text("edited")
    assert write_default(tmp_path).read_text() == "edited"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"experimnet": "x"}, "experimnet: unknown setting"),
        ({"registered_model": "a' OR name LIKE '%"}, "registered_model"),
        ({"tracking_uri": "mlruns"}, "tracking_uri"),
        ({"tracking_uri": "${NO_SUCH_VARIABLE}"}, "NO_SUCH_VARIABLE"),
        ({"tracking_uri": "sqlite:///what?/mlflow.db"}, "Rename the folder"),
    ],
)
def test_bad_tracking_settings_are_named(tmp_path, change, message):
    with pytest.raises(SettingsError, match=message):
        Tracker(make_workspace(tmp_path, **change))


def test_addresses_come_from_the_environment_and_a_server_keeps_its_artifacts(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("TEAM_MLFLOW", "https://mlflow.example")
    settings = load_tracking_settings(make_workspace(tmp_path, tracking_uri="${TEAM_MLFLOW}").root)
    assert settings.tracking_uri == settings.registry_uri == "https://mlflow.example"
    assert settings.artifact_location is None


def test_a_run_keeps_its_settings_metrics_and_files_but_no_credentials(workspace, tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "index.html").write_text("ok")
    stores = {"lake": "s3://me:hunter2@bucket/x", "api_key": "hunter2", "r": "h,password=hunter2"}
    with Tracker(workspace).run("first") as run:
        run.settings({"ranker": {"layers": [64, 32]}, "stores": stores})
        run.settings(workspace.settings.rollout)
        run.metrics({"ndcg@10": 0.25, "unmeasured": None})
        run.curves({"loss": [3.0, 2.0, 1.0]})
        run.figure(Figure(), "gates")
        run.json({"passed": True}, "report")
        run.folder(tmp_path / "docs", "data_docs")

    stored = client(workspace).get_run(run.id)
    assert (stored.info.run_name, stored.info.status) == ("first", "FINISHED")
    assert stored.data.tags["code_version"] == code_version()
    assert stored.data.params["ranker.layers"] == "[64, 32]"
    assert stored.data.params["stores.lake"] == "s3://bucket/x"
    assert "hunter2" not in str(stored.data.params)
    assert stored.data.metrics == {"ndcg_at_10": 0.25, "loss": 1.0}
    history = client(workspace).get_metric_history(run.id, "loss")
    assert sorted((point.step, point.value) for point in history) == [(1, 3), (2, 2), (3, 1)]
    files = workspace.state / "mlflow" / "artifacts" / run.id / "artifacts"
    assert {path.name for path in contents(files)} == {"gates.png", "report.json", "index.html"}
    assert json.loads((files / "report.json").read_text()) == {"passed": True}


def test_a_run_that_raises_is_marked_failed_with_the_reason(workspace):
    with pytest.raises(ModelError), Tracker(workspace).run("doomed") as run:
        raise ModelError("the loss is NaN")
    stored = client(workspace).get_run(run.id)
    assert stored.info.status == "FAILED"
    assert "the loss is NaN" in stored.data.tags["error"]


def test_runs_nest_within_a_workspace_and_leave_mlflows_globals_alone(
    workspace, tmp_path, shared_uri
):
    other = make_workspace(tmp_path / "other", tracking_uri=shared_uri)
    before = mlflow.get_tracking_uri()
    with (
        Tracker(workspace).run("search") as parent,
        Tracker(other).run("stranger", nested=True) as stranger,
        Tracker(workspace).run("trial", nested=True) as child,
    ):
        assert mlflow.active_run() is None
    assert client(workspace).get_run(child.id).data.tags["mlflow.parentRunId"] == parent.id
    assert "mlflow.parentRunId" not in client(other).get_run(stranger.id).data.tags
    assert mlflow.get_tracking_uri() == before


def test_a_version_loads_in_mlflow_without_pickle_and_is_fetched_when_missing(workspace, register):
    assert register(workspace, "one") == "1"
    assert predict(workspace, "1") == ["one", str(workspace.root)]
    assert not list(workspace.state.rglob("*.pkl"))
    (requirements,) = workspace.state.rglob("requirements.txt")
    assert f"mlflow=={mlflow.__version__}" in requirements.read_text()
    assert Registry(workspace).version("1").tags["gates"] == "passed"

    shutil.rmtree(workspace.bundle("1"))
    assert (Registry(workspace).fetch("1") / "weights").read_text() == "one"
    with pytest.raises(ModelError, match="no version 7. The latest are 1"):
        Registry(workspace).fetch("7")
    with pytest.raises(ModelError, match="not a model version"):
        Registry(workspace).fetch("..")


def test_local_copies_and_an_empty_registry_need_no_mlflow(tmp_path):
    make_workspace(tmp_path).bundle("1").mkdir(parents=True)
    script = """
import sys
from watchnext.components.training.registry import Registry, Workspace
registry = Registry(Workspace.open())
print(registry.fetch("1").name, registry.versions(), "mlflow" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed == "1 [] False\n"


def test_aliases_follow_the_record_and_only_idle_versions_are_deleted(workspace, register):
    registry, record = Registry(workspace), DeploymentRecord(workspace)
    first, second = register(workspace, "one"), register(workspace, "two")
    assert registry.mirror(first, second)
    assert aliases(workspace) == {"champion": "1", "challenger": "2"}
    assert registry.mirror(second, None)
    assert aliases(workspace) == {"champion": "2"}

    record.write(record.read().but(champion=second), "promote", "test")
    with pytest.raises(ModelError, match="serving"):
        registry.delete(second)
    registry.delete(first)
    assert [each.version for each in registry.versions()] == registry.local_versions() == ["2"]
    assert {path.read_text() for path in workspace.state.rglob("weights")} == {"two"}


def test_a_new_registry_never_reuses_the_number_of_a_local_model(workspace, register, shared_uri):
    register(workspace, "one")
    switched = make_workspace(workspace.root, tracking_uri=shared_uri)
    assert register(switched, "two") == "2"
    assert (Registry(switched).fetch("1") / "weights").read_text() == "one"


def test_a_copy_works_alone_and_never_writes_into_the_original(workspace, register, tmp_path):
    register(workspace, "one")
    copy = Workspace.open(shutil.copytree(workspace.root, tmp_path / "copy"))
    before = contents(workspace.root)
    assert Registry(copy).mirror(register(copy, "two"), None)
    assert contents(workspace.root) == before

    shutil.rmtree(workspace.root)
    assert predict(copy, "1") == ["one", str(copy.root)]


def test_a_copy_never_deletes_from_the_artifact_folder_it_shares(workspace, register, tmp_path):
    original = make_workspace(workspace.root, artifact_location=str(tmp_path / "bucket"))
    register(original, "one")
    copy = Registry(Workspace.open(shutil.copytree(original.root, tmp_path / "copy")))
    copy.delete("1")
    assert copy.versions() == []
    assert predict(original, "1") == ["one", str(original.root)]


def test_in_a_shared_registry_a_moved_workspace_is_the_owner_and_a_copy_is_not(
    tmp_path, register, shared_uri, caplog
):
    original = make_workspace(tmp_path / "original", tracking_uri=shared_uri)
    assert Registry(original).mirror(register(original, "one"), None)
    copy = Workspace.open(shutil.copytree(original.root, tmp_path / "copy"))
    before = contents(original.root)

    assert not Registry(copy).mirror(register(copy, "two"), None)
    assert "belongs to another workspace" in caplog.text
    Registry(copy).delete("1")
    assert aliases(original) == {"champion": "1"}
    assert contents(original.root) == before

    moved = Workspace.open(original.root.rename(tmp_path / "moved"))
    assert Registry(moved).mirror("1", "2")
    assert not Registry(copy).mirror("2", None)


def test_with_mlflow_down_aliases_fail_softly_and_runs_clearly(tmp_path, closed_port, caplog):
    address = f"127.0.0.1:{closed_port}"
    workspace = make_workspace(tmp_path, tracking_uri=f"http://me:hunter2@{address}")
    assert not Registry(workspace).mirror("1", None)
    with pytest.raises(TrackingError, match=address) as raised, Tracker(workspace).run("x"):
        pass
    assert address in caplog.text
    assert "hunter2" not in caplog.text + str(raised.value)


def test_compare_shows_what_differs_for_versions_names_and_ids(workspace, register):
    version = register(workspace, "one")
    tracker = Tracker(workspace)
    base = tracker.existing(Registry(workspace).version(version).run_id)
    base.settings({"experts": 4, "seed": 0})
    base.metrics({"ndcg": 0.25, "ndcg.low": 0.2, "ndcg.high": 0.3})
    name = """it's "wide\""""
    for experts in (6, 8):
        with tracker.run(name) as run:
            run.settings({"experts": experts, "seed": 0})
            run.metrics({"ndcg": 0.5, "examples": 12345})

    comparison = compare(workspace, [version, name, base.id])
    assert comparison.settings == {"experts": ["4", "8", "4"]}
    assert comparison.metrics == {
        "examples": ["-", "12,345", "-"],
        "ndcg": ["0.25 [0.2, 0.3]", "0.5", "0.25 [0.2, 0.3]"],
    }
    with pytest.raises(WatchnextError, match="'narrow'. Latest versions: 1"):
        compare(workspace, [version, "narrow"])

    printed = CliRunner().invoke(app, ["compare", "1", name, "-w", str(workspace.root)]).output
    assert ["ndcg", "0.25", "[0.2,", "0.3]", "0.5"] in map(str.split, printed.splitlines())
