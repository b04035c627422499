"""Rows built by partition against rows built from the whole log."""

import sqlite3
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from watchnext.components.data.infer import init_workspace
from watchnext.components.data.ingest import commit, stage
from watchnext.components.data.lake import Lake
from watchnext.components.recommender.partitions import partitioned_rows, stored_rows
from watchnext.components.recommender.refresh import load_log, refresh_features
from watchnext.core.errors import StoreError
from watchnext.features import exposure
from watchnext.features.offline import OfflineRows
from watchnext.features.rows import item_rows, user_rows
from watchnext.features.store import Store

START, ROWS = datetime(2024, 3, 1, tzinfo=UTC), 900


def events_of(seed):
    """Few moments and ids, so that ties, repeats and a user named as an item all occur."""
    random = np.random.default_rng(seed)
    hours, click = random.integers(0, 120, ROWS), random.random(ROWS) < 0.4
    rows = pl.DataFrame(
        {
            "user_id": random.integers(0, 25, ROWS).astype(str),
            "item_id": (random.zipf(1.4, ROWS) % 30).astype(str),
            "timestamp": [START + timedelta(hours=int(hour)) for hour in hours],
            "request_id": (hours // 30).astype(str),
            "position": random.integers(1, 5, ROWS),
            "device": pl.Series(["tv", "phone", None]).gather(random.integers(0, 3, ROWS)),
            "context_item_id": random.integers(25, 35, ROWS).astype(str),
            "click": click.astype(int),
            "watch_seconds": click * random.integers(1, 90, ROWS),
            "like": (click & (random.random(ROWS) < 0.3)).astype(int),
        }
    )
    late = START + timedelta(days=9)
    searches = pl.DataFrame({"user_id": ["3", "seeker"], "timestamp": late, "query": "red pandas"})
    return pl.concat([rows, searches], how="diagonal")


def workspace_of(folder, events):
    events.write_parquet(folder / "events.parquet")
    items = pl.DataFrame({"item_id": [*map(str, range(5, 28)), "unseen"]})
    items.with_columns(channel_id=pl.col("item_id").str.head(1)).write_parquet(folder / "i.parquet")
    users = pl.DataFrame({"user_id": ["1", "20", "silent"], "age": [30, None, 51]})
    users.write_parquet(folder / "u.parquet")
    files = (folder / f"{name}.parquet" for name in ("events", "i", "u"))
    workspace = init_workspace(folder, *files).workspace
    commit(workspace, stage(workspace))
    items.with_columns(channel_id=pl.lit("moved")).head(3).write_parquet(folder / "i.parquet")
    commit(workspace, stage(workspace))
    return workspace


def cut_into(workspace, count):
    rows = -(-stored_rows(Lake(workspace)) // count)
    chosen = workspace.settings.with_overrides([f"compute.partition_rows={rows}"])
    return replace(workspace, settings=chosen)


SHAPES = {
    "impressions": lambda events: events,
    "no slots": lambda events: events.drop("position", "device", "request_id"),
    "watches": lambda events: events.select("user_id", "item_id", "timestamp").drop_nulls(),
    "one user": lambda events: events.with_columns(user_id=pl.lit("1")),
}


@settings(max_examples=8)
@given(st.integers(0, 99), st.integers(1, 9), st.sampled_from(list(SHAPES)))
@example(0, 7, "impressions")
@example(1, 3, "no slots")
@example(2, 4, "watches")
@example(3, 5, "one user")
def test_any_number_of_partitions_gives_the_rows_of_the_whole_log(
    tmp_path_factory, seed, count, shape
):
    workspace = workspace_of(tmp_path_factory.mktemp("log"), SHAPES[shape](events_of(seed)))
    lake = Lake(cut_into(workspace, count))
    with patch.multiple(exposure, FIRST_ROWS=20, FIT_ROWS=70):
        log = load_log(workspace)
        with partitioned_rows(lake, stored_rows(lake)) as (users, items, layout):
            assert len(users) == count
            assert_frame_equal(pl.concat(users).collect(), user_rows(log), check_exact=True)
    assert_frame_equal(items, item_rows(log)[0], check_exact=True)
    assert layout == item_rows(log)[1]
    assert not any(workspace.state.rglob("*.arrow"))


@pytest.mark.parametrize("count", [1, 4])
def test_a_refresh_writes_what_changed_and_removes_who_is_gone(tmp_path, count):
    workspace = workspace_of(tmp_path, events_of(0))
    store, newcomers = Store(workspace.feast), ["!first", "15b", "~last"]
    refresh_features(cut_into(workspace, 3))
    before = pl.read_parquet(store.users_file)
    late = {"user_id": newcomers, "timestamp": START + timedelta(days=10), "query": "otters"}
    commit(workspace, stage(workspace, live_events=pl.DataFrame(late)))
    assert refresh_features(cut_into(workspace, count)) == 3
    assert [store.read_user(user)["search_tokens"] for user in newcomers] == [["otters"]] * 3
    Lake(workspace).undo(3)
    refresh_features(cut_into(workspace, count))
    assert [store.read_user(user) for user in newcomers] == [{}] * 3
    assert_frame_equal(pl.read_parquet(store.users_file), before)


def test_a_failed_refresh_or_a_renamed_export_costs_no_history_and_leaves_no_strays(tmp_path):
    workspace = workspace_of(tmp_path, events_of(0))
    store = Store(workspace.feast)
    refresh_features(workspace)
    history = set(store.shared.glob("offline/*/*"))
    assert refresh_features(workspace.with_overrides(["data.items.path=renamed.parquet"])) == 0

    def interrupted(user):
        row = {"user_id": [user], "timestamp": START + timedelta(days=10), "query": "otters"}
        batch = commit(workspace, stage(workspace, live_events=pl.DataFrame(row)))
        full = sqlite3.OperationalError("database or disk is full")
        with (
            patch.object(OfflineRows, "prune", side_effect=full),
            pytest.raises(StoreError, match="make room"),
        ):
            refresh_features(workspace)
        assert store.read_user(user)
        return batch.number

    interrupted("kept")
    (half := store.shared / ".users.parquet.0.tmp").touch()
    refresh_features(workspace)
    assert history < set(store.shared.glob("offline/*/*"))
    assert not half.exists()
    Lake(workspace).undo(interrupted("undone"))
    refresh_features(workspace)
    assert store.read_user("kept")
    assert store.read_user("undone") == {}
