from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from watchnext.components.experiments.check import analyse
from watchnext.components.experiments.outcomes import measure, primary_metric
from watchnext.components.experiments.record import Deployment
from watchnext.core.errors import SettingsError
from watchnext.core.settings import Settings

SETTINGS = Settings.model_validate(
    {
        "objectives": {
            "click": {"role": "engagement"},
            "watch_seconds": {"kind": "watch_time", "role": "engagement"},
            "like": {},
            "dismiss": {"negative": True},
        }
    }
)
RATINGS = Settings.model_validate({"objectives": {"rating": {"kind": "regression"}}})
FIRST_STEP = Deployment(champion="1", challenger="2", salt="s", share=0.05, steps=(0.05, 0.25, 0.5))
LAST_STEP = FIRST_STEP.but(share=0.5)
CHALLENGER = pl.col("group") == "challenger"


def decided(rows, deployment=LAST_STEP, settings=SETTINGS, events=None):
    return analyse(rows, rows if events is None else events, deployment, settings)[0]


def shifted(rows, **time):
    return rows.with_columns(pl.col("timestamp") + timedelta(**time))


@pytest.mark.parametrize(
    ("challenger", "action", "cause"),
    [
        ({}, "wait", "No win and no harm"),
        ({"seconds": 140}, "win", "watch_seconds per user"),
        ({"seconds": 70}, "harm", "watch_seconds per user"),
        ({"seconds": 140, "dismiss": 0.2}, "harm", "dismiss per watch"),
        ({"seconds": 140, "like": 0.05}, "harm", "like per user"),
        ({"seconds": 140, "failed": 0.1}, "harm", "errors"),
        ({"seconds": 140, "ms": 100}, "harm", "latency"),
        ({"failed": 0.005, "ms": 30}, "wait", "No win and no harm"),
    ],
)
def test_a_win_needs_the_metric_and_any_guardrail_can_stop_it(traffic, challenger, action, cause):
    decision = decided(traffic(**{"like": 0.22, "dismiss": 0.04, **challenger}))
    assert (decision.action, cause in decision.reason) == (action, True), decision.reason


def test_more_dislikes_from_more_watches_are_no_harm(traffic):
    rows = traffic(users=40_000, click=0.9, dismiss=0.045)
    assert (
        rows.filter(CHALLENGER)["dismiss"].sum() > 1.2 * rows.filter(~CHALLENGER)["dismiss"].sum()
    )
    assert decided(rows).action == "win"


def test_clickbait_cannot_win_on_clicks_before_its_dislikes_are_proof(traffic):
    decision = decided(traffic(users=600, click=1, dismiss=0.1), LAST_STEP.but(metric="click"))
    assert decision.estimates[0].verdict == "better"
    assert decision.action == "wait"
    assert "dismiss" in decision.reason


@pytest.mark.parametrize("challenger", [{"failed": 1}, {"click": 0.05}])
def test_a_broken_challenger_leaves_within_hours(traffic, challenger):
    assert decided(traffic(users=1000, days=0.1, **challenger), FIRST_STEP).action == "harm"


def test_a_challenger_that_another_model_stands_in_for_is_not_promoted(traffic):
    rows = traffic(users=60_000, days=7.5).with_columns(model_version=pl.lit("1"))
    assert "errors" in decided(rows).reason


def test_lost_users_raise_the_sample_ratio_alarm_even_over_a_win(traffic):
    rows = traffic(seconds=200, like=0.3, dismiss=0.01)
    decision = decided(rows.filter(~CHALLENGER | (pl.int_range(pl.len()) % 3 > 0)))
    assert (decision.action, "equal" in decision.reason) == ("harm", True)


def test_the_share_grows_one_step_for_each_quiet_period(traffic):
    assert decided(traffic(days=1.4), FIRST_STEP).action == "wait"
    rows = traffic(days=4, like=0.22, dismiss=0.04)
    decision = decided(rows, FIRST_STEP)
    assert (decision.action, decision.share) == ("ramp", 0.25)
    end = rows["timestamp"].max()
    assert decided(rows, FIRST_STEP.but(share=0.25, ramped_at=end)).action == "wait"
    long_ago = end - timedelta(days=2)
    assert decided(rows, FIRST_STEP.but(share=0.25, ramped_at=long_ago)).share == 0.5


def test_a_guardrail_in_doubt_holds_the_share_and_bars_promotion(traffic):
    early, late = (traffic(users=6000, days=days, dismiss=0.06) for days in (6, 7.5))
    assert "in doubt" in decided(early, FIRST_STEP).reason
    decision = decided(late, settings=SETTINGS.with_overrides(["rollout.margin=0.5"]))
    assert (decision.action, "in doubt" in decision.reason) == ("undecided", True)


