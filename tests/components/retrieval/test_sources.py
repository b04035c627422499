from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from watchnext.components.retrieval.cowatch import CoWatch
from watchnext.components.retrieval.factors import Factors
from watchnext.components.retrieval.index import VectorIndex
from watchnext.components.retrieval.lift import Lift
from watchnext.components.retrieval.spread import strongest
from watchnext.core.settings import Settings
from watchnext.features.ids import Ids
from watchnext.features.log import Log


@given(st.lists(st.floats(0, 100, width=32), max_size=60), st.integers(1, 30))
def test_strongest_agrees_with_a_full_sort(values, count):
    values = np.array(values, np.float32)
    assert values[strongest(values, count)].tolist() == sorted(values, reverse=True)[:count]


def test_co_watch_favours_what_comes_after_over_what_came_before():
    start = datetime(2024, 1, 1, tzinfo=UTC)
    rows = [
        (f"u{u}", item, start + timedelta(minutes=3 * u + k))
        for u in range(40)
        for k, item in enumerate(["one", "two", "three"])
    ]
    events = pl.DataFrame(
        [*rows, ("asker", "two", start)], ["user_id", "item_id", "timestamp"], orient="row"
    )
    none = events.clear().rename({"timestamp": "valid_from"})
    log = Log(events, none.drop("user_id"), none.drop("item_id"), Settings())
    source = CoWatch(vocabulary=100)
    source.learn(log, log.end)
    asker = log.queries(log.users.ids.index(["asker"]), np.array([log.end]))
    found = source.bind(log.snapshot(log.end), np.zeros(3))(asker, np.array([5]))
    assert [log.catalog.ids.names[item] for item in found.item[: found.end[0]]] == ["three", "one"]


@pytest.mark.parametrize("exact_below", [1_000, 100_000])
def test_the_index_reaches_its_recall_on_other_queries_and_takes_new_items(exact_below):
    random = np.random.default_rng(0)
    centres = random.normal(size=(30, 16))
    vectors, probes, asked = (
        (centres[random.integers(30, size=count)] + 0.4 * random.normal(size=(count, 16))).astype(
            "f4"
        )
        for count in (5_000, 200, 50)
    )
    index, names = VectorIndex(exact_below), [str(number) for number in range(5_001)]
    index.build(Ids(names[:-1]).keys, vectors, probes)
    found = index.bind(Ids(names))(asked, np.full(50, 100)).item.reshape(50, 100)
    exact = np.argsort(-asked @ vectors.T, axis=1)[:, :100]
    assert np.mean([np.isin(a, b).mean() for a, b in zip(found, exact, strict=True)]) >= 0.95
    assert index.recall >= 0.95
    assert (
        index.bind(Ids(names), lambda new: 9 * asked[:1])(asked[:1], np.array([1])).item[0] == 5_000
    )


@given(st.integers(0, 1_000))
def test_the_lift_operator_is_near_the_matrix_that_it_stands_for(seed):
    random = np.random.default_rng(seed)
    tokens, videos = (
        (random.random((200, n)) < random.random(n) ** 2).astype("f4") for n in (12, 9)
    )
    together = tokens.T @ videos
    expected = np.outer(together.sum(1), together.sum(0)) / together.sum()
    lift = Lift(sparse.csr_array(tokens), sparse.csr_array(videos), prior=2.0)
    found = lift.times(np.eye(9, dtype="f4"))
    assert np.abs(found - np.log((together + 2) / (expected + 2))).max() < 0.02
    assert np.allclose(lift.back(np.eye(12, dtype="f4")), found.T, atol=1e-4)


def test_a_user_with_no_history_gets_what_users_with_their_traits_watch():
    start, random = datetime(2024, 1, 1, tzinfo=UTC), np.random.default_rng(0)
    user = random.integers(400, size=3_000)
    events = pl.DataFrame(
        {
            "user_id": user.astype(str),
            "item_id": (user % 2 * 10 + random.integers(10, size=len(user))).astype(str),
            "timestamp": [start + timedelta(minutes=k) for k in range(len(user))],
        }
    )
    people = pl.DataFrame({"user_id": np.arange(402).astype(str), "language": ["a", "b"] * 201})
    log = Log(events, events.clear().select("item_id"), people, Settings())
    source = Factors(Settings().retrieval).eval()
    source.learn(log, log.end)
    askers = log.queries(log.users.ids.index(["400", "401"]), np.full(2, log.end))
    found = source.bind(log.snapshot(log.end), np.zeros(20))(askers, np.full(2, 10))
    group = log.catalog.ids.series.cast(pl.Int64).to_numpy() // 10
    assert group[found.item].tolist() == [0] * 10 + [1] * 10
    lift = found.match(np.zeros(20, np.int64), np.arange(20))[:, -1]
    assert lift[group == 0].min() > 0 > lift[group == 1].max()
