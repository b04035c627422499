"""The benchmark's splits and measures, which every published figure rests on."""

from math import log2

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.splits import LOGS, Split, prediction_metrics


def test_only_items_that_returning_users_first_meet_and_like_count():
    rows = [
        ("ann", "met", 0, False),
        ("bob", "met", 0, True),
        ("ann", "met", 5, True),
        ("ann", "a", 5, True),
        ("ann", "b", 6, True),
        ("ann", "disliked", 6, False),
        ("bob", "a", 7, True),
        ("newcomer", "a", 7, True),
    ]
    events = pl.DataFrame(rows, ["user_id", "item_id", "timestamp", "liked"], orient="row")
    split = Split.of("log", "name", events, 5)
    assert split.truth.rows() == [("ann", "a"), ("ann", "b"), ("bob", "a")]

    lists = pl.DataFrame(
        {"user_id": "ann", "item_id": ["met", "a", "a", "b"], "rank": [1, 2, 3, 11]}
    )
    ann = (1 / log2(3)) / (1 + 1 / log2(3))
    assert split.ndcg(lists) == pytest.approx((ann + 0) / 2)


def test_aucs_agree_with_scikit_learn_under_ties():
    random = np.random.default_rng(0)
    truth, guess = random.integers(0, 2, 90), random.integers(0, 5, 90)
    truth[60:] = 1
    test = pl.DataFrame({"user_id": np.arange(90) // 30, "click": truth, "like": 1 - truth})
    predicted = pl.DataFrame({"click": guess, "like": guess, "watch_seconds": 7.0})
    figures = prediction_metrics(test.with_columns(watch_seconds=4.0), predicted)

    by_user = [roc_auc_score(truth[rows], guess[rows]) for rows in (slice(30), slice(30, 60))]
    assert figures["click_auc"] == pytest.approx(roc_auc_score(truth, guess))
    assert figures["like_auc"] == pytest.approx(roc_auc_score(1 - truth, guess))
    assert figures["user_click_auc"] == pytest.approx(np.mean(by_user))
    assert figures["watch_rmse"] == pytest.approx(3)


@pytest.mark.parametrize("log", LOGS)
def test_the_written_log_is_the_publishers_lines_before_the_cut(real_data, tmp_path, log):
    split = Split.at(log, 80)
    written = split.write(tmp_path)["events"]
    assert set(written.read_text().splitlines()) < set(
        (real_data / log / written.name).read_text().splitlines()
    )
    if written.suffix == ".csv":
        raw = pl.read_csv(written, infer_schema=False)
    else:
        raw = pl.DataFrame({"line": written.read_text().splitlines()})
    events = raw.select(**LOGS[log].columns).select("user_id", "item_id", "timestamp")
    assert events["timestamp"].max() < split.test["timestamp"].min()
    assert events.n_unique() == len(split.train)
