import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.stats.power import zt_ind_solve_power
from statsmodels.stats.weightstats import CompareMeans

from watchnext.components.experiments.statistics import (
    Comparison,
    arms_are_unequal,
    capped,
    compare_means,
    compare_ratios,
    cuped,
)

USERS = 4000
TREATED = np.arange(USERS) % 2 == 0


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_the_one_look_bound_agrees_with_statsmodels(rng):
    values = rng.lognormal(0, 1 + 0.2 * TREATED)
    found = compare_means(values, TREATED)
    expected = CompareMeans.from_data(values[TREATED], values[~TREATED])
    radius = found.fixed_radius(0.025)
    assert (found.difference - radius, found.difference + radius) == pytest.approx(
        expected.zconfint_diff(usevar="unequal")
    )


def test_a_ratios_error_agrees_with_a_regression_clustered_by_user(rng):
    counts = rng.geometric(0.2, USERS)
    user = np.repeat(np.arange(USERS), counts)
    failed = (rng.random(len(user)) < rng.beta(1, 5, USERS)[user]).astype(float)
    found = compare_ratios(np.bincount(user, failed), counts.astype(float), TREATED)
    fit = sm.OLS(failed, sm.add_constant(TREATED[user].astype(float))).fit(
        cov_type="cluster", cov_kwds={"groups": user}
    )
    assert (found.difference, found.error) == pytest.approx((fit.params[1], fit.bse[1]), rel=1e-3)


def test_cuped_agrees_with_regression_adjustment_and_narrows_the_interval(rng):
    before = rng.lognormal(size=USERS)
    values = before + rng.normal(0.3 * TREATED)
    found = compare_means(cuped(values, before), TREATED)
    fit = sm.OLS(values, sm.add_constant(np.c_[TREATED, before])).fit()
    assert (found.difference, found.error) == pytest.approx((fit.params[1], fit.bse[1]), rel=0.01)
    assert found.error < 0.6 * compare_means(values, TREATED).error


def test_the_traffic_that_a_decision_needs_agrees_with_statsmodels():
    spread = 2.0
    found = Comparison(users=1000, control=1, difference=0, error=spread * (4 / 1000) ** 0.5)
    each = zt_ind_solve_power(0.05 / spread, alpha=0.05, power=0.8, alternative="larger")
    assert found.users_to_rule_out(0.05, alpha=0.05) == pytest.approx(2 * each, rel=1e-3)


def test_the_sequence_survives_the_peeking_that_breaks_a_z_test(rng):
    users = np.arange(1, 101) * 100
    means = rng.normal(0, 10, (2000, 100)).cumsum(axis=1) / users
    looks = [Comparison(n, 1, 0, n**-0.5) for n in users]
    sequence = [look.sequence_radius(0.05, planned_users=2000) for look in looks]
    repeated = [look.fixed_radius(0.025) for look in looks]
    assert 0.01 < (abs(means) > sequence).any(axis=1).mean() < 0.05
    assert (abs(means) > repeated).any(axis=1).mean() > 0.3


def test_the_sample_ratio_alarm_tells_chance_from_lost_users():
    assert not arms_are_unequal(0, 0, alpha=0.001)
    assert not arms_are_unequal(10_000, 10_300, alpha=0.001)
    assert arms_are_unequal(9_000, 10_000, alpha=0.001)
    assert arms_are_unequal(0, 100, alpha=0.001)


@given(st.lists(st.floats(0, 1e9), min_size=1))
def test_capping_changes_only_the_top_and_keeps_every_active_user_active(values):
    values = np.array(values)
    trimmed = capped(values)
    assert (trimmed <= values).all()
    assert (trimmed != values).sum() <= 1
    assert ((trimmed > 0) == (values > 0)).all()
