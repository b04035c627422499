"""Features through S3, PostgreSQL and Redis, against those of one machine."""

from pathlib import Path

import pandas as pd
import polars as pl
import pytest
from feast import FeatureStore
from polars.testing import assert_frame_equal

from watchnext.components.data.ingest import commit, stage
from watchnext.components.data.lake import Lake
from watchnext.components.recommender.forget import forget
from watchnext.components.recommender.refresh import refresh_features
from watchnext.core.errors import StoreError
from watchnext.features.redis_store import RedisRows
from watchnext.features.store import Snapshot, Store


def ingest(workspace, *paths):
    commit(workspace, stage(workspace, *paths))
    return refresh_features(workspace)


def online(workspace, users):
    store = Store.of(workspace)
    return [store.read_user(user) for user in users]


@pytest.fixture(scope="module")
def users(exports):
    return pl.read_parquet(exports[0])["user_id"].unique(maintain_order=True).to_list()


def test_features_equal_those_of_one_machine_through_ingest_undo_and_forget(
    new_site, exports, users, tmp_path
):
    site, alone = new_site(), new_site(stores={}).machine()
    later = pl.read_parquet(exports[0]).tail(500).drop("request_id")
    later = later.with_columns(pl.col("timestamp") + pl.duration(days=1))
    later.write_parquet(tmp_path / "later.parquet")
    steps = [
        ingest,
        lambda workspace: ingest(workspace, tmp_path / "later.parquet"),
        # Rows go back to earlier times here, which Feast's own Redis writer would skip.
        lambda workspace: Lake(workspace).undo(2) and refresh_features(workspace),
        lambda workspace: forget(workspace, users[0]).lake_rows,
    ]
    for step in steps:
        assert step(site.machine()) == step(alone) > 0
        shared, embedded = Store.of(reader := site.machine()), Store.of(alone)
        assert refresh_features(reader) == 0
        assert online(reader, users) == (rows := online(alone, users))
        assert_frame_equal(shared.read_users(users), embedded.read_users(users))
        assert_frame_equal(*(Snapshot.read(store.items_file).rows for store in (shared, embedded)))
    assert not rows[0] and sum(bool(row["watched_item_ids"]) for row in rows[1:]) > 100


def test_feast_itself_opens_the_shared_stores_from_the_repository(new_site, users, monkeypatch):
    site = new_site()
    workspace, alone = site.machine(), new_site(stores={}).machine()
    ingest(workspace), ingest(alone)
    # Feast fills variables in as they are, so they must be fit for a URL.
    monkeypatch.setenv("DATABASE_PASSWORD", "pg%40hush%2F7Qx%253")
    monkeypatch.setenv("REDIS_PASSWORD", "redis%2Chush%3D4Kd%239")
    asked = {"user_id": users[1], "item_id": "v1", "reference_time": pd.Timestamp.now("UTC")}
    names = ["user_history:watched_item_ids", "item_activity:channel_id", "item_at_time:item_age"]
    shared, embedded = (
        FeatureStore(str(each.feast)).get_online_features(names, [asked]).to_dict()
        for each in (workspace, alone)
    )
    assert shared == embedded and shared["channel_id"][0]
    assert [file.name for file in workspace.feast.iterdir()] == ["feature_store.yaml"]


def test_a_workspace_moves_to_shared_stores_by_a_copy_of_its_lake(new_site, users):
    alone, moved = new_site(stores={}).machine(), new_site().machine()
    ingest(alone)
    for file in filter(Path.is_file, alone.lake.rglob("*")):
        (moved.lake / file.relative_to(alone.lake).as_posix()).write_bytes(file.read_bytes())
    assert stage(moved) is None
    refresh_features(moved)
    assert online(moved, users) == online(alone, users)


def test_an_emptied_redis_is_noticed_and_the_next_ingest_fills_it(new_site, users, monkeypatch):
    workspace = new_site().machine()
    ingest(workspace)
    before, repository = online(workspace, users), Store.of(workspace).repository
    history = set(Store.of(workspace).shared.glob("offline/*/*"))
    repository.redis.flushdb()
    assert repository.stamp() is None
    refresh_features(workspace)
    assert repository.stamp() and online(workspace, users) == before
    assert history and history <= set(Store.of(workspace).shared.glob("offline/*/*"))

    repository.redis.flushdb()
    with monkeypatch.context() as patch:  # Once more, halfway through the refresh.
        patch.setattr(RedisRows, "delete", lambda *_: repository.redis.flushdb())
        with pytest.raises(StoreError, match="emptied"):
            refresh_features(workspace)
    assert repository.stamp() is None
    refresh_features(workspace)
    assert online(workspace, users) == before
