import itertools
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from watchnext.components.data.infer import init_workspace
from watchnext.components.data.ingest import commit, stage
from watchnext.components.data.lake import Lake

START = datetime(2024, 3, 11, tzinfo=UTC)


def _log(rows=60, days=4, first_day=0, seed=0, click_rate=0.4, users=12):
    random = np.random.default_rng(seed)
    seconds = np.sort(random.choice(days * 86400, rows, replace=False)) + first_day * 86400
    click = random.random(rows) < click_rate
    return pl.DataFrame(
        {
            "user_id": [f"{user:03d}" for user in random.integers(0, users, rows)],
            "item_id": [str(item) for item in random.integers(1, 9, rows)],
            "timestamp": [START + timedelta(seconds=int(second)) for second in seconds],
            "position": random.integers(1, 4, rows),
            "device": random.choice(["tv", "phone"], rows),
            "click": click.astype(int),
            "watch_seconds": click * random.integers(1, 400, rows) / 4,
            "like": (click & (random.random(rows) < 0.4)).astype(int),
        }
    )


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    elif path.suffix == ".parquet":
        content.write_parquet(path)
    elif path.suffix == ".jsonl":
        content.write_ndjson(path)
    else:
        content.write_csv(path, separator="\t" if path.suffix == ".tsv" else ",")
    return path


def _add(workspace, *paths, **live):
    staged = stage(workspace, *paths, **live)
    return staged and commit(workspace, staged)


@pytest.fixture(scope="session")
def make_log():
    """A clean log of impressions."""
    return _log


@pytest.fixture(scope="session")
def write():
    """Writes text, bytes or a frame, in the format that the path names."""
    return _write


@pytest.fixture(scope="session")
def add():
    """Stages and commits, without the slow validation between."""
    return _add


@pytest.fixture(scope="session")
def lake_of(tmp_path_factory):
    """Writes the tables to a new folder, runs init there, and ingests them."""
    base, numbers = tmp_path_factory.mktemp("lakes"), itertools.count()

    def build(events, items=None, users=None, suffix="csv", overrides=(), ingest=True):
        folder = base / str(next(numbers))
        tables = {"events": events, "items": items, "users": users}
        paths = {
            name: _write(folder / f"{name}.{suffix}", content)
            for name, content in tables.items()
            if content is not None
        }
        workspace = init_workspace(folder, **paths, overrides=overrides).workspace
        if ingest:
            _add(workspace)
        return Lake(workspace)

    return build
