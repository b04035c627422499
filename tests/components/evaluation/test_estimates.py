import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from watchnext.components.evaluation import estimates


def sample(seed, users=60):
    random = np.random.default_rng(seed)
    user = np.repeat(np.arange(users), 12)
    chance = 1 / (1 + np.exp(-random.normal(size=users)[user] - random.normal(size=len(user))))
    return (
        (random.random(len(user)) < chance).astype(float),
        chance.round(1).clip(0.05, 0.95),
        user,
        users,
    )


@given(st.integers(0, 1_000))
def test_values_agree_with_scikit_learn_ties_included(seed):
    label, predicted, user, _ = asked = sample(seed, users=8)
    own = [
        roc_auc_score(label[user == u], predicted[user == u])
        for u in range(8)
        if label[user == u].std()
    ]
    entropy = log_loss(label, np.full(len(label), label.mean()))
    assert estimates.auc(*asked).value == pytest.approx(roc_auc_score(label, predicted))
    assert estimates.user_auc(*asked).value == pytest.approx(np.mean(own))
    assert estimates.normalised_cross_entropy(*asked).value == pytest.approx(
        log_loss(label, predicted) / entropy
    )


@pytest.mark.parametrize("metric", [estimates.auc, estimates.user_auc, estimates.rmse])
def test_intervals_cover_the_truth_about_as_often_as_they_say(metric):
    found = [metric(*sample(seed)) for seed in range(400)]
    truth = np.mean([estimate.value for estimate in found])
    covered = [low <= truth <= high for low, high in (e.interval(0.95) for e in found)]
    assert 0.91 < np.mean(covered) < 0.98
