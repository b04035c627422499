"""What plug-ins are given, and what is refused, with no model trained."""

import textwrap
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from watchnext import Pairs
from watchnext.components.data.merge import merge_events
from watchnext.components.plugins.learnt import own_features, own_sources
from watchnext.components.plugins.rehearsal import rehearse
from watchnext.components.ranking.objectives import labels
from watchnext.core.errors import DataError, PluginError, SettingsError
from watchnext.core.settings import Settings
from watchnext.core.settings.plugins import Plugin
from watchnext.features.log import Log

START = datetime(2025, 1, 1, tzinfo=UTC)
OBJECTIVES = {
    "click": {"role": "engagement"},
    "watch_seconds": {"kind": "watch_time", "observed": "click", "role": "engagement"},
    "like": {"observed": "click"},
}
NUMBERS = np.random.default_rng(0).integers(0, 1000, (4, 600))
EVENTS = pl.DataFrame(
    {
        "user_id": [f"u{n % 9}" for n in NUMBERS[0]],
        "item_id": [f"v{n % 30}" for n in NUMBERS[1]],
        "timestamp": [START + timedelta(minutes=n) for n in range(600)],
        "device": np.array(["tv", "phone"])[NUMBERS[2] % 2],
        "click": NUMBERS[3] % 3 == 0,
    }
).with_columns(watch_seconds=pl.when("click").then(pl.Series(NUMBERS[2] % 100)), like=None)
# v0 is cut from 10 to 5 seconds at noon, v1's length is unknown, and v29 is not listed.
ITEMS = pl.DataFrame(
    {
        "item_id": ["v0", *(f"v{n}" for n in range(29))],
        "valid_from": [START + timedelta(hours=5), *[START] * 29],
        "duration_seconds": [5.0, 10.0, 0.0, *(20.0 + 3 * n for n in range(27))],
        "channel_id": ["c0", *(f"c{n % 4}" for n in range(29))],
    }
)
USERS = pl.DataFrame({"user_id": ["u0", "u1"], "age": [30.0, None], "country": ["fr", "de"]})


def settings_with(code=None, objectives=(), **more):
    source = "import polars as pl\nimport watchnext\n" + textwrap.dedent(code or "")
    plugins = [Plugin(file="ideas.py", source=source)] if code else []
    return Settings(objectives=OBJECTIVES | dict(objectives), plugins=plugins, **more)


def log_of(settings, events=EVENTS):
    return Log(merge_events(events, list(OBJECTIVES)), ITEMS, USERS, settings)


def feature(body):
    return f"@watchnext.feature\ndef idea(pairs):\n    {body}"


@pytest.fixture(scope="module")
def pairs():
    log = log_of(settings := settings_with())
    rows = np.arange(len(log.time))
    return Pairs(log.queries_at(rows), log.catalog, settings, rows, log.item)


def test_past_aggregates_only_the_users_earlier_watches(pairs):
    rows = EVENTS.join(
        ITEMS[1:].select("item_id", "channel_id"), "item_id", "left", maintain_order="left"
    )
    earlier = pl.col("click").cum_sum().shift(fill_value=0)
    expected = rows.select(
        every=earlier.over("user_id"),
        same=pl.when(pl.col("channel_id").is_null())
        .then(0)
        .otherwise(earlier.over("user_id", "channel_id")),
    )
    assert pairs.past(pl.len()).to_list() == expected["every"].to_list()
    assert pairs.past(pl.len(), same="channel_id").to_list() == expected["same"].to_list()
    assert pairs.past(pl.col("seconds_ago").min()).min() > 0
    seconds = pairs.past(pl.col("value").sum(), of="watch_seconds").to_list()
    before = pl.col("watch_seconds").fill_null(0).cum_sum().shift(fill_value=0).over("user_id")
    assert seconds == EVENTS.select(before).to_series().to_list()


