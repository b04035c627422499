import fcntl
import shutil

import bentoml
import pytest
from bentoml._internal.bento import BentoStore
from bentoml._internal.configuration.containers import BentoMLContainer

from watchnext.core.errors import SettingsError
from watchnext.deploy import launch
from watchnext.deploy.bento import build_bento
from watchnext.deploy.guard import KEY_VARIABLES, Guard
from watchnext.deploy.home import LABEL


def test_old_bentos_are_deleted_unless_they_serve_or_are_anothers(copied, tmp_path):
    mine, theirs = copied(), copied()
    with BentoMLContainer.bento_store.patch(BentoStore(tmp_path)):
        other, in_use = build_bento(theirs, "1"), build_bento(mine, "1")
        with open(bentoml.get(in_use).path_of(f"src/{LABEL}")) as label:  # noqa: PTH123
            fcntl.flock(label, fcntl.LOCK_SH)
            tags = []
            for version in "2345":
                shutil.copytree(mine.bundle("1"), mine.bundle(version))
                tags.append(build_bento(mine, version))
        assert {str(bento.tag) for bento in bentoml.list()} == {other, in_use, *tags[1:]}


def test_serve_will_not_start_beyond_loopback_without_a_key(trained, monkeypatch):
    for name in KEY_VARIABLES.values():
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delattr(launch, "socket")  # so that nothing listens, should the check fail
    with pytest.raises(SettingsError, match="WATCHNEXT_API_KEY"):
        launch.serve(trained, "0.0.0.0", 3000, 1, pytest.fail)


def test_one_key_cannot_stand_for_two_roles():
    with pytest.raises(SettingsError, match="different"):
        Guard(dict.fromkeys(KEY_VARIABLES.values(), "same"))
