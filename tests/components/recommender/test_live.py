"""The Python interface, with its rules, and the inbox laid over Feast's rows."""

import gc
import shutil
import weakref
from collections import Counter

import numpy as np
import polars as pl
import pytest

from watchnext import Recommender
from watchnext.components.data.feedback import stage_all
from watchnext.components.data.inbox import Inbox
from watchnext.components.data.ingest import commit
from watchnext.components.data.lake import Lake
from watchnext.components.recommender import binding
from watchnext.components.recommender.api import open_bundle
from watchnext.components.recommender.asks import RecommendAsk
from watchnext.components.recommender.batch import recommend_users
from watchnext.components.recommender.overlay import changed_user
from watchnext.components.recommender.refresh import refresh_features
from watchnext.core.errors import DataError
from watchnext.core.workspace import Workspace
from watchnext.features.clock import DAY, SECOND, to_datetime
from watchnext.features.store import Store


@pytest.fixture
def workspace(trained, tmp_path):
    return Workspace.open(shutil.copytree(trained.root, tmp_path / "copy"))


@pytest.fixture(scope="module")
def model(trained):
    return Recommender.open(trained.root)


@pytest.fixture(scope="module")
def catalogue(trained):
    return Lake(trained).items()


def ids(videos):
    return [video.item_id for video in videos]


def with_settings(workspace, *overrides):
    changed = Workspace.open(workspace.root, overrides)
    return Recommender(open_bundle(changed)[1], changed, "1")


def test_batch_lists_are_the_lists_of_single_calls(model):
    users = ["u1", "u2", "stranger"]
    lists = recommend_users(model, users, 20)
    for user in users:
        assert lists.filter(user_id=user)["item_id"].to_list() == ids(model.recommend(user, 20))


def test_a_list_is_as_long_as_the_videos_that_qualify(model, trained, catalogue):
    watched = {*Lake(trained).events().filter(user_id="u161", click=1)["item_id"]}
    out = catalogue.filter(pl.col("published_at") < to_datetime(model.binding.end))
    everything = model.recommend("u161", 1000, exclude=["v1"])
    assert watched and {*ids(everything)} == {*out["item_id"]} - watched - {"v1"}
    assert sorted(everything, key=lambda video: -video.score) == everything
    repeats = with_settings(trained, "serving.rules.hide_watched=false").recommend("u161", 1000)
    assert watched & {*ids(repeats)}


def test_a_filter_keeps_exactly_the_videos_that_match(model, catalogue):
    wanted = {"tags": ["gaming", "travel"], "duration_seconds": {"min": 100, "max": 400}}
    expected = catalogue.filter(
        pl.col("tags").list.contains("gaming") | pl.col("tags").list.contains("travel"),
        pl.col("duration_seconds").is_between(100, 400),
    )
    found = ids(model.recommend(k=1000, filter=wanted, timestamp="2026-01-01"))
    assert len(found) > 10 and {*found} == {*expected["item_id"]}
    with pytest.raises(DataError, match="They have: .*channel_id"):
        model.recommend(filter={"channel": "c1"})


def test_no_video_comes_before_it_is_published(model, catalogue):
    moment = to_datetime(model.binding.end - 3 * DAY)
    early = catalogue.filter(pl.col("published_at") <= moment)["item_id"]
    assert len(early) < len(catalogue)
    assert {*ids(model.recommend(k=1000, timestamp=moment))} == {*early}


def test_the_channel_cap_applies_to_single_and_batch_lists(trained, catalogue):
    model, channel = with_settings(trained, "serving.rules.per_channel=1"), {}
    channel.update(catalogue.select("item_id", "channel_id").rows())
    lists = recommend_users(model, [f"u{n}" for n in range(30)], 10)
    for listed in [*lists.group_by("user_id").agg("item_id")["item_id"], ids(model.recommend())]:
        assert sorted(Counter(map(channel.get, listed)).values()) == [1] * 10


def test_a_visitors_history_shapes_the_list_and_is_left_out_of_it(model, catalogue):
    gaming = catalogue.filter(pl.col("tags").list.contains("gaming"))["item_id"].to_list()
    history = gaming[-8:]
    plain, shaped = ids(model.recommend(k=20)), ids(model.recommend(k=20, history=history))
    assert not {*history} & {*shaped}
    assert len({*shaped} & {*gaming}) > len({*plain} & {*gaming} - {*history})


def test_later_pages_repeat_nothing(workspace):
    model, token, seen = Recommender.open(workspace.root), None, []
    for _ in range(3):
        page = ids(model.recommend("u1", page_token=token))
        token, seen = RecommendAsk(page_token=token).next_page_token(page), seen + page
    assert len({*seen}) == 30
    impressions = [{"user_id": "u1", "item_id": item, "click": 0.0} for item in seen[:10]]
    Inbox(workspace).add_events([x | {"timestamp": model.binding.end} for x in impressions])
    assert not {*seen[:10]} & {*ids(model.recommend("u1"))}


