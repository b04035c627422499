import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.experiments.release import (
    notify,
    promote,
    release,
    resume,
    rollback,
    start,
)
from watchnext.components.experiments.webhook import URL_VARIABLE
from watchnext.core.errors import WatchnextError


def serving(workspace):
    now = DeploymentRecord(workspace).read()
    return now.incumbent, now.challenger, now.waiting


def test_the_first_model_is_champion_the_next_is_tried_and_the_newest_waits(stocked, webhook):
    workspace = stocked()
    states = [release(workspace, version).state for version in "1234"]
    assert states == ["champion", "challenger", "waiting", "waiting"]
    assert serving(workspace) == ("1", "2", "4")
    assert DeploymentRecord(workspace).read().share == 0.05
    assert [body["event"] for body in webhook] == ["promotion"]


def test_a_team_without_traffic_can_promote_straight_after_the_gates(stocked):
    workspace = stocked("rollout.mode=immediate")
    assert [release(workspace, version).state for version in "12"] == ["champion", "champion"]
    assert DeploymentRecord(workspace).read().previous == ("1",)


def test_a_rollback_ends_the_experiment_then_walks_back_through_champions(stocked, webhook):
    workspace = stocked()
    release(workspace, "1")
    for version in "23":
        release(workspace, version)
        promote(workspace)
    release(workspace, "4")
    assert [rollback(workspace).champion for _ in range(3)] == ["3", "2", "1"]
    assert serving(workspace) == ("1", None, None)
    with pytest.raises(WatchnextError, match="no earlier champion"):
        rollback(workspace)
    assert [body["event"] for body in webhook] == ["promotion"] * 3 + ["rollback"] * 3


def test_a_rollback_holds_releases_until_they_are_resumed(stocked):
    workspace = stocked("rollout.mode=immediate")
    for version in "12":
        release(workspace, version)
    rollback(workspace)
    assert release(workspace, "3").state == "held"
    assert serving(workspace) == ("1", None, "3")
    resume(workspace)
    release(workspace, "4")
    assert serving(workspace) == ("4", None, None)


def test_a_rollback_can_name_a_version_but_not_one_that_failed_its_gates(stocked):
    workspace = stocked(rejected="4")
    for version in "12":
        release(workspace, version)
    with pytest.raises(WatchnextError, match="did not pass"):
        rollback(workspace, to="4")
    assert serving(workspace) == ("1", "2", None)
    rollback(workspace, to="3")
    assert serving(workspace) == ("3", None, None)


@pytest.mark.parametrize("tracking", ["tracking_uri: http://127.0.0.1:{port}", "nonsense: ["])
def test_a_rollback_works_without_mlflow(stocked, closed_port, tracking, caplog):
    workspace = stocked("rollout.mode=immediate")
    for version in "12":
        release(workspace, version)
    (workspace.root / "mlflow.yaml").write_text(
        f"experiment: e\nregistered_model: m\n{tracking.format(port=closed_port)}"
    )
    assert rollback(workspace).champion == "1"
    assert "aliases were not updated" in caplog.text


def test_only_force_starts_a_rejected_version_and_the_audit_says_so(stocked):
    workspace = stocked(rejected="2")
    release(workspace, "1")
    with pytest.raises(WatchnextError, match="--force"):
        start(workspace, "2")
    assert start(workspace, "2", force=True).challenger == "2"
    assert "rejected" in DeploymentRecord(workspace).audit()[-1].reason


@pytest.mark.parametrize(
    ("version", "cause"), [("1", "already the champion"), ("77", "no version"), ("../1", "number")]
)
def test_a_version_that_cannot_be_tried_is_refused(stocked, version, cause):
    workspace = stocked()
    release(workspace, "1")
    with pytest.raises(WatchnextError, match=cause):
        start(workspace, version, force=True)


def test_each_experiment_has_its_own_salt(stocked):
    workspace = stocked()
    release(workspace, "1")
    first = start(workspace, "2").salt
    rollback(workspace)
    assert start(workspace, "2").salt != first


def test_a_teams_own_recommender_serves_until_it_is_beaten_and_can_be_restored(stocked):
    workspace = stocked("rollout.mode=immediate")
    release(workspace, "1")
    start(workspace, "1", external=True)
    assert serving(workspace) == ("external", "1", None)
    rollback(workspace)
    resume(workspace)
    assert release(workspace, "2").state == "challenger"
    promote(workspace)
    assert serving(workspace) == ("2", None, None)
    rollback(workspace)
    assert serving(workspace) == ("external", None, None)


@given(st.lists(st.sampled_from([release, start, promote, rollback, resume]), max_size=12))
def test_any_order_of_commands_leaves_a_coherent_audited_record(stocked, commands):
    workspace = stocked(versions=13)
    record = DeploymentRecord(workspace)
    release(workspace, "1")
    for version, command in enumerate(commands, 2):
        before = record.read()
        try:
            command(workspace, *[str(version)] * (command in (release, start)))
        except WatchnextError:
            assert record.read() == before
        now = record.read()
        named = [v for v in (now.champion, now.challenger, now.waiting, *now.previous) if v]
        assert now.champion and len(named) == len(set(named))
        assert bool(now.challenger) == bool(now.salt) == (now.share > 0)
        assert record.audit()[-1].deployment == now


def test_the_webhook_keeps_quoted_text_as_text(stocked, webhook):
    notify(stocked(), "failure", "column <!channel> is empty")
    assert webhook[0]["message"] == "column <!channel> is empty"
    assert "<" not in webhook[0]["text"]


@pytest.mark.parametrize("url", ["{live}/broken", "http://127.0.0.1:{port}/secret", "secret"])
def test_a_failing_webhook_stops_nothing_and_its_address_stays_secret(
    stocked, webhook, closed_port, url, monkeypatch, caplog
):
    monkeypatch.setenv(URL_VARIABLE, url.format(live=os.environ[URL_VARIABLE], port=closed_port))
    assert release(stocked(), "1").state == "champion"
    assert URL_VARIABLE in caplog.text
    assert "secret" not in caplog.text
