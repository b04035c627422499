"""Feast's entities and views. Times in them are microseconds since the epoch."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
from feast import Entity, FeatureView, Field, FileSource, RequestSource, ValueType
from feast.data_format import ParquetFormat
from feast.on_demand_feature_view import on_demand_feature_view
from feast.types import Array, Float32, Float64, Int64, String, UnixTimestamp

from watchnext.core import columns as c
from watchnext.core.files import is_local
from watchnext.features import definitions
from watchnext.features.affinity import affinity
from watchnext.features.attributes import Attributes
from watchnext.features.ids import Ids, Lists
from watchnext.features.rows import ATTRIBUTE, CHANGED_AT, DECAYED, USER_LISTS

USER_VIEW, ITEM_VIEW = "user_history", "item_activity"
WRITTEN_AT = "written_at"
_SCALARS: dict[Any, Any] = {str: String, int: Int64, float: Float64}
_COLUMNS: dict[Any, Any] = {pl.String: String, pl.Int64: Int64, pl.Float32: Float32}


def channel_affinity(rows: pd.DataFrame) -> pd.DataFrame:
    """`channel_watch_count` and `channel_recency` of each user and item at `reference_time`."""
    now = _micros(rows["reference_time"])
    times = [np.asarray(_listed(row), np.int64) for row in rows["watched_at"]]
    # Each channel stands in for its videos, with the empty name for videos that have none.
    past = [list(_listed(row)) for row in rows["watched_channel_ids"]]
    asked = rows[c.CHANNEL].fillna("").tolist()
    channels = Ids(sorted({*asked, *(name for row in past for name in row)}))
    watched = Lists.of(past, channels)
    known = np.array([np.searchsorted(t, at) for t, at in zip(times, now, strict=True)], np.int64)
    measures = affinity(
        watched.values,
        np.concatenate(times),
        watched.start[:, None].copy(),
        (watched.start + known)[:, None].copy(),
        Lists.single(channels, channels.index(name or None for name in channels.names)),
        Attributes(channels, channels.series.to_frame(c.CHANNEL), c.CHANNEL),
        now,
        np.arange(len(rows)),
        channels.index(asked),
    )
    return pd.DataFrame({"channel_watch_count": measures[:, 0], "channel_recency": measures[:, 2]})


def item_at_time(rows: pd.DataFrame) -> pd.DataFrame:
    """Decayed watch counts, and age in seconds, at `reference_time`."""
    now = _micros(rows["reference_time"])
    published, first_seen, last_watched = (
        rows[name].to_numpy(np.float64) for name in ("published", "first_seen", "last_watched")
    )
    watches = definitions.popularity(rows[list(DECAYED)].to_numpy(np.float64), last_watched, now)
    frame = pd.DataFrame(watches, columns=list(definitions.POPULARITY))
    return frame.assign(item_age=definitions.item_age(published, first_seen, now))


def example_age(rows: pd.DataFrame) -> pd.DataFrame:
    ages = definitions.example_age(_micros(rows["event_time"]), _micros(rows["reference_time"]))
    return pd.DataFrame({"example_age": ages})


def feast_objects(offline: Path, item_schema: pl.Schema) -> list[Any]:
    user = Entity(name="user", join_keys=[c.USER], value_type=ValueType.STRING)
    item = Entity(name="item", join_keys=[c.ITEM], value_type=ValueType.STRING)
    user_fields = {name: Array(_SCALARS[kind]) for name, kind in USER_LISTS.items()}
    users = _view(offline / USER_VIEW, user, {c.USER: String, **user_fields})
    item_fields = {
        name: _COLUMNS.get(kind.base_type(), Array(String))
        for name, kind in item_schema.items()
        if name != CHANGED_AT and not name.startswith(ATTRIBUTE)
    }
    items = _view(offline / ITEM_VIEW, item, item_fields)
    reference, event = (
        RequestSource(name=name, schema=[Field(name=f"{name}_time", dtype=UnixTimestamp)])
        for name in ("reference", "event")
    )
    on_demand = {
        channel_affinity: (
            [users[["watched_at", "watched_channel_ids"]], items[[c.CHANNEL]], reference],
            dict.fromkeys(["channel_watch_count", "channel_recency"], Float32),
        ),
        item_at_time: (
            [items[["published", "first_seen", "last_watched", *DECAYED]], reference],
            dict.fromkeys([*definitions.POPULARITY, "item_age"], Float64),
        ),
        example_age: ([event, reference], {"example_age": Float64}),
    }
    for function in on_demand:  # Feast's decorator sets it to __main__, and then finds no source.
        function.__module__ = __name__
    derived = [
        on_demand_feature_view(sources=sources, schema=_fields(schema), mode="pandas")(function)
        for function, (sources, schema) in on_demand.items()
    ]
    return [user, item, users, items, *derived]


def _view(folder: Path, entity: Entity, schema: dict[str, Any]) -> FeatureView:
    name = folder.name
    source = FileSource(
        name=f"{name}_rows",
        path=str(folder),  # the DuckDB store reads a relative path from the current folder
        file_format=ParquetFormat(),
        s3_endpoint_override=None if is_local(folder) else os.environ.get("AWS_ENDPOINT_URL"),
        timestamp_field=CHANGED_AT,
        created_timestamp_column=WRITTEN_AT,
    )
    return FeatureView(name=name, entities=[entity], schema=_fields(schema), source=source)


def _fields(schema: dict[str, Any]) -> list[Field]:
    return [Field(name=name, dtype=kind) for name, kind in schema.items()]


def _listed(cell: Any) -> Any:
    return cell if isinstance(cell, list | np.ndarray) else []


def _micros(times: "pd.Series[Any]") -> Any:
    return pd.to_datetime(times, utc=True).dt.as_unit("us").astype("int64").to_numpy(copy=True)
