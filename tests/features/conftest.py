from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from watchnext.core.settings import Settings
from watchnext.features.log import Log

START = datetime(2024, 3, 1, tzinfo=UTC)
SETTINGS = Settings.model_validate(
    {
        "objectives": {
            "click": {"role": "engagement"},
            "watch_seconds": {"kind": "watch_time", "observed": "click", "role": "engagement"},
            "like": {"observed": "click"},
        },
        "features": {"history_length": 8, "engaged_users": 4},
    }
)


def _tables(seed, pages=250):
    """Pages of three impressions a second apart. User `u0` is far past the history cap."""
    random = np.random.default_rng(seed)
    minutes = np.sort(random.choice(5_000, pages, replace=False))
    users = np.where(random.random(pages) < 0.3, 0, random.integers(1, 12, pages))
    rows = []
    for page, (minute, user) in enumerate(zip(minutes.tolist(), users, strict=True)):
        for position, item in enumerate(random.choice(20, 3, replace=False), start=1):
            time = START + timedelta(minutes=minute, seconds=position)
            click = float(random.random() < 0.5)
            rows.append(
                {
                    "user_id": f"u{user}",
                    "item_id": f"{item:03}",
                    "timestamp": time,
                    "request_id": f"r{page}",
                    "position": position,
                    "click": click,
                    "click__at": time,
                    "watch_seconds": click * float(random.integers(1, 90)),
                    "watch_seconds__at": time,
                    "like": click * float(random.random() < 0.3),
                    "like__at": time + timedelta(minutes=int(random.integers(0, 300))),
                    "query": None,
                }
            )
    rows.append({"user_id": "u0", "timestamp": START + timedelta(hours=9), "query": "Cat Videos"})
    events = pl.DataFrame(rows, infer_schema_length=None).sort("timestamp")
    items = pl.DataFrame(
        {
            "item_id": [f"{item:03}" for item in range(20)] + ["000"],
            "channel_id": [f"c{item % 4}" if item < 18 else None for item in range(20)] + ["c1"],
            "tags": [[f"t{item % 3}", f"t{item % 5}"] for item in range(21)],
            "published_at": [START - timedelta(days=item) for item in range(21)],
            "duration_seconds": np.arange(21.0) + 30,
            "valid_from": [START] * 20 + [START + timedelta(days=2)],
        }
    )
    people = {"user_id": ["u0", "u1"], "age": [31.0, None], "plan": ["free", "paid"]}
    return events, items, pl.DataFrame(people).with_columns(valid_from=START)


@pytest.fixture(scope="session")
def tables():
    return _tables


@pytest.fixture(scope="session")
def log_of():
    return lambda events, items, users: Log(events, items, users, SETTINGS)
