from watchnext.components.training import registry
from watchnext.components.training.tracking_settings import write_default
from watchnext.core.settings import Settings
from watchnext.core.workspace import Workspace
from watchnext.flows.doctor import examine
from watchnext.flows.processes import free_port


def faults(folder, *overrides):
    write_default(folder)
    found = examine(Workspace(folder, Settings().with_overrides(overrides)))
    return {each.store: each.message for each in found if each.state != "ok"}


def test_a_new_workspace_is_well_and_is_left_as_it_was(tmp_path, monkeypatch):
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    assert faults(tmp_path) == {}
    assert [path.name for path in tmp_path.iterdir()] == ["mlflow.yaml"]


def test_each_store_that_is_down_or_unset_is_named_with_what_to_do(tmp_path, monkeypatch):
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    monkeypatch.delenv("CACHE", raising=False)
    monkeypatch.setenv("WORD", "hunter2")
    nobody = f"127.0.0.1:{free_port()}"
    found = faults(
        tmp_path,
        f"stores.database=postgresql://app:${{WORD}}@{nobody}/app",
        "stores.online=${CACHE}",
        f"stores.prefect=http://{nobody}/api",
        f"compute.ray={nobody}",
    )
    assert "Check that PostgreSQL is up" in found["database"]
    assert "${CACHE}. Set that variable" in found["online"]
    assert "Check that it is up" in found["prefect"]
    assert "Check compute.ray" in found["ray"]
    assert "also share stores.files, tracking_uri" in found["machines"]
    assert "hunter2" not in str(found)


def test_secrets_beside_the_deployment_files_are_not_packed_with_a_model(tmp_path, monkeypatch):
    names = ["service.py", ".env", "prod.env", "compose/keys.yaml", "kubernetes/secret.yaml"]
    for name in names:
        (file := tmp_path / "watchnext" / "deploy" / name).parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    monkeypatch.setattr(registry, "PACKAGE", tmp_path / "watchnext")
    packed = registry.copy_package(tmp_path / "model")
    assert [file.name for file in packed.rglob("*") if file.is_file()] == ["service.py"]
