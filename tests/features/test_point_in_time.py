from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from watchnext.components.ranking.examples import row_features
from watchnext.features.attributes import Features
from watchnext.features.clock import DAY, LAG, watermark
from watchnext.features.ids import entries

FEEDBACK = ("click", "watch_seconds", "like")


def seen_by(log, event):
    """Every feature and list of one impression."""
    same = (log.rows["request_id"] == event["request_id"]) & (
        log.rows["item_id"] == event["item_id"]
    )
    row = np.flatnonzero(same.to_numpy())
    queries = log.queries_at(row)
    items = log.items(log.item[row], queries.time)
    features = Features.join(*row_features(queries, items, {}))
    lists = [
        queries.recent("watch"),
        queries.recent("liked"),
        items.engaged("watch"),
        queries.searches,
    ]
    return dict(zip(features.names, features.values[0], strict=True)), [
        x.to_series().to_list() for x in lists
    ]


@settings(max_examples=10)
@given(seed=st.integers(0, 3), row=st.integers(300, 700))
def test_own_feedback_own_page_and_later_events_change_no_feature(tables, log_of, seed, row):
    events, items, users = tables(seed)
    event = events.drop_nulls("item_id").row(row, named=True)
    page = events.filter(request_id=event["request_id"])["timestamp"].min()
    later = pl.col("timestamp") >= page
    flipped = events.with_columns(
        pl.when(later).then(1 - pl.col(name).clip(0, 1)).otherwise(name).alias(name)
        for name in FEEDBACK
    )
    shortened = events.filter(~later | (pl.col("request_id") == event["request_id"]))
    before = seen_by(log_of(events, items, users), event)
    for changed in (flipped, shortened):
        np.testing.assert_equal(seen_by(log_of(changed, items, users), event), before)


def test_earlier_feedback_does_change_features(tables, log_of):
    events, items, users = tables(0)
    event = events.filter(user_id="u0").row(-1, named=True)
    silent = events.with_columns(click=0.0)
    assert seen_by(log_of(events, items, users), event)[0]["user_watch_count"] == 8
    assert seen_by(log_of(silent, items, users), event)[0]["user_watch_count"] == 0


def test_a_late_like_enters_history_only_when_it_happens(tables, log_of):
    events, items, users = tables(0)
    first = events.filter(pl.col("like") > 0).sort("like__at").row(0, named=True)
    log = log_of(events, items, users)
    user, liked = (
        log.users.ids.index([first["user_id"]] * 2),
        pl.Series([first["like__at"]]).dt.epoch()[0],
    )
    assert first["like__at"] > first["timestamp"]
    assert log.queries(user, np.array([liked, liked + 1])).recent("liked").lengths.tolist() == [
        0,
        1,
    ]


def test_attributes_are_joined_as_of_the_event(tables, log_of):
    events, items, users = tables(0)
    log, start = log_of(events, items, users), items["valid_from"].dt.epoch()[0]
    times = start + np.array([-DAY, DAY, 3 * DAY])
    found = log.items(log.catalog.ids.index(["000"] * 3), times)
    assert log.catalog.channels.take(found.row).to_series().to_list() == [["c0"], ["c0"], ["c1"]]


def test_channel_count_and_recency_match_a_count_by_hand(tables, log_of):
    events, items, users = tables(1)
    event = events.filter(user_id="u0", item_id="005").row(-1, named=True)
    page = events.filter(request_id=event["request_id"])["timestamp"].min()
    watches = events.filter(pl.col("timestamp") < page, user_id="u0", click=1).tail(8)
    kin = watches.join(items.filter(channel_id="c1"), on="item_id", how="semi")
    features, _ = seen_by(log_of(events, items, users), event)
    assert features["channel_watch_count"] == len(kin) > 0
    assert features["channel_watch_recency"] == (page - kin["timestamp"].max()).total_seconds()


def test_a_stray_event_years_later_does_not_erase_popularity(tables, log_of):
    events, items, users = tables(0)
    stray = events.tail(1).with_columns(
        pl.selectors.datetime() + timedelta(days=3_000), request_id=pl.lit("x")
    )
    logs = log_of(events, items, users), log_of(pl.concat([events, stray]), items, users)
    traffic = [log.snapshot(log.end).traffic[0] for log in logs]
    assert traffic[1] == pytest.approx(traffic[0], rel=0.25)
    assert watermark(logs[1].time) == logs[1].time[-LAG]


@given(st.lists(st.integers(0, 200), min_size=1, max_size=6), st.integers(1, 40))
def test_a_sampled_list_is_distinct_in_range_and_holds_its_newest_entry(lengths, most):
    end = np.cumsum(lengths)
    positions, owner = entries(end - lengths, end, most)
    for row, length in enumerate(lengths):
        own = positions[owner == row]
        assert len(set(own)) == min(length, most)
        assert not length or (own.min() >= end[row] - length and own.max() == end[row] - 1)
