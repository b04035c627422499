"""Two Ray nodes. Their workers start in a folder of their own, and share only the stores."""

import os
import signal
import socket
import tempfile

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.cluster import nodes
from tests.cluster.servers import HOST
from watchnext.components.cluster import training
from watchnext.components.cluster.spread import spread
from watchnext.components.data.inbox import Inbox
from watchnext.components.data.ingest import commit, stage
from watchnext.components.recommender.api import Recommender, open_bundle
from watchnext.components.recommender.batch import SPREAD_FROM, recommend_users
from watchnext.components.recommender.refresh import load_log, refresh_features
from watchnext.components.training import loop, tuning
from watchnext.components.training.candidate import build_candidate
from watchnext.core.errors import DataError, StoreError
from watchnext.features.rows import item_rows, user_rows
from watchnext.features.store import Snapshot, Store


@pytest.fixture(scope="module")
def cluster(s3):
    """Gives the setting that uses it."""
    with (
        pytest.MonkeyPatch.context() as patch,
        socket.socket() as no_dashboard,
        tempfile.TemporaryDirectory() as folder,  # pytest's are too long for Ray's sockets
    ):
        no_dashboard.bind((HOST, 0))
        dashboard = f"http://{HOST}:{no_dashboard.getsockname()[1]}"
        own = {"RAY_TMPDIR": folder, "RAY_API_SERVER_ADDRESS": dashboard}
        for name, value in (nodes.ENVIRONMENT | own).items():
            patch.setenv(name, value)
        import ray

        # It reads that variable on import, which another test may have caused.
        patch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
        with nodes.Nodes(folder) as running:
            try:
                yield f"compute.ray={running.address}"
            finally:
                ray.shutdown()


@pytest.fixture(scope="module")
def workspace(new_site):
    workspace = new_site().machine()
    commit(workspace, stage(workspace))
    refresh_features(workspace)
    return workspace


@pytest.fixture(scope="module")
def alone(workspace):
    return build_candidate(workspace, shipping=False)


def test_parts_run_on_the_nodes_and_their_errors_come_back_as_they_are(cluster, workspace):
    import ray

    def node_of(number):
        if number < 0:
            raise DataError("Row 7 is bad.")
        return number, ray.get_runtime_context().get_node_id()

    compute = workspace.with_overrides([cluster]).settings.compute
    numbers, found = zip(*spread(compute, node_of, range(9), "Trying"), strict=True)
    assert numbers == tuple(range(9))
    assert set(found) <= {node["NodeID"] for node in ray.nodes()}
    assert len(ray.nodes()) == 2
    with pytest.raises(DataError, match=r"^Row 7 is bad\.$"):
        spread(compute, node_of, [-1], "Trying")
    with pytest.raises(StoreError, match="room for 0 workers of 2 cores"):
        spread(compute.model_copy(update={"worker_cpus": 2}), node_of, [1], "Trying")


def test_a_flow_builds_the_single_machine_features_as_prefect_tasks(cluster, new_site, prefect):
    from prefect import flow, get_client
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from tests.cluster.servers import eventually
    from watchnext.flows.ingest import materialize

    workspace = new_site(cluster, "compute.partition_rows=8000").machine()
    commit(workspace, stage(workspace))
    with temporary_settings({PREFECT_API_URL: prefect.url}):
        flow(lambda: materialize(str(workspace.root)), name="features")()
        with get_client(sync_client=True) as client:

            def built():
                names = [run.name for run in client.read_task_runs() if run.state.is_completed()]
                return sum(name.startswith("Building users") for name in names) > 1

            eventually(built)
    log, store = load_log(workspace), Store.of(workspace)
    items = Snapshot.read(store.items_file)
    assert_frame_equal(
        pl.read_parquet(store.users_file.read_bytes()), user_rows(log), check_exact=True
    )
    assert_frame_equal(items.rows, item_rows(log)[0], check_exact=True)
    assert items.layout == item_rows(log)[1]
    assert not list(workspace.scratch.glob("**/*.arrow"))


def test_spread_lists_are_those_of_one_machine_live_events_included(cluster, workspace, alone):
    users = [*load_log(workspace).users.ids.names, *(f"new{n}" for n in range(SPREAD_FROM))]
    bundle = open_bundle(workspace, alone.version)[1]
    before = recommend_users(Recommender(bundle, workspace, alone.version), users[:1], 5)
    watch = {"user_id": users[0], "item_id": before["item_id"][0], "click": 1}
    Inbox(workspace).add_events([watch | {"timestamp": load_log(workspace).end}])
    here, there = (
        recommend_users(Recommender(bundle, each, alone.version), users, 5)
        for each in (workspace, workspace.with_overrides([cluster]))
    )
    assert watch["item_id"] not in there.filter(user_id=users[0])["item_id"]
    assert_frame_equal(here, there, rel_tol=1e-4)


def test_two_workers_match_one_process_though_one_is_killed(
    cluster, workspace, alone, monkeypatch, tmp_path
):
    work = training._work

    def watched_work(*arguments):
        """Each worker notes the passes that it begins. One dies a few steps into the third."""
        from watchnext.components.cluster.team import Team

        begin, stepped = Team.begin, Team.stepped

        def noting(team, epoch):
            with (tmp_path / f"{type(team.model).__name__}-{team.rank}").open("a") as passes:
                print(epoch, file=passes)
            begin(team, epoch)

        def dying(team, step):
            if (team.rank, team.epoch, step) == (1, 3, 3) and not (tmp_path / "killed").exists():
                (tmp_path / "killed").write_text(type(team.model).__name__)
                os.kill(os.getpid(), signal.SIGKILL)
            stepped(team, step)

        Team.begin, Team.stepped = noting, dying
        work(*arguments)

    def first_fits_only(task, epochs, rate, validation=None):
        """Starting workers for each of the later, short fits would only make the test slow."""
        return (loop.fit if validation is None else fit)(task, epochs, rate, validation)

    fit = training.fit
    monkeypatch.setattr(training, "fit", first_fits_only)
    monkeypatch.setattr(training, "_work", watched_work)
    together = build_candidate(workspace.with_overrides([cluster, "compute.min_steps=0"]), False)

    assert {f"{model}-{rank}" for model in ("Ranker", "CandidateNetwork") for rank in (0, 1)} < {
        file.name for file in tmp_path.iterdir()
    }
    passes = (tmp_path / f"{(tmp_path / 'killed').read_text()}-1").read_text().split()
    assert passes.count("1") == 1
    assert passes.count("3") == 2
    assert together.metrics["click.nce"] == pytest.approx(alone.metrics["click.nce"], rel=0.01)
    assert together.report.outcome == alone.report.outcome == "passed"
    assert not list(workspace.scratch.glob("checkpoints/**/*.pt"))


def test_trials_run_side_by_side_on_workers(cluster, workspace, monkeypatch):
    monkeypatch.setattr(tuning, "run_trial", lambda *_: pytest.fail("A trial ran in the driver."))
    quick = ["ranker.epochs=1", "retrieval.sources.network=0", "tune.metric=click.nce"]
    tuned = tuning.tune(workspace, 3_000, 2, [cluster, *quick, "tune.space={ranker.experts: [2]}"])
    assert tuned.trials == 2
    assert 0 < tuned.best <= tuned.baseline < 1.1
