import shutil
from types import SimpleNamespace

import polars as pl
import pytest
import yaml

from watchnext import Recommender
from watchnext.components.data.ingest import commit, stage
from watchnext.components.data.lake import Lake
from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.recommender.refresh import load_log
from watchnext.components.training import fitting, tuning
from watchnext.components.training.candidate import latest_attempt
from watchnext.components.training.registry import Registry
from watchnext.components.training.study import Study
from watchnext.components.training.timeline import Timeline
from watchnext.components.training.trial import log_before
from watchnext.core.errors import SettingsError, WatchnextError
from watchnext.core.settings import Settings, load_settings
from watchnext.core.workspace import Workspace
from watchnext.features.clock import to_datetime

QUICK = ["retrieval.sources.network=0", "ranker.epochs=1", "training.batch_size=4096"]
SPACE = ["tune.space={ranker.relevance_weight: [-1, 0.5]}"]


def serving(workspace):
    record, lists = (
        DeploymentRecord(workspace).read(),
        Recommender.open(workspace.root).recommend("u1"),
    )
    saved = (workspace.root / "watchnext.yaml").read_text()
    return record, lists, saved, latest_attempt(workspace), Registry(workspace).local_versions()


@pytest.fixture(scope="module")
def search(trained, tmp_path_factory):
    """Interrupted in its second trial, and then resumed."""
    workspace = Workspace.open(shutil.copytree(trained.root, tmp_path_factory.mktemp("tune") / "w"))
    before, seen, train = serving(workspace), [], fitting.train

    def watched(log, settings, timeline):
        seen.append((settings.ranker.relevance_weight, log.end))
        if len(seen) == 2:
            raise KeyboardInterrupt
        return train(log, settings, timeline)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "train", watched)
        with pytest.raises(KeyboardInterrupt):
            tuning.tune(workspace, 600, overrides=QUICK + SPACE)
        found = tuning.tune(workspace, 600, overrides=QUICK + SPACE)
    return SimpleNamespace(workspace=workspace, before=before, seen=seen, found=found)


def test_a_resumed_search_repeats_only_the_trial_that_was_cut_off(search):
    first, cut_off, again, last = (weight for weight, _ in search.seen)
    assert first is None and cut_off == again and {again, last} == {-1, 0.5}
    store = Registry(search.workspace).store
    with store.connected() as client:
        runs = client.search_runs([store.experiment_id], order_by=["start_time"])
    champion, parent, *trials = runs
    assert [run.info.status for run in (parent, *trials)] == ["FINISHED"] * 2 + ["KILLED"] + [
        "FINISHED"
    ] * 2
    assert {run.data.tags["mlflow.parentRunId"] for run in trials} == {parent.info.run_id}
    # A slice with no events in its window has no metrics.
    keys = {key for key in trials[-1].data.metrics if "new_" not in key}
    assert {"ndcg_at_10", "within/click.auc.low"} <= keys <= champion.data.metrics.keys()
    values = [run.data.metrics.get("ndcg_at_10", 0) for run in trials]
    assert parent.data.metrics["ndcg_at_10"] == search.found.best == max(values)


def test_a_search_changes_nothing_that_serves_or_ships(search):
    assert serving(search.workspace) == search.before


def test_the_tuned_file_is_the_settings_with_the_best_changes(search):
    workspace, found = search.workspace, search.found
    assert load_settings(found.file) == workspace.settings.with_overrides(found.overrides)
    assert load_settings(found.file).ranker.relevance_weight != -1
    assert yaml.safe_load(found.file.read_text())["ranker"]["epochs"] == 1


def test_no_trial_sees_the_gate_window_or_feedback_that_came_in_it(search, tmp_path):
    workspace = Workspace.open(shutil.copytree(search.workspace.root, tmp_path / "w"))
    gate = Timeline.cut(load_log(workspace)).gate
    assert max(end for _, end in search.seen) <= gate

    before = log_before(workspace, gate).rows["like"].sum()
    unliked = Lake(workspace).events().filter(click=1, like=0).head(50)
    late = unliked.select("request_id", "user_id", "item_id", like=1, timestamp=to_datetime(gate))
    late.write_parquet(tmp_path / "late.parquet")
    commit(workspace, stage(workspace, tmp_path / "late.parquet"))
    assert log_before(workspace, gate).rows["like"].sum() == before
    assert log_before(workspace, gate + 1).rows["like"].sum() >= before + 50


def test_a_trial_is_stopped_when_the_budget_runs_out(search, monkeypatch):
    def endless(*_):
        while True:
            pl.select(1)

    monkeypatch.setattr(fitting, "train", endless)
    with pytest.raises(WatchnextError, match="time ran out"):
        tuning.tune(search.workspace, 2)


def test_a_search_that_was_cut_off_keeps_its_window_when_the_log_grows(tmp_path):
    def study(gate):
        return Study(tmp_path / "studies.log", Settings(), 0, gate)

    first = study(100)
    for value in (0.1, 0.3, 0.2):
        first.tell(first.ask(), value)
    resumed = study(200)
    assert (resumed.until, resumed.best) == (100, first.tried[1])
    assert Settings().with_overrides(resumed.ask().overrides) != Settings()
    assert study(50).until == 50
    for each in (study(50), resumed):
        each.note("ended", True)
    assert (study(200).until, study(200).tried) == (200, [])


@pytest.mark.parametrize(
    "space", ["{ranker.expertz: [2]}", "{ranker.experts: [0]}", "{gates.min_users: [1]}"]
)
def test_a_bad_space_is_refused_before_any_trial(space, tmp_path):
    with pytest.raises(SettingsError, match="tune.space"):
        Study(tmp_path / "studies.log", Settings().with_overrides([f"tune.space={space}"]), 0, 1)
