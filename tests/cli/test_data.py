import json
import logging
import sys

import pytest

from watchnext.cli.__main__ import run
from watchnext.components.data.lake import Lake
from watchnext.core.workspace import Workspace


def log(day, rows=12):
    lines = [f"u{n % 3},v{n % 5},2024-03-{day:02d} 10:{n:02d},{n % 2},x\n" for n in range(rows)]
    return "userId,videoId,time,clicked,note\n" + "".join(lines)


@pytest.fixture
def watchnext(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that has events.csv, and returns its status and output."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "events.csv").write_text(log(1))

    def call(*arguments):
        for name, value in {"handlers": [], "propagate": True, "level": logging.NOTSET}.items():
            monkeypatch.setattr(logging.getLogger("watchnext"), name, value)
        monkeypatch.setattr(sys, "argv", ["watchnext", *arguments])
        with pytest.raises(SystemExit) as stop:
            run()
        return stop.value.code, "".join(capsys.readouterr())

    return call


def test_init_says_what_it_inferred_and_what_to_type_next(watchnext):
    status, text = watchnext("init", "--events", "events.csv", "--workspace", "my space")
    assert status == 0
    for line in ("<- videoId", "): note", "binary, engagement", "run --workspace 'my space'"):
        assert line in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["init", "--events", "nothing.csv"], "nothing.csv is not a file"),
        (["init", "--events", "events.csv", "--set", "data.events.time_zone=Mars"], "time zone"),
        (["ingest"], "watchnext init"),
        (["ingest", "--undo", "1", "--dry-run"], "go alone"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(arguments, message, watchnext):
    status, text = watchnext(*arguments)
    assert status == 2
    assert message in text


def test_an_export_is_tried_refused_accepted_listed_and_taken_back(watchnext, tmp_path):
    watchnext("init", "--events", "events.csv")
    lake = Lake(Workspace.open(tmp_path))
    assert "Would add 12 new events" in watchnext("ingest", "--dry-run")[1]
    assert not lake.root.exists()
    assert "Batch 1: 12 new events" in watchnext("ingest")[1]
    assert lake.workspace.feast.is_dir()
    assert watchnext("ingest") == (0, "Nothing is new.\n")

    (tmp_path / "bad.csv").write_text(log(2) + "u1,v1,noon,1,x\n")
    status, text = watchnext("ingest", "--events", "bad.csv")
    assert (status, lake.events().height) == (2, 12)
    assert "bad.csv, line 14" in text
    assert "1 rejected" in watchnext("ingest", "--events", "bad.csv", "--accept")[1]
    assert lake.events().height == 24

    for version, batches in {"1": [1], "2": [1, 2]}.items():
        lake.workspace.bundle(version).mkdir(parents=True)
        (lake.workspace.bundle(version) / "manifest.json").write_text(
            json.dumps({"batches": batches})
        )
    assert "trained on it: 2." in watchnext("ingest", "--undo", "2")[1]
    assert lake.events().height == 12
    listing = watchnext("ingest", "--list")[1]
    assert "2 (undone)" in listing
    assert "events: bad.csv" in listing
    assert watchnext("ingest", "--undo", "1")[0] == 0
