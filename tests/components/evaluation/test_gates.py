from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch

from watchnext.components.data.lake import Lake
from watchnext.components.evaluation.judge import judge
from watchnext.components.recommender.bundle import EVALUATED, Bundle
from watchnext.components.recommender.refresh import load_log
from watchnext.components.training import fitting
from watchnext.components.training.timeline import Timeline
from watchnext.features.log import Log
from watchnext.features.store import Store


@pytest.fixture(scope="module")
def log(trained):
    return load_log(trained)


@pytest.fixture
def model(trained):
    return Bundle.open(trained.bundle("1")).model(EVALUATED)


@pytest.fixture
def gate(trained, log):
    def report(model, champion=True, **limits):
        rival = Bundle.open(trained.bundle("1")) if champion else None
        settings = trained.settings.with_overrides([f"gates.{k}={v}" for k, v in limits.items()])
        return judge(
            model, rival, log, Timeline.cut(log).gate, Store(trained.feast), settings
        ).report

    return report


def failed(report):
    return {check.name for check in report.checks if check.outcome == "rejected"}


def test_a_retrain_that_differs_only_by_seed_passes(trained, log, gate):
    settings = trained.settings.with_overrides(["training.seed=1"])
    report = gate(fitting.train(log, settings, Timeline.cut(log)).model)
    assert report.outcome == "passed", report.summary()


def test_a_ranker_trained_on_shuffled_labels_is_rejected(trained, log, model, gate):
    lake, timeline = Lake(trained), Timeline.cut(log)
    feedback = pl.col(list(trained.settings.objectives))
    events = lake.events().with_columns(feedback.shuffle(seed=0))
    shuffled = Log(events, lake.items(), lake.users(), trained.settings)
    model.ranker = fitting.new_model(log, trained.settings, timeline).ranker
    fitting.fit_ranker(model, shuffled, timeline)
    report = gate(model)
    assert "click.auc" in failed(report)
    assert "click.auc" in report.summary() and "margin" in report.summary()


def test_a_mismatched_index_is_rejected_even_as_a_first_model(model, gate):
    model.neural.index.keys = model.neural.index.keys.roll(37)
    assert "index_recall" in failed(gate(model, champion=False))


def test_collapsed_coverage_is_rejected(model, gate):
    model.quotas = np.zeros_like(model.quotas)
    assert "coverage" in failed(gate(model))


def test_a_model_that_gives_nan_is_rejected(model, gate):
    model.relevance.weight[0, 0] = torch.nan
    assert "broken_lists" in failed(gate(model, champion=False))


def test_too_few_users_defer_a_challenger_and_not_a_first_model(model, gate):
    assert gate(model, min_users=100_000).outcome == "deferred"
    assert gate(model, champion=False, min_users=100_000).outcome == "passed"


def test_features_that_differ_between_training_and_serving_are_rejected(trained, model):
    longer = trained.settings.with_overrides(["features.history_length=1000"])
    log = load_log(replace(trained, settings=longer))
    model.settings = longer
    verdict = judge(model, None, log, Timeline.cut(log).gate, Store(trained.feast), longer)
    assert "features_differing" in failed(verdict.report)


def test_a_model_is_never_judged_on_events_that_it_has_seen(trained, gate):
    with pytest.raises(ValueError, match="has seen"):
        gate(Bundle.open(trained.bundle("1")).model())