def test_attributes_are_those_of_the_requests_time(pairs):
    rows = pairs.frame(
        "item_id", "timestamp", "duration_seconds", "user_id", "user.age", "user.country"
    )
    cut = (
        rows.filter(item_id="v0")
        .group_by(pl.col("timestamp").dt.hour() >= 5)
        .agg("duration_seconds")
    )
    assert {late: set(lengths) for late, lengths in cut.rows()} == {False: {10}, True: {5}}
    assert rows.filter(item_id="v29")["duration_seconds"].is_null().all()
    people = set(rows.select("user_id", "user.age", "user.country").rows())
    assert people >= {("u0", 30, "fr"), ("u1", None, "de"), ("u2", None, None)}
    assert pairs["device"].to_list() == EVENTS["device"].to_list()


@given(st.integers(1, 599))
def test_later_events_change_no_plugin_feature(cut):
    settings = settings_with(feature('return pairs.past(pl.col("duration_seconds").mean())'))
    found = []
    for events in (EVENTS, EVENTS[:cut]):
        log, rows = log_of(settings, events), np.arange(cut)
        (idea,) = own_features(settings)
        found.append(idea(log.queries_at(rows), log.catalog, rows, log.item[rows]).values)
    np.testing.assert_allclose(*found, rtol=1e-6)


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        (feature('return pl.len().over("item_id")'), "rest of the batch"),
        (feature('return pl.col("duration_seconds").rank().over("request")'), "rest of the batch"),
        (feature('return pl.col("duration_seconds") / pl.col("duration_seconds").mean()'), "batch"),
        (feature('return pairs["duration_seconds"].sort()'), "rest of the batch"),
        (feature("import random; return [random.random() for _ in range(len(pairs))]"), "chance"),
        (feature("import datetime; return datetime.datetime.now()"), "line 5: .* `timestamp`"),
        (feature('return pl.read_csv("views.csv")'), "could hold the future"),
        (feature('return pairs["click"]'), "feature idea, line 5: there is no column 'click'"),
        (feature('return pairs["position"]'), "no column 'position'"),
        (feature("return 1 / 0"), "feature idea, line 5: ZeroDivisionError"),
        (feature("return [1.0]"), "one value for each pair"),
        (feature('return pairs["channel_id"]'), "numbers or flags"),
        (feature('return [len(d) for d in pairs["device"]]'), "TypeError"),
        ("import neighbour\n" + feature("return pl.lit(1)"), "would not travel"),
        ("def idea(:", "SyntaxError"),
        ("x = 1", "adds nothing"),
        ("@watchnext.source\ndef trending(videos): ...", "built-in source"),
        ("@watchnext.source\ndef mine(videos): return videos", "source mine: .* item_id, score"),
        (
            """
            @watchnext.source
            def others(videos):
                def nominate(requests):
                    hits = requests.history("item_id").group_by("item_id").len("score")
                    return requests.frame().join(hits, how="cross")
                return nominate
            """,
            "source others: .* rest of the batch",
        ),
        ("@watchnext.hide\ndef mine(pairs): return pl.col('genre') == 'x'", "hide mine.*'genre'"),
    ],
)
def test_a_plugin_that_fails_or_would_leak_is_refused_by_name(
    code, complaint, tmp_path, monkeypatch
):
    (tmp_path / "neighbour.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    settings = settings_with(code)
    with pytest.raises(PluginError, match=f"Plug-in ideas.py.*{complaint}"):
        rehearse(tmp_path, settings, log_of(settings))


def test_a_plugin_sees_context_columns_and_nulls_where_a_request_has_none(tmp_path):
    code = feature('return pl.col("price") * (pl.col("network") == "5g")')
    settings = settings_with(
        code, features={"context": {"price": "numeric", "network": "categorical"}}
    )
    log = log_of(settings, EVENTS.with_columns(price__number=2.0, network__category=pl.lit("5g")))
    rehearse(tmp_path, settings, log)
    (idea,), rows = own_features(settings), np.arange(600)
    logged = idea(log.queries_at(rows), log.catalog, rows, log.item).values
    assert 0.05 < np.isnan(logged).mean() < 0.15 and np.nanmin(logged) == 2
    assert np.isnan(idea(log.queries(log.user, log.time), log.catalog, rows, log.item).values).all()


def outcome(expression, **more):
    settings = settings_with(objectives={"mine": {"expression": expression, **more}})
    found = labels(log_of(settings), np.arange(600), {"mine": settings.objectives["mine"]})
    return EVENTS.with_columns(mine=pl.Series(found[:, 0], nan_to_null=True))


def test_an_expression_uses_the_video_as_it_was_and_is_unknown_where_it_cannot_be_told():
    rows = outcome("watch_seconds / duration_seconds >= 0.8")
    lengths = dict(ITEMS[1:].select("item_id", "duration_seconds").rows())
    for item, time, click, seconds, label in rows.select(
        "item_id", "timestamp", "click", "watch_seconds", "mine"
    ).rows():
        length = 5 if item == "v0" and time.hour >= 5 else lengths.get(item)
        assert label == (seconds / length >= 0.8 if click and length else None)
    assert 0.2 < rows["mine"].mean() < 0.8


def test_an_expression_that_names_the_click_is_observed_on_every_impression():
    rows = outcome("click > 0 AND watch_seconds > 50")
    assert rows["mine"].to_list() == (EVENTS["watch_seconds"].fill_null(0) > 50).to_list()


@pytest.mark.parametrize(
    ("expression", "complaint"),
    [
        ("watch_seconds > AVG(watch_seconds) OVER ()", "its own row"),
        ("watch_seconds > LEAD(watch_seconds) OVER (ORDER BY timestamp)", "its own row"),
        ("MAX(click) > 0", "its own row"),
        ("watch_seconds / 60", "kind to regression"),
        ("seconds > 3", "seconds.*It can use"),
        ("__import__('os').getpid() > 0", "objectives.mine.expression"),
        ("device", "a condition or a number"),
    ],
)
def test_a_bad_expression_is_refused(expression, complaint):
    with pytest.raises(SettingsError, match=complaint):
        outcome(expression)


def test_an_expression_cannot_read_another_table():
    with pytest.raises(SettingsError, match="no SELECT"):
        Settings().with_overrides(["objectives.x.expression=1 IN (Select a FROM read_csv('a'))"])


@pytest.mark.parametrize("otherwise", [None, 0.0])
def test_a_context_column_that_comes_only_with_a_click_is_refused(otherwise, tmp_path):
    settings, price = (
        settings_with(features={"context": {"price": "numeric"}}),
        pl.Series(NUMBERS[0]),
    )
    rehearse(tmp_path, settings, log_of(settings, EVENTS.with_columns(price__number=price)))
    paid = EVENTS.with_columns(price__number=pl.when("click").then(price).otherwise(otherwise))
    with pytest.raises(DataError, match="features.context.price .* gives the click away"):
        rehearse(tmp_path, settings, log_of(settings, paid))


def test_a_source_is_not_shown_videos_published_after_its_snapshot():
    settings = settings_with(
        """
        @watchnext.source(size=5)
        def newest(videos):
            return videos.select("item_id", score=pl.col("published_at").dt.epoch("s"))
        """
    )
    items = ITEMS.tail(29).with_columns(
        published_at=pl.Series([START + timedelta(hours=n - 20) for n in range(29)])
    )
    log = Log(merge_events(EVENTS, list(OBJECTIVES)), items, USERS, settings)
    nominate = own_sources(settings)["newest"].bind(log.snapshot(log.time[130]), np.zeros(30))
    found = nominate(log.queries_at(np.array([130])), np.array([5]))
    assert log.catalog.ids.names[found.item[0]] == "v22"


def test_a_misspelt_user_attribute_is_refused_and_a_time_of_day_is_not(tmp_path):
    def rule(test):
        return settings_with(f"import datetime\n@watchnext.hide\ndef idea(pairs): return {test}")

    night = rule("pl.col('timestamp').dt.time() > datetime.time(22)")
    rehearse(tmp_path, night, log_of(night))
    with pytest.raises(PluginError, match="no user.contry. Users have: user.age, user.country"):
        rehearse(tmp_path, misspelt := rule("pl.col('user.contry') == 'de'"), log_of(misspelt))
