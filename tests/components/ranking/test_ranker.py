"""The ranker on small logs whose truth is known."""

import numpy as np
import polars as pl
import pytest
from scipy.stats import spearmanr

from benchmarks.study import fit_ranker, predict
from benchmarks.taste_groups import data_of, gain, log_of, new_video_gains, tastes
from watchnext.components.training.diagnostics import position_bias


def test_a_video_that_training_never_saw_is_ranked_by_who_has_watched_it_since():
    old, new = new_video_gains(seed=100)
    assert old > 0.25
    assert new > 0.8 * old


@pytest.mark.parametrize(
    "overrides",
    [
        ["ranker.formulation=item", "ranker.pooling=attention", "ranker.powers=false"],
        ["ranker.formulation=user", "ranker.cut=retrieve", "ranker.list_length=48"],
        ["ranker.formulation=user", "ranker.cut=cluster", "ranker.architecture=shared_bottom"],
    ],
)
def test_every_formulation_learns_taste_groups(overrides):
    random = np.random.default_rng(1)
    data = data_of(
        tastes(random.integers(60, size=16_000), random), "training.batch_size=256", *overrides
    )
    model, _ = fit_ranker(data, log := data.log(), log.end)
    assert gain(model, log, tastes(random.integers(60, size=3_000), random)) > 0.2


def test_the_shallow_tower_recovers_appeal_when_poor_videos_hold_the_top_slots():
    random, pages = np.random.default_rng(2), 4_000
    appeal = np.linspace(0.1, 0.6, 30)
    item = np.sort(random.random((pages, 30)).argsort(axis=1)[:, :6], axis=1)
    item[::10] = random.permuted(item[::10], axis=1)
    item, position = item.ravel(), np.tile(np.arange(1, 7), pages)
    user = np.repeat(random.integers(300, size=pages), 6)
    events = log_of(user, item, appeal[item] / position, random, position=position)
    logged = np.bincount(item, events["click"]) / np.bincount(item)
    data = data_of(events, "training.batch_size=512")
    model, _ = fit_ranker(data, log := data.log(), log.end)
    pairs = pl.DataFrame({"user_id": "0", "item_id": np.arange(30).astype(str)})
    assert spearmanr(appeal, logged).statistic < 0.3
    assert spearmanr(appeal, predict(model, log, pairs)["click"]).statistic > 0.85
    assert position_bias(model.ranker)["any device"][-1] < -1


def test_a_rare_surface_gets_its_own_click_rate():
    random = np.random.default_rng(3)
    surface = np.where(random.random(12_000) < 0.005, "rare", "home")
    user, item = random.integers(300, size=12_000), random.integers(30, size=12_000)
    chance = np.where(surface == "rare", 0.95, 0.2)
    data = data_of(log_of(user, item, chance, random, surface=surface), "training.batch_size=512")
    model, _ = fit_ranker(data, log := data.log(), log.end)
    pairs = pl.DataFrame({"user_id": "0", "item_id": "0", "surface": ["home", "rare"]})
    home, rare = predict(model, log, pairs)["click"]
    assert home < 0.3 and rare > 0.7
