"""One feature, four ways: training rows, Feast's historical and online reads, and serving."""

from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from feast import FeatureStore

from watchnext.components.ranking.examples import row_features
from watchnext.features.attributes import Features
from watchnext.features.clock import to_datetime
from watchnext.features.definitions import popularity
from watchnext.features.rows import Context, items_from, queries_from
from watchnext.features.store import Snapshot, Store

USERS, ITEMS = ["u0", "u0", "u0", "u1", "u7"], ["000", "005", "019", "002", "003"]
NAMES = [
    "user_history:watched_item_ids",
    "channel_affinity:channel_watch_count",
    "channel_affinity:channel_recency",
    "item_at_time:popularity_1d",
    "item_at_time:item_age",
    "example_age:example_age",
]


@pytest.fixture(scope="module")
def stored(tables, log_of, tmp_path_factory):
    log, store = log_of(*tables(0)), Store(tmp_path_factory.mktemp("feast"))
    store.refresh(log, {})
    return log, store


def training_rows(log):
    now = np.full(len(USERS), log.end)
    return log.queries(log.users.ids.index(USERS), now), log.items(
        log.catalog.ids.index(ITEMS), now
    )


def read(store, how, time):
    rows = pd.DataFrame({"user_id": USERS, "item_id": ITEMS, "reference_time": to_datetime(time)})
    rows["event_time"] = rows["reference_time"] - timedelta(hours=1)
    feast = FeatureStore(repo_path=str(store.folder))
    if how == "online":
        return feast.get_online_features(NAMES, rows.to_dict("records")).to_df()
    rows = rows.assign(event_timestamp=to_datetime(time + 10**12), order=range(len(rows)))
    return feast.get_historical_features(rows, NAMES).to_df().sort_values("order")


def test_the_serving_path_has_every_training_feature_past_the_history_cap_too(stored):
    log, store = stored
    snapshot = Snapshot.read(store.items_file)
    items = items_from(snapshot.rows, snapshot.layout)
    contexts = [Context(user, log.end) for user in USERS]
    served = queries_from(
        [store.read_user(u) for u in USERS], contexts, items.catalog.ids, snapshot.layout, 8
    )
    items, (queries, logged) = items.take(items.catalog.ids.index(ITEMS)), training_rows(log)
    online, offline = (
        Features.join(*row_features(*pair, {})) for pair in ((served, items), (queries, logged))
    )
    assert queries.watched.lengths[0] > 3 * 8
    assert online.names == offline.names
    np.testing.assert_allclose(online.values, offline.values, rtol=1e-5)
    for lists in (
        lambda q: q.watched,
        lambda q: q.recent("liked"),
        lambda q: q.searches,
        lambda q: q.traits,
    ):
        assert lists(served).to_series().to_list() == lists(queries).to_series().to_list()
    assert (
        items.engaged("watch").to_series().to_list()
        == logged.engaged("watch").to_series().to_list()
    )


@pytest.mark.parametrize("how", ["online", "historical"])
def test_an_ordinary_feature_store_reads_the_training_values_by_name(stored, how):
    log, store = stored
    queries, items = training_rows(log)
    expected = Features.join(*row_features(queries, items, {}))
    found = read(store, how, log.end)
    assert list(map(list, found["watched_item_ids"])) == queries.watched.to_series().to_list()
    assert expected["channel_watch_count"].any()
    np.testing.assert_allclose(found["channel_watch_count"], expected["channel_watch_count"])
    np.testing.assert_allclose(
        found["channel_recency"].astype(float), expected["channel_watch_recency"]
    )
    assert found["example_age"].tolist() == [3_600] * len(USERS)
    # Popularity and age run to the watermark, which is then their reference time.
    found = read(store, how, int(items.clock[0]))
    np.testing.assert_allclose(found["item_age"], expected["item_age"], rtol=1e-6)
    decayed = popularity(items.decayed, items.last_watched, items.clock)[:, 1]
    np.testing.assert_allclose(found["popularity_1d"], decayed, rtol=1e-6)


def test_a_refresh_writes_only_what_changed_and_an_undone_user_is_emptied(tables, log_of, tmp_path):
    events, items, users = tables(0)
    extra = (
        events.filter(click=1)
        .tail(1)
        .with_columns(
            pl.selectors.datetime() + timedelta(days=1),
            user_id=pl.lit("new"),
            request_id=pl.lit("x"),
        )
    )
    store = Store(tmp_path)
    store.refresh(log_of(events, items, users), {})
    assert store.refresh(log_of(pl.concat([events, extra]), items, users), {}) == 2
    assert store.read_user("new")["watched_item_ids"] == extra["item_id"].to_list()
    store.refresh(log_of(events, items, users), {}, from_scratch=True)
    assert not store.read_user("new").get("watched_item_ids")
