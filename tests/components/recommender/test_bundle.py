import json
import shutil

import pandas as pd
import polars as pl
import pytest

from watchnext import Recommender
from watchnext.components.recommender.batch import recommend_users, score_pairs
from watchnext.components.recommender.bundle import Bundle
from watchnext.components.recommender.refresh import load_log
from watchnext.components.training.tracking_store import TrackingStore
from watchnext.core.errors import ModelError


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained.bundle("1"), tmp_path / "bundle")


@pytest.mark.parametrize("name", ["shipped.safetensors", "manifest.json"])
def test_one_changed_byte_is_refused(folder, name):
    content = bytearray((folder / name).read_bytes())
    content[len(content) // 2] ^= 1
    (folder / name).write_bytes(content)
    with pytest.raises(ModelError, match=f"{name} is missing or damaged"):
        Bundle.open(folder).model()


def test_a_newer_format_is_refused_clearly(folder):
    (folder / "manifest.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ModelError, match="format 99"):
        Bundle.open(folder)


def test_batch_lists_are_full_unwatched_and_the_same_as_single_ones(trained):
    recommender, log = Recommender.open(trained.root), load_log(trained)
    users = [*log.users.ids.names[:40], "never seen"]
    lists = recommend_users(recommender, users, 10)
    assert lists["user_id"].unique(maintain_order=True).to_list() == users
    assert (
        lists.group_by("user_id").agg(pl.col("item_id").n_unique())["item_id"].to_list()
        == [10] * 41
    )
    assert lists.join(log.rows.filter(click=1), on=["user_id", "item_id"]).is_empty()
    for user in (users[0], users[-1]):
        alone = [found.item_id for found in recommender.recommend(user, 10)]
        assert alone == lists.filter(user_id=user)["item_id"].to_list()


def test_scoring_a_listed_pair_gives_its_score_in_the_list(trained):
    lists = recommend_users(Recommender.open(trained.root), ["u1", "u2"], 5).sample(
        fraction=1, shuffle=True, seed=0
    )
    asked = pl.concat(
        [lists.select("user_id", "item_id"), pl.DataFrame({"user_id": ["?"], "item_id": ["?"]})]
    )
    scores = score_pairs(Bundle.open(trained.bundle("1")).model(), load_log(trained, asked), asked)
    assert scores["score"][:-1].to_list() == pytest.approx(lists["score"].to_list(), rel=1e-3)
    assert scores["click"].is_between(0, 1).all() and (scores["like"] <= scores["click"]).all()


def test_mlflow_loads_and_queries_the_champion_and_holds_the_pictures(trained):
    import mlflow

    store = TrackingStore(trained)
    mlflow.set_tracking_uri(store.settings.tracking_uri)
    try:
        model = mlflow.pyfunc.load_model("models:/watchnext@champion")
        client = mlflow.MlflowClient()
        run = client.get_run(client.get_model_version("watchnext", "1").run_id)
        files = {file.path for file in client.list_artifacts(run.info.run_id)}
    finally:
        mlflow.set_tracking_uri(None)
    found = model.predict(pd.DataFrame({"user_id": ["u1"], "k": [3]}))
    assert (
        found["item_id"].tolist()
        == recommend_users(Recommender.open(trained.root), ["u1"], 3)["item_id"].to_list()
    )
    assert {
        "expert_use.png",
        "position_bias.png",
        "calibration.png",
        "loss_curves.png",
        "trade_off.png",
    } <= files
    assert run.data.params["ranker.experts"] == "4" and run.data.tags["data_fingerprint"]
    assert run.data.metrics["within/click.auc.low"] > 0.6
