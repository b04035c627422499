"""The files in deploy/, each put to its own tool's validator. Nothing here starts a container."""

import json
import os
import re
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from typer.main import get_command

from tests.cluster.servers import program
from watchnext.cli.__main__ import run  # noqa: F401  (registers the commands)
from watchnext.cli.app import app
from watchnext.core.settings.stores import StoreSettings
from watchnext.core.workspace import Workspace
from watchnext.features.store import Store

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
MANUAL = (ROOT / "docs" / "deployment.md").read_text()
MANIFESTS = [
    each
    for file in sorted((DEPLOY / "kubernetes").glob("*.yaml"))
    for each in yaml.safe_load_all(file.read_text())
]
SECRETS = [
    "DATABASE_PASSWORD",
    "REDIS_PASSWORD",
    "S3_SECRET",
    "WATCHNEXT_API_KEY",
    "WATCHNEXT_VIEW_KEY",
]


def tool(name, *arguments, **options):
    return subprocess.run([program(name), *arguments], capture_output=True, text=True, **options)


def compose(folder, secrets, *more):
    environment = {"WORKSPACE": str(folder), "HOME": str(folder), "PATH": os.defpath}
    environment |= {name: name.lower() for name in secrets}
    files = [f"--file={DEPLOY / 'compose' / name}" for name in ("compose.yaml", *more)]
    return tool("docker-compose", *files, "config", "--format=json", env=environment)


def parse(command):
    """Raises unless the command line knows these words and options."""
    if command[0] == "watchnext":
        get_command(app).commands[command[1]].make_context(command[1], command[2:])


def test_compose_accepts_its_file_and_publishes_ports_on_loopback_alone(tmp_path, monkeypatch):
    done = compose(tmp_path, SECRETS)
    assert (done.returncode, done.stderr) == (0, "")
    services = json.loads(done.stdout)["services"]
    assert {p["host_ip"] for each in services.values() for p in each.get("ports", [])} == {
        "127.0.0.1"
    }
    # The manual's settings must resolve in both kinds of container. Nothing connects.
    (tmp_path / "watchnext.yaml").write_text(re.search(r"stores:\n(  .*\n)+", MANUAL)[0])
    for name in ("service", "flows"):
        parse(services[name]["command"])
        with monkeypatch.context() as patch:
            for variable, value in services[name]["environment"].items():
                if not variable.startswith("AWS_"):
                    patch.setenv(variable, value)
            store = Store.of(workspace := Workspace.open(tmp_path))
            assert workspace.settings.stores != StoreSettings()
            assert str(store.items_file) == "s3://watchnext/workspace/feast/items.parquet"
            assert str(store.repository) == "redis://redis:6379/0"


def test_composes_ray_workers_get_the_bucket_and_the_token_and_no_other_secret(tmp_path):
    done = compose(tmp_path, [*SECRETS, "RAY_TOKEN"], "ray.yaml")
    assert (done.returncode, done.stderr) == (0, "")
    workers = json.loads(done.stdout)["services"]["ray"]
    held = [name for name in (*SECRETS, "RAY_TOKEN") if name.lower() in str(workers)]
    assert held == ["S3_SECRET", "RAY_TOKEN"] and "ports" not in workers


@pytest.mark.parametrize("missing", SECRETS)
def test_compose_has_no_default_for_a_secret(tmp_path, missing):
    done = compose(tmp_path, set(SECRETS) - {missing})
    assert done.returncode != 0 and missing in done.stderr


@pytest.mark.parametrize(
    "manifest", MANIFESTS, ids=lambda m: f"{m['kind']}/{m['metadata']['name']}"
)
def test_a_manifest_fits_the_kubernetes_schema(manifest):
    kubernetes_validate.validate(manifest, "1.34", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest | {"spec": {"typo": 1}}, "1.34", strict=True)


def test_pods_run_real_commands_as_the_images_own_user():
    pods = [m["spec"]["template"]["spec"] for m in MANIFESTS if m["kind"] == "Deployment"]
    user = int(re.search(r"^USER (\d+)", (DEPLOY / "Dockerfile").read_text(), re.M)[1])
    assert [pod["securityContext"]["runAsUser"] for pod in pods] == [user, user] and user
    for pod in pods:
        parse(pod["containers"][0]["args"])


def test_promtool_accepts_the_configuration_and_the_rules():
    for check in (
        ("config", "--syntax-only", DEPLOY / "compose" / "prometheus.yaml"),
        ("rules", DEPLOY / "alerts.yaml"),
    ):
        done = tool("promtool", "check", *check)
        assert done.returncode == 0, done.stdout + done.stderr


HEALTHY = {
    'up{job="watchnext"}': "1+0x90",
    'watchnext_requests_total{call="/recommend",status="200"}': "0+100x90",
    'watchnext_list_seconds_count{degraded="false"}': "0+100x90",
    'watchnext_list_seconds_bucket{le="0.25"}': "0+100x90",
    'watchnext_list_seconds_bucket{le="1.0"}': "0+100x90",
    'watchnext_list_seconds_bucket{le="+Inf"}': "0+100x90",
    'watchnext_accepted_rows_total{table="events"}': "0+100x90",
    "watchnext_versions_missing": "0+0x90",
    "watchnext_unlogged_lists_total": "0+0x90",
}
FAULTS = {
    "Down": {'up{job="watchnext"}': "0+0x90"},
    "EventsRefused": {'watchnext_requests_total{call="/events",status="503"}': "0+1x90"},
    "ListsFailing": {'watchnext_requests_total{call="/rank",status="500"}': "0+2x90"},
    "ListsDegraded": {'watchnext_list_seconds_count{degraded="true"}': "0+10x90"},
    "ListsSlow": {'watchnext_list_seconds_bucket{le="0.25"}': "0+95x90"},
    "VersionMissing": {"watchnext_versions_missing": "1+0x90"},
    "ListsUnlogged": {"watchnext_unlogged_lists_total": "0+1x90"},
    "NoFeedback": {'watchnext_accepted_rows_total{table="events"}': "5+0x90"},
}


def test_each_alert_fires_for_its_own_fault_and_no_other(tmp_path):
    def case(fault, firing):
        samples = [{"labels": f'{{alertname="Watchnext{name}"}}', "value": 1} for name in firing]
        asked = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": s, "values": v} for s, v in (HEALTHY | fault).items()],
            "promql_expr_test": [{"expr": asked, "eval_time": "80m", "exp_samples": samples}],
        }

    (group,) = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"]] == [f"Watchnext{name}" for name in FAULTS]
    cases = [case({}, []), *(case(fault, [name]) for name, fault in FAULTS.items())]
    file = tmp_path / "cases.yaml"
    file.write_text(yaml.safe_dump({"rule_files": [str(DEPLOY / "alerts.yaml")], "tests": cases}))
    done = tool("promtool", "test", "rules", file)
    assert done.returncode == 0, done.stdout + done.stderr
