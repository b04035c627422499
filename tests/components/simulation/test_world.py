from datetime import timedelta

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from watchnext.components.simulation import World, WorldSettings
from watchnext.components.simulation.files import load_world, save_world, write_log
from watchnext.core.errors import DataError


def world(**settings):
    return World(WorldSettings(**{"users": 600, **settings}))


def impressions(log):
    return log.events.hstack(log.truth).drop_nulls("item_id")


@pytest.fixture(scope="module")
def logged():
    platform = world(users=1500)
    return platform, platform.run(8)


def test_a_saved_world_carries_on_as_if_it_had_never_stopped(tmp_path):
    first = world()
    start = first.run(2)
    save_world(first, tmp_path)
    rest = load_world(tmp_path).run(1)
    whole = world().run(3)
    assert_frame_equal(pl.concat([start.events, rest.events]), whole.events)
    assert_frame_equal(rest.items, whole.items)
    assert not world(seed=1).run(3).events.equals(whole.events)


def test_feedback_adds_up_to_the_ground_truth(logged):
    rows = impressions(logged[1])
    assert rows["click"].sum() == pytest.approx(rows["click_probability"].sum(), rel=0.03)
    assert rows["watch_seconds"].sum() == pytest.approx(
        rows["expected_watch_seconds"].sum(), rel=0.04
    )


def test_the_truth_of_any_pair_is_what_the_log_was_drawn_from(logged):
    platform, log = logged
    asked = platform.truth(log.events.drop_nulls("item_id"))
    assert_frame_equal(asked.select(log.truth.columns), impressions(log).select(log.truth.columns))


def test_clicks_fall_with_position_as_each_devices_attention_does():
    platform = world(users=3000, ranker="random")
    rows = impressions(platform.run(8))
    measured = rows.group_by("device", low=pl.col("position") > 5).agg(
        seen=pl.col("click").sum() / pl.col("appeal").sum()
    )
    true = platform.attention().group_by("device", low=pl.col("position") > 5).mean()
    both = measured.join(true, on=["device", "low"])
    assert both["seen"].to_list() == pytest.approx(both["attention"].to_list(), rel=0.15)
    assert both.filter("low")["seen"].max() > 2 * both.filter("low")["seen"].min()


def test_clickbait_is_clicked_but_disliked(logged):
    rows = impressions(logged[1])
    bait, rest = rows.filter("clickbait"), rows.filter(~pl.col("clickbait"))
    assert bait["click"].mean() > 1.5 * rest["click"].mean()
    assert bait["dismiss"].sum() > 5 * bait["like"].sum()
    assert rest["like"].sum() > 5 * rest["dismiss"].sum()


@pytest.mark.parametrize(
    ("ranker", "low", "high"), [("good", 1.5, 9), ("random", 0.9, 1.1), ("skewed", 0, 0.4)]
)
def test_the_logging_ranker_decides_what_holds_the_top_slot(ranker, low, high):
    appeal = impressions(world(ranker=ranker).run(4)).group_by("position").agg(pl.mean("appeal"))
    top, *_, bottom = appeal.sort("position")["appeal"]
    assert low < top / bottom < high


@pytest.mark.parametrize(
    ("settings", "moves"),
    [
        ({"drift": 0, "half_life_days": None}, False),
        ({"drift": 0.05, "half_life_days": None}, True),
        ({"drift": 0, "half_life_days": 5}, True),
    ],
)
def test_appeal_changes_over_time_only_by_drift_and_fading(settings, moves):
    platform = world(**settings)
    pairs = platform.items().select("item_id", user_id=pl.lit("u1"))
    later = pairs.with_columns(timestamp=platform.now + timedelta(days=20))
    change = (platform.truth(later)["appeal"] - platform.truth(pairs)["appeal"]).abs().mean()
    assert (change > 0.005) == moves


def test_taste_groups_like_their_own_videos_and_content_can_be_left_out():
    platform = world(taste_groups=4, content=False, half_life_days=None, clickbait_share=0)
    assert platform.items().columns == ["item_id", "published_at"]
    appeal = platform.truth(platform.items().with_columns(user_id=pl.lit("u3")))["appeal"]
    assert appeal.quantile(0.9) > 5 * appeal.median()


def test_an_up_next_page_follows_a_watch_of_its_context(logged):
    rows = impressions(logged[1])
    watches = rows.filter(click=1).select("user_id", context_item_id="item_id", at="timestamp")
    pages = rows.filter(surface="up_next", position=1)
    followed = pages.join(watches, on=["user_id", "context_item_id"]).filter(
        pl.col("at") < pl.col("timestamp")
    )
    assert followed["request_id"].n_unique() == len(pages) > 0


@given(
    users=st.integers(1, 40),
    videos=st.integers(1, 40),
    uploads_per_day=st.integers(0, 30),
    ranker=st.sampled_from(["good", "random", "skewed"]),
    hours=st.integers(1, 40),
)
def test_any_world_writes_a_consistent_log(hours, **settings):
    platform = world(**settings)
    log = platform.run(hours / 24)
    shown = impressions(log).join(log.items, on="item_id", how="left")
    assert log.events["timestamp"].is_sorted()
    assert (log.events["timestamp"] <= platform.now).all()
    assert (shown["published_at"] <= shown["timestamp"]).all(ignore_nulls=False)
    assert (shown["watch_seconds"] <= shown["duration_seconds"]).all()
    assert not shown.select("request_id", "item_id").is_duplicated().any()


def test_a_policy_supplies_the_lists_and_repeats_wear_thin():
    platform = world()
    rows = impressions(platform.run(3, lambda requests: [["v7", "v3"]] * len(requests)))
    assert set(rows.select("item_id", "position").rows()) == {("v7", 1), ("v3", 2)}
    first_viewing = platform.truth(
        rows.select("user_id", "item_id", "timestamp", "context_item_id")
    )
    assert (rows["appeal"] / first_viewing["appeal"]).min() == pytest.approx(0.15)


def test_a_policy_can_leave_a_request_to_the_platforms_own_ranker():
    def policy(requests):
        return [[] if device == "tv" else None for device in requests["device"]]

    assert set(impressions(world().run(1, policy))["device"]) == {"phone", "desktop"}


def test_a_list_with_an_unknown_video_is_refused():
    with pytest.raises(DataError, match="v007"):
        world().run(1, lambda requests: [["v007"]] * len(requests))


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_logs_are_ordinary_files(logged, tmp_path, format):
    read = pl.read_csv if format == "csv" else pl.read_parquet
    events, items, users = map(read, write_log(logged[1], tmp_path, format))
    assert len(events) == len(logged[1].events)
    assert set(events["item_id"].drop_nulls()) <= set(items["item_id"])
    assert set(events["user_id"]) <= set(users["user_id"])
    assert events["query"].count() == events["item_id"].null_count() > 0
