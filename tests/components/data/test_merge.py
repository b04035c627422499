from datetime import UTC, datetime, timedelta

import polars as pl
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from watchnext.components.data.merge import merge_events

FEEDBACK = ["click", "watch_seconds"]
SCHEMA = {
    **dict.fromkeys(["user_id", "item_id", "request_id", "device"], pl.String),
    "timestamp": pl.Datetime("us", "UTC"),
    **dict.fromkeys(FEEDBACK, pl.Float32),
}


def at(seconds):
    return datetime(2024, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)


def merged(rows):
    return merge_events(pl.DataFrame(rows, schema=SCHEMA, orient="row"), FEEDBACK)


ROWS = st.lists(
    st.tuples(
        st.sampled_from("ab"),
        st.sampled_from("xy"),
        st.sampled_from([None, "r", "s"]),
        st.sampled_from([None, "tv", "web"]),
        st.integers(0, 2).map(at),
        st.sampled_from([None, 0, 1]),
        st.sampled_from([None, 5, 30]),
    ),
    max_size=25,
)


def test_pieces_make_one_impression_and_each_keeps_the_time_it_arrived():
    events = merged(
        [
            ("a", "x", "r", None, at(60), None, 45),
            ("a", "x", "r", "tv", at(0), 0, None),
            ("a", "x", "r", None, at(90), 1, 45),
            ("a", "x", "r", None, at(3), 1, 10),
        ]
    )
    assert events.rows() == [("a", "x", at(0), "r", "tv", 1, at(3), 45, at(60))]


def test_unknown_feedback_stays_unknown():
    events = merged([("a", "x", None, None, at(0), None, None)] * 2)
    assert events.select("click", "click__at").rows() == [(None, None)]


def test_an_event_id_drops_a_restamped_retry_but_not_another_event():
    rows = pl.DataFrame(
        {
            "event_id": ["1", "1", "1", None],
            "user_id": ["a", "a", "b", "a"],
            "item_id": "x",
            "timestamp": [at(0), at(5), at(6), at(7)],
        }
    )
    assert merge_events(rows, [])["timestamp"].to_list() == [at(0), at(6), at(7)]


@given(ROWS, st.randoms())
def test_order_and_repeats_do_not_matter(rows, random):
    again = rows + rows[::2]
    random.shuffle(again)
    assert_frame_equal(merged(again), merged(rows))


@given(ROWS)
def test_there_is_one_row_for_each_key(rows):
    keys = {(user, item, request or time) for user, item, request, _, time, *_ in rows}
    assert merged(rows).height == len(keys)


@given(ROWS, ROWS)
def test_feedback_merged_in_stages_equals_feedback_merged_at_once(first, second):
    staged = merge_events(pl.concat([merged(first), merged(second)]), FEEDBACK)
    assert_frame_equal(staged.drop("device"), merged(first + second).drop("device"))