def test_the_overlay_gives_the_rows_that_an_ingest_then_does(workspace):
    model, inbox = Recommender.open(workspace.root), Inbox(workspace)
    start, rng = model.binding.end, np.random.default_rng(0)
    pieces = [{}, {"click": 1.0}, {"watch_seconds": 9.0}, {"watch_seconds": 40.0}, {"like": 1.0}]
    events = [
        {"user_id": user, "item_id": item, "request_id": "r", **piece}
        | {"timestamp": start + (100 * n + step) * SECOND}
        for user in ("u1", "newcomer")
        for n, item in enumerate(["v1", "v2", "unlisted"])
        for step, piece in enumerate(pieces[: 1 + 2 * n])
    ] + [{"user_id": "u1", "query": "red pandas", "timestamp": start + SECOND}]
    for place in [*rng.permutation(len(events)), 0, 3]:
        inbox.add_events([events[place]])
        model.refresh()
    users = {
        user: changed_user(Store(workspace.feast).read_user(user), inbox.changes_of(user, 0), 0)
        for user in ("u1", "newcomer")
    }
    live = model.binding.changed.sort("item_id")

    commit(workspace, stage_all(workspace))
    refresh_features(workspace)

    def entries(row):
        signals = zip(
            *(row[f"signal_{n}"] for n in ("kinds", "item_ids", "times", "amounts")), strict=True
        )
        return (
            list(row["watched_item_ids"]),
            list(row["watched_at"]),
            sorted(row["search_tokens"]),
            sorted((k, i, t, 0 if k == "impression" else a) for k, i, t, a in signals),
        )

    for user, overlaid in users.items():
        stored = Store(workspace.feast).read_user(user)
        assert entries(overlaid) == entries(stored)
        assert entries(changed_user(stored, inbox.changes_of(user, 0), 0)) == entries(stored)
    stored = pl.read_parquet(Store(workspace.feast).items_file).join(live, on="item_id", how="semi")
    exact = pl.selectors.ends_with("_count", "watch_seconds_amount", "first_seen")
    assert len(live) == 3
    assert live.select(exact).to_numpy() == pytest.approx(stored.select(exact).to_numpy())
    assert live["liked_by"].list.sort().to_list() == stored["liked_by"].list.sort().to_list()


@pytest.mark.parametrize("large", [False, True])
def test_an_upload_and_its_watchers_reach_other_users_lists(workspace, monkeypatch, large):
    monkeypatch.setattr(binding, "LARGE_CATALOGUE", 1 if large else 10**9)
    monkeypatch.setattr(binding, "REBUILD_SHARE", 1e-9)
    model, inbox = Recommender.open(workspace.root), Inbox(workspace)
    first, moment = model.binding, "2030-01-01"

    def upload(model):
        found = model.recommend("u1", 1000, timestamp=moment)
        return next(video for video in found if video.item_id == "upload")

    inbox.add_items([{"item_id": "upload", "channel_id": "c1", "tags": ["gaming", "novel"]}])
    unseen = upload(model)
    assert "fresh" in unseen.sources
    assert ids(model.recommend(filter={"tags": "novel"})) == ["upload"]
    assert (model.binding is first) == large
    inbox.add_events(
        [{"user_id": f"u{n}", "item_id": "upload", "click": 1.0, "like": 1.0} for n in range(2, 40)]
    )
    assert upload(model).predictions["like"] > unseen.predictions["like"]
    if large:  # Changes in place must be what a new binding would give, bar the traffic.
        rebuilt = upload(Recommender.open(workspace.root))
        assert upload(model).predictions == pytest.approx(rebuilt.predictions, rel=0.15)


def test_a_workspace_with_no_data_serves_what_is_posted(workspace):
    shutil.rmtree(workspace.feast)
    model = Recommender(None, workspace, None)
    model.warm()
    assert model.recommend("u1") == []
    watches = [("a", "rare"), ("a", "hit"), ("b", "hit")]
    Inbox(workspace).add_events([{"user_id": user, "item_id": item} for user, item in watches])
    assert (ids(model.recommend("c")), ids(model.recommend("b"))) == (["hit", "rare"], ["rare"])


def test_a_replaced_model_is_freed_without_the_collector_which_the_service_freezes(trained):
    model = Recommender.open(trained.root)
    model.recommend("u1", filter={"tags": "gaming"})
    parts = [model.binding, model.binding.funnel.items.catalog, model.model.ranker.item.weight]
    references = list(map(weakref.ref, parts))
    gc.disable()
    try:
        del model, parts
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()
