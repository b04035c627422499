from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from watchnext.components.recommender.exploration import Exploration
from watchnext.components.recommender.rules import WINDOW, Ranking, Rules, Variety
from watchnext.features.ids import Lists


def reranked(rule, groups, scores, k, query=None):
    index = np.arange(len(groups))
    items = SimpleNamespace(row=index, catalog=SimpleNamespace(groups=Lists.of(groups)))
    query = np.zeros(len(index), np.int64) if query is None else query
    return Rules([], [rule]).rerank(Ranking(None, items, k, query, index, np.array(scores)))


@given(st.lists(st.sampled_from("aaabbcd"), min_size=1, max_size=40), st.integers(1, 5))
def test_the_channel_cap_holds_until_nothing_else_is_left(channels, cap):
    count = len(channels)
    order, score = reranked(
        Variety("groups", cap),
        [[name] for name in channels] * 2,
        [*np.linspace(2, 1, count)] * 2,
        count,
        np.repeat([0, 1], count),
    )
    assert sorted(order[:count]) == list(range(count))
    assert (order[count:] - count).tolist() == order[:count].tolist()
    assert (np.diff(score[:count]) <= 0).all()
    for place in range(count):
        above = Counter(channels[pair] for pair in order[max(place - WINDOW + 1, 0) : place])
        left = sorted(order[place:count])
        assert order[place] == next((p for p in left if above[channels[p]] < cap), left[0])


def test_a_topic_discount_lifts_a_close_rival_and_no_distant_one():
    topics = [["cats"], ["cats"], ["dogs"], ["fish"]]
    order, _ = reranked(Variety("groups", discount=0.2), topics, [1, 0.9, 0.8, 0.1], 4)
    assert order.tolist() == [0, 2, 1, 3]


@pytest.mark.parametrize("length", [1, 2, 5])
def test_exploration_logs_the_true_chance_of_each_video_at_its_place(length):
    draws, exploration = 10_000, Exploration(swap_share=0.3, fresh_share=0.2)
    seen, claimed = Counter(), {}
    for seed in np.random.default_rng(0).random(draws):
        shown, chance, _ = exploration.choose(float(seed), length, np.array([7, 9]))
        assert len(set(shown)) == length
        seen.update(enumerate(shown))
        claimed.update(zip(enumerate(shown), chance, strict=True))
    assert {key: count / draws for key, count in seen.items()} == pytest.approx(claimed, abs=0.015)
