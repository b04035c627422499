import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

import watchnext  # noqa: F401  (turns telemetry off before any test imports a library)

# Sums depend on the number of threads, and seeded tests must not depend on the machine's cores.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_bento_store(tmp_path_factory):
    os.environ["BENTOML_HOME"] = str(tmp_path_factory.mktemp("bentoml"))


# Not for the session: while Playwright runs, its event loop keeps `asyncio.run` from this thread.
@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH")
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags = [*offline, "--disable-gpu", "--disable-quic", "--no-first-run"]
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("WATCHNEXT_TEST_DATA")
    if not folder:
        pytest.skip("WATCHNEXT_TEST_DATA does not name the folder of public logs")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A small simulated workspace whose champion is version 1. Copy it before changing it."""
    from watchnext.components.data.infer import init_workspace
    from watchnext.components.data.ingest import commit, stage
    from watchnext.components.experiments.release import release
    from watchnext.components.recommender.refresh import refresh_features
    from watchnext.components.simulation import World, WorldSettings
    from watchnext.components.simulation.files import write_log
    from watchnext.components.training.candidate import build_candidate

    folder = tmp_path_factory.mktemp("trained")
    log = World(WorldSettings(users=400, videos=400, seed=0)).run(6)
    workspace = init_workspace(folder, *write_log(log, folder, "parquet")).workspace
    with workspace.writing():
        commit(workspace, stage(workspace))
    refresh_features(workspace)
    release(workspace, build_candidate(workspace, shipping=True).version)
    return workspace