def test_a_routine_retrain_ships_at_the_deadline_and_not_before(traffic):
    assert decided(traffic(users=60_000, days=6.9)).action == "wait"
    assert decided(traffic(users=60_000, days=7.1)).action == "no_loss"


def test_thin_traffic_keeps_the_champion_and_says_how_much_is_needed(traffic):
    decision = decided(traffic(users=1000, days=8, seconds=95))
    needed = int(decision.reason.split("needs about ")[1].split()[0].replace(",", ""))
    assert decision.action == "undecided"
    assert needed == pytest.approx(4 * (2 / 0.6 - 1) * (2.486 / 0.05) ** 2, rel=0.3)


def test_a_metric_that_never_arrives_is_named_at_the_deadline(traffic):
    decision = decided(traffic(days=8).drop("watch_seconds"))
    assert (decision.action, "had no watch_seconds" in decision.reason) == ("undecided", True)


def test_stray_timestamps_do_not_bring_the_deadline_on(traffic):
    rows = traffic()
    strays = pl.concat([shifted(rows[:5], days=-400), shifted(rows[5:10], days=400)])
    assert decided(pl.concat([rows, strays])).hours == pytest.approx(72, abs=2)


def test_windows_stay_open_while_feedback_is_delayed(traffic):
    rows = traffic(days=8)
    decision = decided(rows, FIRST_STEP, events=shifted(rows, days=-30))
    assert (decision.action, decision.estimates[0].verdict) == ("wait", "no data")


def test_an_experiment_with_no_traffic_waits(traffic):
    rows = traffic()
    assert decided(rows.clear(), FIRST_STEP, events=rows).action == "wait"
    assert decided(rows.clear(), FIRST_STEP).action == "wait"


def test_a_user_is_measured_for_one_window_from_their_first_enrolled_request(traffic):
    visit = traffic()[:1].with_columns(watch_seconds=1.0)
    earlier = shifted(visit, hours=-5).with_columns(group=pl.lit("unenrolled"))
    requests = pl.concat([earlier, visit, shifted(visit, hours=30)])
    events = pl.concat(
        shifted(visit, hours=hours).with_columns(watch_seconds=10.0**power)
        for power, hours in enumerate((-400, -5, 0, 23.9, 24))
    )
    primary = measure(requests, events, LAST_STEP, SETTINGS).measures[0]
    assert (primary.before.tolist(), primary.total.tolist()) == ([10], [1100])


def test_one_bot_cannot_hide_harm(traffic):
    rows = traffic(seconds=70)
    rows[0, "watch_seconds"] = 1e9
    assert decided(rows).action == "harm"


def test_cuped_uses_habits_to_see_a_smaller_effect(traffic):
    rows = traffic(like=0.25, dismiss=0.03)
    habit = pl.Series(np.random.default_rng(0).exponential(400, len(rows)))
    events = pl.concat(
        [
            shifted(rows, days=-4).with_columns(watch_seconds=habit),
            rows.with_columns(pl.col("watch_seconds") + habit + 20 * CHALLENGER),
        ]
    )
    without = SETTINGS.with_overrides(["rollout.cuped=false"])
    assert decided(rows, events=events).action == "win"
    assert decided(rows, events=events, settings=without).action == "wait"


def test_the_external_arm_is_judged_on_feedback_that_names_no_request(traffic):
    rows = traffic(seconds=140, like=0.25, dismiss=0.03)
    requests = rows.with_columns(model_version=pl.when(CHALLENGER).then(pl.lit("1")))
    against = LAST_STEP.but(external=True, challenger="1")
    assert decided(requests, against, events=rows).action == "win"


def test_a_ratings_log_is_judged_on_watches_and_guarded_by_the_mean_rating(traffic):
    rows = traffic()
    ratings = rows.select("user_id", "item_id", "timestamp", rating=4 - CHALLENGER + pl.col("like"))
    decision = decided(rows, settings=RATINGS, events=ratings)
    assert decision.estimates[0].comparison.control == 1
    assert (decision.action, "mean rating" in decision.reason) == ("harm", True)


@pytest.mark.parametrize(
    "setting", ["steps=[0.25, 0.05]", "steps=[0.6]", "steps=[]", "window_hours=200", "metric=joy"]
)
def test_settings_that_cannot_work_are_refused_by_name(setting):
    with pytest.raises(SettingsError, match=setting.split("=")[0]):
        primary_metric(SETTINGS.with_overrides([f"rollout.{setting}"]))
