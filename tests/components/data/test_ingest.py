import os
from datetime import timedelta

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from watchnext.components.data.ingest import stage
from watchnext.components.data.lake import Lake
from watchnext.components.data.requests import read_pairs
from watchnext.components.recommender.refresh import refresh_features
from watchnext.core.errors import DataError, SettingsError
from watchnext.core.workspace import Workspace
from watchnext.features.store import Store


def reopened(lake, *overrides):
    return Workspace.open(lake.workspace.root, overrides)


@settings(max_examples=10)
@given(st.lists(st.lists(st.integers(0, 59), min_size=1), max_size=3), st.randoms())
def test_any_split_order_or_repeat_gives_the_same_lake(
    lake_of, make_log, write, add, parts, random
):
    log = make_log(30).with_row_index("request_id")
    late = log.with_columns(pl.col("timestamp") + timedelta(hours=20), like=pl.col("click"))
    rows = pl.concat([log, late])
    whole = lake_of(rows)
    parts.append(sorted(set(range(60)).difference(*parts)) or [0])
    random.shuffle(parts)
    split = lake_of(rows, ingest=False)
    for part in parts:
        write(split.workspace.root / "events.csv", rows[part])
        add(split.workspace)
    assert_frame_equal(split.events(), whole.events())
    assert split.fingerprint() == whole.fingerprint()


def test_features_refreshed_batch_by_batch_equal_those_of_the_whole_log(
    lake_of, make_log, write, add
):
    def online(lake):
        store = Store(lake.workspace.feast)
        return [store.read_user(user) for user in sorted(set(log["user_id"]))]

    log = make_log().sample(fraction=1, shuffle=True, seed=0)
    whole, split = lake_of(log), lake_of(log, ingest=False)
    refresh_features(whole.workspace)
    for part in (log[25:], make_log(seed=1), log[:35]):
        write(split.workspace.root / "events.csv", part)
        add(split.workspace)
        refresh_features(split.workspace)
    assert online(split) != online(whole)
    split.undo(2)
    refresh_features(split.workspace)
    assert online(split) == online(whole)


def test_overlapping_exports_count_once_and_share_their_days(lake_of, make_log, write, add):
    log = make_log(days=10)
    lake = lake_of(log[:50])
    before = lake.fingerprint()
    assert add(lake.workspace) is None
    assert add(lake.workspace, write(lake.workspace.root / "copy.parquet", log[9:30])) is None
    write(lake.workspace.root / "events.csv", log)
    batch = add(lake.workspace)
    assert (batch.number, batch.events, batch.repeated) == (2, 10, 50)
    assert lake.events().height == 60
    assert len(list(lake.root.glob("events/day=*/*"))) <= 11
    assert lake.fingerprint() != before


def test_a_late_event_lands_in_its_day(lake_of, make_log, write, add):
    lake, late = lake_of(make_log(first_day=5)), make_log(1, days=1)
    add(lake.workspace, write(lake.workspace.root / "late.csv", late))
    day = pl.read_parquet(lake.root / "events/day=2024-03-11/*.parquet")
    assert day["timestamp"].to_list() == late["timestamp"].to_list()


def test_years_of_sparse_days_share_monthly_files_and_still_count_once(
    lake_of, make_log, write, add
):
    log = make_log(900, days=700)
    lake = lake_of(log)
    assert len(list(lake.root.glob("events/month=*/*"))) == 24
    assert add(lake.workspace, write(lake.workspace.root / "part.csv", log[400:410])) is None


