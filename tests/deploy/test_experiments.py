"""The workspace in docs/example, with two context columns: trained, served and retrained."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import yaml

from watchnext import Recommender
from watchnext.components.data.feedback import all_events, stage_all
from watchnext.components.data.ingest import commit, stage
from watchnext.components.data.lake import Lake
from watchnext.components.data.requests import read_pairs
from watchnext.components.data.served import ServedLog
from watchnext.components.experiments import release
from watchnext.components.experiments.check import check
from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.recommender.api import open_bundle
from watchnext.components.recommender.batch import score_pairs
from watchnext.components.recommender.refresh import load_log, refresh_features
from watchnext.components.simulation import World, WorldSettings
from watchnext.components.simulation.files import write_log
from watchnext.components.simulation.traffic import Traffic
from watchnext.components.training.candidate import build_candidate, latest_attempt
from watchnext.components.training.experiment import run_experiment
from watchnext.core.errors import DataError, PluginError, SettingsError
from watchnext.core.workspace import Workspace
from watchnext.features.clock import to_datetime
from watchnext.features.store import Store

EXAMPLE = Path(__file__).parents[2] / "docs" / "example"
CHANGES = {
    "features": {"context": {"network": "categorical", "price": "numeric"}},
    "retrieval": {"sources": {"network": 0}},
    "gates": {"max_latency_ms": 5_000},
}


def edit(workspace, **blocks):
    path = workspace.root / "watchnext.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | blocks, sort_keys=False))
    return Workspace.open(workspace.root)


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """On a slow network people stop early, and they pass over half of what is dear."""
    root = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("example") / "workspace")
    world = World(WorldSettings(users=500, videos=300, clickbait_share=0.2, seed=0))
    log = world.run(4)
    price, coin = np.random.default_rng(0).random((2, len(log.events)))
    slow = pl.col("request_id").str.len_bytes().add(pl.col("timestamp").dt.second()) % 2 == 0
    events = log.events.with_columns(
        pl.col("click", "watch_seconds", "like", "dismiss")
        * pl.Series((price < 0.7) | (coin < 0.4)),
        network=pl.when(slow).then(pl.lit("slow")).otherwise(pl.lit("wifi")),
        price=(10 * price).round(2),
    ).with_columns(pl.col("watch_seconds") * pl.when(slow).then(0.4).otherwise(1))
    write_log(
        SimpleNamespace(events=events, items=log.items, users=log.users), root / "logs", "csv"
    )
    workspace = edit(Workspace.open(root), **CHANGES)
    commit(workspace, stage(workspace))
    refresh_features(workspace)
    first = build_candidate(workspace, shipping=True)
    release.release(workspace, first.version)
    return SimpleNamespace(workspace=workspace, world=world, first=first, items=log.items)


@pytest.fixture
def workspace(example, tmp_path):
    return Workspace.open(shutil.copytree(example.workspace.root, tmp_path / "workspace"))


def ids(videos):
    return [video.item_id for video in videos]


def test_each_kind_of_plugin_and_the_expression_take_effect(example):
    model, first = Recommender.open(example.workspace.root), example.first
    assert {"plugin.length_fit", "plugin.channel_skips_today"} <= {
        *model.model.facts.shape.pair_features
    }
    checks = {check.name: check.outcome for check in first.report.checks}
    assert checks["features_differing"] == checks["no_channel_dominates"] == "passed"
    assert first.metrics["completed.auc.low"] > 0.6

    fan = Lake(example.workspace).events().filter(like=1)["user_id"].mode().min()
    assert any("new_from_liked_channels" in v.sources for v in model.recommend(fan, 100))
    long = {*example.items.filter(pl.col("duration_seconds") > 600)["item_id"]}
    on_tv, on_phone = ({*ids(model.recommend(fan, 200, device=d))} for d in ("tv", "phone"))
    assert len(on_phone) == 200 and on_tv & long and not on_phone & long
    assert not long & {*ids(model.similar(min(long), 100, device="phone"))}


def test_feast_gives_a_plugins_feature_as_training_has_it(example):
    workspace = example.workspace
    log, model = load_log(workspace), open_bundle(workspace)[1].model()
    user, item, now = log.user[-400::20], log.item[-400::20], np.full(20, log.end)
    rows = [
        {"user_id": log.users.ids.names[u], "item_id": log.catalog.ids.names[i]}
        | {"reference_time": to_datetime(log.end)}
        for u, i in zip(user, item, strict=True)
    ]
    for feature in model.own:
        name = feature.part.name
        found = Store.of(workspace).feast.get_online_features([f"plugin_{name}:{name}"], rows)
        trained = feature(log.queries(user, now), log.catalog, np.arange(20), item).values[:, 0]
        assert np.nanstd(trained) > 0
        np.testing.assert_allclose(np.array(found.to_dict()[name], float), trained, rtol=1e-5)


def test_context_moves_predictions_alike_in_a_request_and_in_a_file(example, tmp_path):
    workspace, videos = example.workspace, [f"v{n}" for n in range(20)]
    model = Recommender.open(workspace.root)

    def predicted(name, **context):
        found = {v.item_id: v.predictions for v in model.rank("u1", videos, context=context)}
        return np.array([found[video][name] for video in videos])

    assert predicted("click", price=9).mean() < 0.75 * predicted("click", price=2).mean()
    slow, wifi, unsaid = (
        predicted("watch_seconds", network=n).mean() for n in ("slow", "wifi", None)
    )
    assert slow < 0.8 * wifi and slow < unsaid < wifi

    prices = [2.0, 9.0] * 10
    asked = pl.DataFrame({"item_id": videos, "price": prices}).with_columns(
        user_id=pl.lit("u1"), network=pl.lit("slow")
    )
    asked.write_csv(tmp_path / "pairs.csv")
    pairs = read_pairs(workspace, tmp_path / "pairs.csv")
    scored = score_pairs(model.model, load_log(workspace, pairs), pairs)["click"]
    np.testing.assert_allclose(scored, predicted("click", price=prices, network="slow"), rtol=1e-3)
    for context in ({"prize": 1}, {"price": "low"}, {"price": [1, 2]}, {"price": 1e39}):
        with pytest.raises(DataError, match="context.pri"):
            model.recommend("u1", context=context)


def test_two_versions_of_a_plugin_serve_side_by_side_and_an_edit_changes_neither(workspace):
    before, record = Recommender.open(workspace.root), DeploymentRecord(workspace).read()
    served, rules = before.recommend("u1"), workspace.root / "plugins" / "rules.py"
    rules.write_text(
        "import watchnext\n"
        "@watchnext.hide\n"
        "def too_long_for_a_phone(pairs): return pairs['duration_seconds'] > 90\n"
        "@watchnext.rerank\n"
        "def shortest_first(pairs): return -pairs['duration_seconds']\n"
        "@watchnext.gate\n"
        "def never(review): return False, f'{review.champion.lists.height} places'\n"
    )
    made = run_experiment(
        Workspace.open(workspace.root), ["serving.rules.per_channel=10"], origin="1"
    )
    assert made.report.outcome == "rejected"
    assert re.search(r"[1-9]\d*0 places \(plug-in plugins/rules.py\)", made.report.summary())
    rules.write_text("raise RuntimeError")

    lengths = dict(Lake(workspace).items().select("item_id", "duration_seconds").rows())
    short = [lengths[v] for v in ids(Recommender.open(workspace.root, "2").recommend("nobody", 15))]
    assert len(short) == 15 and short == sorted(short) and max(short) <= 90
    assert before.recommend("u1") == Recommender.open(workspace.root).recommend("u1") == served
    assert DeploymentRecord(workspace).read() == record
    with pytest.raises(PluginError, match="plugins/rules.py, line 1: RuntimeError"):
        run_experiment(Workspace.open(workspace.root))


def test_from_refuses_a_change_that_needs_training(example):
    for change in (
        "ranker.experts=3",
        "plugins=[plugins.rules]",
        "objectives.completed.expression=click>0",
    ):
        with pytest.raises(SettingsError, match="keeps the networks of version 1"):
            run_experiment(example.workspace, [change], origin="1")


def test_train_refuses_to_rebuild_the_features_that_the_champion_serves_from(workspace):
    before = Store.of(workspace).origin()
    with pytest.raises(SettingsError, match="above the 100 that Feast holds"):
        run_experiment(workspace, ["features.history_length=200"])
    edited = edit(workspace, features=CHANGES["features"] | {"history_length": 5})
    with pytest.raises(SettingsError, match="the champion serves from that too"):
        run_experiment(edited)
    assert Store.of(workspace).origin() == before


def weights(**exponents):
    every = {"click": 1, "like": 0, "dismiss": 0, "completed": 0} | exponents
    return [f"objectives.{name}.weight={weight}" for name, weight in every.items()]


@pytest.fixture(scope="module")
def trial(example, running, tmp_path_factory):
    """Version 2 wants clicks and watch time. Version 3 wants likes, and has half the users."""
    root = shutil.copytree(example.workspace.root, tmp_path_factory.mktemp("trial") / "workspace")
    workspace = edit(Workspace.open(root), rollout={"steps": [0.5], "min_users": 1000})
    before = DeploymentRecord(workspace).read(), latest_attempt(workspace)
    run_experiment(workspace, weights(watch_seconds=0.3), origin="1")
    for_likes = [*weights(watch_seconds=-2, like=4), "serving.rules.per_channel=2"]
    run_experiment(workspace, for_likes, origin="1")
    assert (DeploymentRecord(workspace).read(), latest_attempt(workspace)) == before
    release.start(workspace, "2", force=True)
    release.promote(workspace)
    started = release.start(workspace, "3", force=True, metric="like")
    DeploymentRecord(workspace).write(started.but(salt="seeded"), "test", "test")
    with running(["watchnext", "serve"], root, workspace) as server:
        sent = pl.concat(log.events for log in Traffic(example.world, server.url).steps(1, hours=6))
        asked = {"user_id": "buyer", "timestamp": example.world.now.isoformat()}
        prices = {"v1": 1.5, "v2": None, "v3": 3.5}
        context = {"network": "slow", "price": [*prices.values()]}
        ranked = server.post("rank", **asked, item_ids=[*prices], context=context)
        listed = server.post("recommend", **asked, k=1, context={"network": "wifi", "price": 7})
        events = [
            {**asked, "request_id": reply["request_id"], "item_id": item["item_id"], "click": 1}
            for reply in (ranked, listed)
            for item in reply["items"]
        ]
        server.post(
            "events", events=[*events, {**asked, "item_id": "v9", "network": "5g", "price": 2}]
        )
        refused = server.http.post("/recommend", json={"context": {"prize": 1}})
    return SimpleNamespace(workspace=workspace, sent=sent, refused=refused)


def test_a_weights_only_challenger_gains_likes_per_watch_and_loses_watch_time(trial, example):
    assert check(trial.workspace).decision.as_json()["estimates"][0]["name"] == "like per user"
    arms = ServedLog(trial.workspace).exposures("seeded").select("user_id", "model_version")
    shown = trial.sent.drop_nulls("item_id").join(arms.unique(), on="user_id")
    old, new = (shown.filter(model_version=version) for version in "23")
    assert new["watch_seconds"].mean() < old["watch_seconds"].mean()
    old, new = (example.world.truth(arm.filter(click=1)) for arm in (old, new))
    assert new["like"].mean() > old["like"].mean()
    assert new["satisfaction"].mean() > 1.1 * old["satisfaction"].mean()


def test_context_sent_over_http_reaches_the_log(trial):
    rows = all_events(trial.workspace).filter(user_id="buyer")
    found = rows.select("item_id", "network__category", "price__number").rows()
    assert {("v1", "slow", 1.5), ("v2", "slow", None), ("v3", "slow", 3.5), ("v9", "5g", 2)} < {
        *found
    }
    assert ("wifi", 7) in [row[1:] for row in found]
    assert trial.refused.status_code == 422 and "context.prize" in trial.refused.text


def test_weights_that_win_stay_through_retrains_until_the_settings_change(trial, tmp_path):
    workspace = Workspace.open(shutil.copytree(trial.workspace.root, tmp_path / "workspace"))
    commit(workspace, stage_all(workspace))
    refresh_features(workspace)
    during = build_candidate(workspace, shipping=True).version
    release.promote(workspace)
    assert release.release(workspace, during).state == "waiting"
    assert "dropped" in check(workspace).summary() and latest_attempt(workspace) is None

    objectives = yaml.safe_load((workspace.root / "watchnext.yaml").read_text())["objectives"]
    objectives["click"]["weight"] = 0.5
    workspace = edit(workspace, objectives=objectives)
    retrained = build_candidate(workspace, shipping=True)
    assert retrained.training == "warm start from version 3"
    model = Recommender.open(workspace.root, retrained.version)
    kept = {"click": 0.5, "watch_seconds": -2, "like": 4}
    assert kept.items() <= model.model.weights.items()
    channels = dict(Lake(workspace).items().select("item_id", "channel_id").rows())
    for user in ("u1", "u2", "u3", "nobody"):
        listed = [channels[video] for video in ids(model.recommend(user))]
        assert max(map(listed.count, listed)) <= 2
    pins = open_bundle(workspace, retrained.version)[1].pins
    assert "objectives.like.weight" in pins and "objectives.click.weight" not in pins
