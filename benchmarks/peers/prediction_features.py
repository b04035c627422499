"""KuaiRand's rows as a table of features: attributes, and running counts and means."""

from datetime import timedelta

import polars as pl
import polars.selectors as cs

from benchmarks.splits import Split, table_path

TARGETS = ["click", "like", "watch_seconds"]
IDS = ["user_id", "item_id", "author_id"]
GROUPS = [
    ["user_id"],
    ["item_id"],
    ["author_id"],
    ["surface"],
    ["topic"],
    ["user_id", "surface"],
    ["user_id", "topic"],
    ["user_id", "author_id"],
    ["user_id", "length"],
    ["item_id", "surface"],
    ["length", "surface"],
]
PRIOR_ROWS = 10


def tables(split: Split, daily: bool) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Features of the training and test rows. Categories are UInt32 codes, numbers Float32.

    Test rows see nothing after the cut. Training rows see what happened before them or, with
    `daily`, before their day began, which is closer to what test rows get.
    """
    time = pl.col("timestamp")
    days_back = ((pl.lit(split.moment) - time) / timedelta(days=1)).ceil()
    seen = pl.lit(split.moment) - pl.duration(days=days_back) if daily else time
    rows = _with_attributes(
        split.log,
        pl.concat(
            [
                split.train.with_columns(seen_until=seen),
                split.test.with_columns(seen_until=pl.lit(split.moment)),
            ]
        ),
    )
    past = rows.head(len(split.train)).with_columns(log_watch=pl.col("watch_seconds").log1p())
    for keys in GROUPS:
        rows = _with_statistics(rows, past, keys)
    features = rows.drop(*TARGETS, "liked", "timestamp", "seen_until").with_columns(
        cs.string().rank("dense").fill_null(0), cs.numeric().cast(pl.Float32)
    )
    return features.head(len(split.train)), features.tail(len(split.test))


def _with_attributes(log: str, rows: pl.DataFrame) -> pl.DataFrame:
    videos = pl.read_csv(table_path(log, "items"), infer_schema=False).select(
        "author_id",
        "video_type",
        "upload_type",
        "upload_dt",
        "music_type",
        item_id="video_id",
        topic=pl.col("tag").str.split(",").list.first().fill_null(""),
        seconds=pl.col("video_duration").cast(pl.Float32).fill_null(0) / 1000,
        aspect=pl.col("server_width").cast(pl.Float32) / pl.col("server_height").cast(pl.Float32),
    )
    videos = videos.with_columns(length=(pl.col("seconds").log1p() * 2).floor().cast(pl.String))
    users = pl.read_csv(table_path(log, "users"), infer_schema=False).with_columns(
        cs.ends_with("_num", "_days").cast(pl.Float32)
    )
    return (
        rows.join(videos, on="item_id", how="left", maintain_order="left")
        .join(users, on="user_id", how="left", maintain_order="left")
        .with_columns(hour=pl.col("timestamp").dt.hour().cast(pl.String))
    )


def _with_statistics(rows: pl.DataFrame, past: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    name, values = "+".join(keys), [*TARGETS, "log_watch"]
    running = (
        past.group_by(*keys, "timestamp")
        .agg(pl.col(values).sum(), rows=pl.len())
        .sort("timestamp")
        .with_columns(pl.col(*values, "rows").cum_sum().over(keys))
    )
    known = rows.select(*keys, "seen_until").join_asof(
        running,
        left_on="seen_until",
        right_on="timestamp",
        by=keys,
        allow_exact_matches=False,
        check_sortedness=False,
    )
    count = pl.col("rows").fill_null(0)
    means = [
        ((pl.col(value).fill_null(0) + PRIOR_ROWS * past[value].mean()) / (count + PRIOR_ROWS))
        for value in values
    ]
    return rows.hstack(known.select(*means, count).select(pl.all().name.prefix(f"{name}:")))