def test_a_file_rewritten_at_the_same_size_and_time_is_read_again(lake_of, add):
    lake = lake_of("user_id,item_id,timestamp\na,1,1700000000\n")
    path = lake.workspace.root / "events.csv"
    status = path.stat()
    path.write_text(path.read_text().replace("a,1", "b,1"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    add(lake.workspace)
    assert lake.events()["user_id"].to_list() == ["a", "b"]


def test_bad_rows_go_to_a_file_with_source_line_and_reason(lake_of):
    good = "".join(f"a,{item},1700000000,1,\n" for item in range(9))
    lake = lake_of(
        "Export\nuser_id,item_id,timestamp,click,note\n"
        'a,x,1700000000,0,"two\nlines"\n\n'
        "a,x,yesterday,1,\n,x,1700000000,1,\na,x,1700000000,maybe,\n"
        "a,x,2999-01-01,1,\na,x,1700000000,1,,extra\na,x,0,1,\n" + good
    )
    rejected = pl.read_csv(lake.folder(1) / "rejected.csv")
    assert (lake.batches()[0].rejected, lake.events().height) == (6, 10)
    assert set(rejected["source"]) == {str(lake.workspace.root / "events.csv")}
    causes = ["'yesterday'", "user_id is empty", "'maybe'", "future", "more than 5 fields", "'0'"]
    assert rejected["line"].to_list() == [6, 7, 8, 9, 10, 11]
    assert all(cause in reason for cause, reason in zip(causes, rejected["reason"], strict=True))


def test_a_broken_json_line_is_one_bad_row(lake_of, make_log):
    lake = lake_of(make_log().write_ndjson() + '\n{"user_id": "a", "ite', suffix="jsonl")
    assert lake.events().height == 60
    assert pl.read_csv(lake.folder(1) / "rejected.csv")["line"].to_list() == [62]


def test_an_event_type_that_is_new_is_reported_rather_than_dropped(lake_of, write, add):
    header = "user_id,item_id,timestamp,event_type\n"
    lake = lake_of(header + "a,1,1700000000,play\n")
    assert add(
        lake.workspace, write(lake.workspace.root / "b.csv", header + "a,1,1700000001,tip\n")
    )
    assert "'tip' is not in" in (lake.folder(2) / "rejected.csv").read_text()


def test_a_named_file_may_use_the_mapped_or_the_standard_names(lake_of, make_log, write, add):
    def theirs(log):
        log = log.with_columns(pl.col("watch_seconds") * 1000, pl.col("position") - 1)
        return log.rename({"item_id": "video", "watch_seconds": "play_ms", "position": "slot"})

    log = make_log()
    lake = lake_of(theirs(log[:20]))
    add(lake.workspace, write(lake.workspace.root / "a.csv", theirs(log[20:40])))
    add(lake.workspace, write(lake.workspace.root / "b.csv", log[40:]))
    assert_frame_equal(lake.events(), lake_of(log).events())


def test_a_file_with_no_click_column_is_of_watches(lake_of, make_log, write, add):
    lake = lake_of(make_log())
    watches = make_log(3, first_day=9).select("user_id", "item_id", "timestamp")
    add(lake.workspace, write(lake.workspace.root / "watches.csv", watches))
    assert lake.events().tail(3).select("click", "like").rows() == [(1, None)] * 3


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("objectives.share.kind=binary", "objectives.share: the events have no values"),
        ("data.events.columns.region=cuntry", "no column cuntry"),
    ],
)
def test_settings_that_name_a_missing_column_are_refused(override, message, lake_of, make_log):
    lake = lake_of(make_log())
    with pytest.raises(SettingsError, match=message):
        stage(reopened(lake, override))


def test_a_column_mapped_later_is_read_from_the_same_file(lake_of, make_log, add):
    lake = lake_of(make_log().with_columns(tipped=pl.col("like")))
    add(reopened(lake, "objectives.tipped.kind=binary"))
    assert lake.events()["tipped"].to_list() == make_log()["like"].to_list()


def test_a_changed_time_zone_never_brings_a_log_in_twice(lake_of, make_log, write, add, caplog):
    log = make_log().with_columns(pl.col("timestamp").dt.replace_time_zone(None))
    lake = lake_of(log[:50])
    workspace = reopened(lake, "data.events.time_zone=Asia/Tokyo")
    assert add(workspace) is None
    assert "--undo 1" in caplog.text
    write(workspace.root / "events.csv", log)
    with pytest.raises(SettingsError, match="Take out batch 1"):
        add(workspace)
    lake.undo(1)
    add(workspace)
    assert lake.events().height == 60


def test_served_lists_and_their_feedback_merge_into_a_log_of_watches(lake_of, make_log, add):
    log = make_log(5).select("user_id", "item_id", "timestamp")
    lake, now = lake_of(log), log["timestamp"].max() + timedelta(days=1)
    page = {"user_id": "new", "request_id": "r"}
    served = pl.DataFrame({**page, "item_id": ["1", "2"], "position": [1, 2], "click": 0})
    piece = pl.DataFrame({**page, "item_id": ["2"], "click": 1, "like": True})
    later = now + timedelta(days=2)
    add(lake.workspace, live_events=piece.with_columns(timestamp=later), cursor={"row": 1})
    add(lake.workspace, live_events=served.with_columns(timestamp=now), cursor={"row": 3})
    events = lake.events().select("timestamp", "position", "click", "like__at")
    assert events.tail(2).rows() == [(now, 1, 0, None), (now, 2, 1, later)]
    assert events.head(5)["click"].to_list() == [1] * 5
    assert lake.cursor() == {"row": 3}


