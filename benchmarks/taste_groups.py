"""The plainest world of distinct tastes: a click depends only on being in the video's group."""

from datetime import UTC, datetime

import numpy as np
import polars as pl

from benchmarks.study import Data, fit_ranker, predict
from watchnext.components.evaluation.estimates import auc
from watchnext.core.settings import Settings

SETTINGS = Settings.model_validate({"objectives": {"click": {"role": "engagement"}}})
GROUPS, USERS, INSIDE, OUTSIDE = 4, 200, 0.7, 0.08


def log_of(user, item, chance, random, first=0, **columns) -> pl.DataFrame:
    """Impressions 20 seconds apart, of which this is the part from number `first`."""
    time = pl.lit(datetime(2024, 1, 1, tzinfo=UTC)) + pl.duration(
        seconds=(pl.int_range(pl.len()) + first) * 20
    )
    frame = pl.DataFrame(
        {"user_id": user, "item_id": item, "click": random.random(len(user)) < chance, **columns}
    )
    frame = frame.cast({"user_id": pl.String, "item_id": pl.String, "click": pl.Float32})
    return frame.with_columns(timestamp=time, click__at=time)


def data_of(events: pl.DataFrame, *overrides: str, seed: int = 0) -> Data:
    items, users = (
        events.select(key, valid_from="timestamp").clear() for key in ("item_id", "user_id")
    )
    return Data(events, items, users, SETTINGS).set(seed, *overrides)


def tastes(item, random, first=0) -> pl.DataFrame:
    user = random.integers(USERS, size=len(item))
    return log_of(
        user, item, np.where(user % GROUPS == item % GROUPS, INSIDE, OUTSIDE), random, first
    )


def gain(model, log, events: pl.DataFrame) -> float:
    """AUC less one half, on pairs that the log does not have."""
    events = events.join(log.rows, on=["user_id", "item_id"], how="anti")
    predicted = predict(model, log, events.drop("timestamp"))["click"].to_numpy()
    return auc(events["click"].to_numpy(), predicted, np.zeros(len(events), int), 1).value - 0.5


def new_video_gains(seed: int) -> tuple[float, float]:
    """Of old videos, and of videos that have had 30 impressions since training."""
    random = np.random.default_rng(seed)
    data = data_of(tastes(random.integers(120, size=16_000), random), seed=seed)
    model, _ = fit_ranker(data, log := data.log(), log.end)
    since = tastes(np.tile(np.arange(1_000, 1_040), 30), random, first=16_000)
    log = data_of(pl.concat([data.events, since])).log()
    old, new = (
        tastes(random.integers(*span, size=6_000), random) for span in ((0, 120), (1_000, 1_040))
    )
    return gain(model, log, old), gain(model, log, new)
