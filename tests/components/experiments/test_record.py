import multiprocessing
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from watchnext.components.experiments.assignment import assign
from watchnext.components.experiments.record import RECORD, Deployment, DeploymentRecord
from watchnext.core.errors import WatchnextError
from watchnext.core.settings import Settings
from watchnext.core.workspace import Workspace

RUNNING = Deployment(champion="1", challenger="2", share=0.25, salt="a")


@pytest.fixture
def record(tmp_path):
    return DeploymentRecord(Workspace(tmp_path, Settings()))


def test_reading_a_new_workspace_creates_nothing(record, tmp_path):
    assert record.read().champion is None
    assert record.audit() == []
    assert list(tmp_path.iterdir()) == []


def test_every_change_has_an_audit_entry(record):
    record.write(record.read().but(champion="1"), "promote", "first")
    record.write(record.read().but(paused=True), "pause", "second")
    assert [(e.action, e.deployment.paused) for e in record.audit()] == [
        ("promote", False),
        ("pause", True),
    ]
    assert [e.reason for e in record.audit(last=1)] == ["second"]


def test_a_change_to_an_outdated_copy_is_refused(record):
    outdated = record.read()
    record.write(outdated.but(champion="1"), "promote", "")
    with pytest.raises(WatchnextError, match="changed while"):
        record.write(outdated.but(champion="2"), "promote", "")
    assert record.read().champion == "1"


def test_an_entry_whose_change_never_landed_is_not_in_the_audit(record):
    record.write(record.read().but(champion="1"), "promote", "kept")
    before = record.documents.read(RECORD).decode()
    record.write(record.read().but(champion="2"), "promote", "lost")
    record.documents.write(RECORD, before)
    assert [e.reason for e in record.audit()] == ["kept"]
    record.write(record.read().but(champion="3"), "promote", "next")
    assert [e.reason for e in record.audit()] == ["kept", "next"]


def test_concurrent_writers_lose_no_change(record):
    def add(name):
        for number in range(10):
            with record.locked() as now:
                record.write(now.but(previous=(*now.previous, f"{name}{number}")), "add", "")

    writers = [multiprocessing.get_context("fork").Process(target=add, args=(n,)) for n in "ab"]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(set(record.read().previous)) == len(record.audit()) == 20


@pytest.mark.parametrize("content", ['{"format": 2}', '{"champ'])
def test_a_damaged_or_newer_record_is_refused_by_name(record, content):
    record.documents.write(RECORD, content)
    with pytest.raises(WatchnextError, match="record.json"):
        record.read()


def test_the_control_is_as_large_as_the_challenger():
    groups = Counter(assign(RUNNING, str(user)).group for user in range(20_000))
    assert groups["challenger"] == pytest.approx(5000, rel=0.04)
    assert groups["control"] == pytest.approx(5000, rel=0.04)


@given(st.text(min_size=1), st.floats(0, 0.5), st.floats(0, 0.5))
def test_only_the_unenrolled_move_as_the_share_grows(user, one, other):
    before, after = (assign(RUNNING.but(share=s), user).group for s in sorted((one, other)))
    assert before in (after, "unenrolled")


def test_a_new_salt_draws_the_arms_afresh():
    again = RUNNING.but(salt="b")
    tried = [u for u in map(str, range(8000)) if assign(RUNNING, u).group == "challenger"]
    twice = sum(assign(again, user).group == "challenger" for user in tried)
    assert twice / len(tried) == pytest.approx(0.25, abs=0.04)


def test_against_an_external_recommender_only_the_challengers_arm_gets_a_model():
    answers = {assign(RUNNING.but(external=True), str(user)) for user in range(100)}
    assert answers == {
        ("challenger", "challenger", "2"),
        ("control", "external", None),
        ("unenrolled", "external", None),
    }


def test_anonymous_visitors_get_the_champion():
    assert assign(RUNNING.but(share=0.5), None) == ("unenrolled", "champion", "1")