def test_a_changed_item_holds_only_from_the_end_of_the_log(lake_of, make_log, write, add):
    lake = lake_of(make_log(), "item_id,title,tags\n1,One,a\n2,Two,b\n")
    root, first_end = lake.workspace.root, lake.end()
    write(root / "items.csv", "item_id,title,tags\n1,One,a\n2,Deux,\n")
    assert add(lake.workspace, write(root / "later.csv", make_log(first_day=4))).items == 1
    add(lake.workspace, None, write(root / "gone.csv", "item_id,available\n1,no\n2,yes\n"))
    tick = timedelta(microseconds=1)
    assert lake.items().rows() == [
        ("1", first_end, "One", ["a"], None),
        ("1", lake.end(), "One", ["a"], False),
        ("2", first_end, "Two", ["b"], None),
        ("2", lake.end(), "Deux", None, None),
        ("2", lake.end() + tick, "Deux", None, True),
    ]
    assert lake.events()["item_id"].n_unique() == 8
    assert add(lake.workspace) is None


def test_a_live_item_holds_from_its_own_time_and_keeps_what_it_omits(lake_of, make_log, add):
    lake = lake_of(make_log(), "item_id,title,year\n1,One,1999\n")
    times = [lake.end() + timedelta(days=days) for days in (1, 2)]
    live = pl.DataFrame(
        {"item_id": "1", "valid_from": times, "title": ["Un", None], "year": [None, 2000]}
    )
    add(lake.workspace, live_items=live)
    assert lake.items().rows()[1:] == [("1", times[0], "Un", 1999), ("1", times[1], "Un", 2000)]


def test_a_dated_catalogue_exported_again_adds_only_its_new_rows(lake_of, make_log, write, add):
    items = "item_id,valid_from,views\n1,2024-01-01,5\n1,2024-01-02,5\n1,2024-01-03,9\n"
    lake = lake_of(make_log(), items)
    write(lake.workspace.root / "items.csv", items + "1,2024-01-04,12\n")
    add(lake.workspace)
    assert lake.items()["views"].to_list() == [5, 9, 12]


def test_a_catalogue_can_arrive_after_init(lake_of, make_log, write, add):
    lake = lake_of(make_log())
    add(lake.workspace, None, write(lake.workspace.root / "v.csv", "video_id,genre\n1,a|b\n"))
    assert lake.items()["tags"].to_list() == [["a", "b"]]


def test_an_attribute_taken_out_of_the_settings_leaves_the_features(lake_of, make_log):
    lake = lake_of(make_log(), "item_id,buzz,language\n1,7,en\n")
    assert Lake(reopened(lake, "data.items.numeric=[]")).items().columns[2:] == ["language"]


@pytest.mark.parametrize(
    ("items", "message"),
    [("item_id,available\n1,0\n", "No item"), ("item_id,embedding\n2,1 2 3\n", "lengths")],
)
def test_an_unusable_catalogue_is_refused(items, message, lake_of, make_log, write):
    lake = lake_of(make_log(), "item_id,embedding\n1,1 2\n")
    with pytest.raises(DataError, match=message):
        stage(lake.workspace, items=write(lake.workspace.root / "new.csv", items))


def test_pairs_keep_their_order_and_lose_their_feedback(lake_of, make_log, write):
    workspace = lake_of(make_log().rename({"item_id": "video"}), ingest=False).workspace
    text = "user_id,video,position,click,device\nb,2,0,?,tv\n007,1,1,1,\nb,2,0,?,tv\n"
    assert read_pairs(workspace, write(workspace.root / "p.csv", text)).rows() == [
        ("b", "2", "tv"), ("007", "1", None), ("b", "2", "tv"),
    ]  # fmt: skip
    with pytest.raises(DataError, match="line 3: item_id is empty"):
        read_pairs(workspace, write(workspace.root / "p.csv", "user_id,item_id\na,1\nb,\n"))
