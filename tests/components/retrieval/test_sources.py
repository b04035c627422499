from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from watchnext.components.retrieval.cowatch import CoWatch
from watchnext.components.retrieval.index import VectorIndex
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
