import numpy as np
import polars as pl
import pytest
import torch

from watchnext.components.data.lake import Lake
from watchnext.components.evaluation.offline import Window
from watchnext.components.recommender.bundle import Bundle
from watchnext.components.recommender.funnel import Funnel
from watchnext.components.recommender.refresh import load_log
from watchnext.components.training import fitting
from watchnext.components.training.timeline import Timeline
from watchnext.components.training.warm_start import parent_model
from watchnext.core.errors import DataError
from watchnext.core.settings import Settings
from watchnext.features.ids import keys_of
from watchnext.features.log import Log


@pytest.fixture(scope="module")
def longer(trained):
    """The champion's log and one more day, in which one video has a new id."""
    lake = Lake(trained)
    events = lake.events()
    day = events.filter(pl.col("timestamp") > pl.col("timestamp").max() - pl.duration(days=1))
    hit = day["item_id"].drop_nulls().mode().sort()[0]
    day = day.with_columns(
        pl.selectors.datetime() + pl.duration(days=1),
        pl.col("request_id") + "+",
        pl.col("item_id").replace(hit, "new"),
    )
    return Log(pl.concat([events, day]), lake.items(), lake.users(), trained.settings)


def parent(trained, log, *overrides, revision=0):
    settings = trained.settings.with_overrides(overrides)
    return parent_model(
        Bundle.open(trained.bundle("1")), settings, log, Timeline.cut(log), revision
    )


def test_a_warm_start_learns_the_new_day_and_repeats_exactly(trained, longer):
    models = [fitting.advance(parent(trained, longer), longer, longer.end).model for _ in range(2)]
    assert parent(trained, longer).ranker.item.find(keys_of(["new"])) < 0
    assert models[0].ranker.item.find(keys_of(["new"])) >= 0
    assert models[0].facts.seen_until == longer.end
    assert all(map(torch.equal, *(model.state_dict().values() for model in models)))


def test_a_video_with_content_and_no_watches_enters_the_index_without_retraining(trained):
    lake, model = Lake(trained), Bundle.open(trained.bundle("1")).model()
    items = lake.items()
    twins = items.with_columns(item_id=pl.concat_str(pl.lit("twin of "), "item_id"))
    log = Log(lake.events(), pl.concat([items, twins]), lake.users(), trained.settings)
    queries = log.queries(np.arange(50, dtype=np.int32), np.full(50, log.end))
    found = Funnel(model, log.snapshot(log.end)).shortlists(queries, []).item[0]
    assert any(log.catalog.ids.names[item].startswith("twin") for item in found[:, :70].ravel())


def test_a_full_retrain_says_why(trained, longer):
    assert "ranker changed" in parent(trained, longer, "ranker.experts=2")
    assert "taken out" in parent(trained, longer, revision=1)
    assert "no events are new" in parent(trained, load_log(trained))
    assert parent(trained, longer, "objectives.like.weight=3").weights["like"] == 3


def test_windows_follow_one_another_and_a_tiny_log_is_refused(trained, longer):
    timeline, lake = Timeline.cut(longer), Lake(trained)
    assert longer.time[0] < timeline.ranker < timeline.validation < timeline.gate < timeline.end
    with pytest.raises(DataError, match="fewer than 20 to train on"):
        Timeline.cut(Log(lake.events().head(30), lake.items(), lake.users(), trained.settings))


def test_a_log_with_only_watches_and_no_catalogue_trains_and_beats_trending(trained):
    lake, settings = Lake(trained), Settings().with_overrides(["retrieval.network.epochs=3"])
    watches = lake.events().filter(click=1).select("user_id", "item_id", "timestamp")
    log = Log(
        watches,
        lake.items().select("item_id", "valid_from").clear(),
        lake.users().clear(),
        settings,
    )
    timeline = Timeline.cut(log)
    found = Window(log, timeline.gate, log.end).evaluate(
        fitting.train(log, settings, timeline).model
    )
    assert found.metrics["ndcg_at_10"].value > found.metrics["source.trending.ndcg_at_10"].value
