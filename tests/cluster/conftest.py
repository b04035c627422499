"""`make test-cluster`. Each server starts when a test first needs it, and stops with the last."""

import itertools
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from tests.cluster import servers
from watchnext.components.data.infer import init_workspace
from watchnext.components.simulation import World, WorldSettings
from watchnext.components.simulation.files import write_log
from watchnext.core.workspace import Workspace


@pytest.fixture(scope="session", autouse=True)
def _programs():
    missing = [
        f"{n} ({origin})" for n, origin in servers.PROGRAMS.items() if not servers.program(n)
    ]
    if missing:
        pytest.exit(f"Missing: {', '.join(missing)}. As root, .ci/install-servers adds them.", 1)


@pytest.fixture(scope="session", autouse=True)
def _environment():
    """No client may find other credentials or servers than these tests', or go looking for any."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [*os.environ]:
            if name.startswith(("AWS_", "PG", "PREFECT_API_", "MLFLOW_TRACKING_", "MLFLOW_S3_")):
                patch.delenv(name)
        fixed = {
            **dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION"), "us-east-1"),
            **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
            **dict.fromkeys(("NO_PROXY", "no_proxy"), servers.HOST),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": f"http://{servers.HOST}:{servers.spare_port()}",
        }
        for name, value in (fixed | servers.SECRETS).items():
            patch.setenv(name, value)
        yield patch


@pytest.fixture(scope="session")
def postgres():
    # It runs as another user, who cannot enter pytest's folders.
    with tempfile.TemporaryDirectory() as folder, servers.Postgres(folder) as server:
        yield server


@pytest.fixture(scope="session")
def redis(tmp_path_factory):
    with servers.Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def s3(tmp_path_factory, _environment):
    """Start whatever needs the AWS_* variables, such as a Ray node, after this."""
    with servers.S3(tmp_path_factory.mktemp("s3")) as server:
        _environment.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture(scope="session")
def mlflow(tmp_path_factory, postgres, s3):
    with servers.Mlflow(tmp_path_factory.mktemp("mlflow"), postgres) as server:
        yield server


@pytest.fixture(scope="session")
def prefect(tmp_path_factory, postgres):
    with servers.Prefect(tmp_path_factory.mktemp("prefect"), postgres) as server:
        yield server


@pytest.fixture(scope="session")
def new_stores(postgres, redis, s3):
    """Gives the `stores` settings of an empty database, Redis database and prefix."""
    numbers = itertools.count(1)

    def new_stores():
        name = postgres.create(f"workspace_{(number := next(numbers))}")
        return {
            "database": postgres.address(name, "${DATABASE_PASSWORD}"),
            "online": f"redis://:${{REDIS_PASSWORD}}@{servers.HOST}:{redis.port}/{number}",
            "files": f"s3://{servers.BUCKET}/{name}",
        }

    return new_stores


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """The events, items and users files of six simulated days."""
    log = World(WorldSettings(users=400, videos=400, seed=0)).run(6)
    return write_log(log, tmp_path_factory.mktemp("exports"), "parquet")


@dataclass
class Site:
    """One workspace, as several machines see it."""

    folder: Path
    machines: int = 0

    def machine(self, *overrides):
        """A new folder that has the two settings files and nothing else."""
        self.machines += 1
        root = self.folder.with_name(f"machine-{self.machines}")
        root.mkdir()
        for name in ("watchnext.yaml", "mlflow.yaml"):
            shutil.copy(self.folder / name, root)
        return Workspace.open(root, overrides)


@pytest.fixture(scope="session")
def new_site(new_stores, exports, tmp_path_factory):
    """Settings for `exports` on empty shared stores. MLflow is each machine's own unless named."""

    def new_site(*overrides, mlflow=None, stores=None):
        folder = tmp_path_factory.mktemp("site") / "settings"
        folder.mkdir()
        stores = new_stores() if stores is None else stores
        chosen = [f"stores.{name}={address}" for name, address in stores.items()]
        init_workspace(folder, *exports, overrides=[*chosen, *overrides])
        if mlflow:
            name = folder.parent.name
            tracking = {"tracking_uri": mlflow.url, "experiment": name, "registered_model": name}
            (folder / "mlflow.yaml").write_text(yaml.safe_dump(tracking))
        return Site(folder)

    return new_site
