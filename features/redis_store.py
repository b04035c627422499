"""Feast's Redis online store: opened by URL, and written a column at a time in Feast's layout."""

from datetime import datetime
from typing import Any, Literal

import polars as pl
from feast.infra.online_stores.helpers import _mmh3, _redis_key
from feast.infra.online_stores.redis import RedisOnlineStore, RedisOnlineStoreConfig
from google.protobuf.timestamp_pb2 import Timestamp
from pydantic import Field
from redis import Redis

from watchnext.features.online import encoded, entity_key
from watchnext.features.repository import READ_SECONDS, redis_client
from watchnext.features.rows import CHANGED_AT

PIPELINE_ROWS = 500


class UrlOnlineStoreConfig(RedisOnlineStoreConfig):
    type: Literal["watchnext.features.redis_store.UrlOnlineStore"]  # type: ignore[assignment]
    url: str = Field(repr=False)


class UrlOnlineStore(RedisOnlineStore):
    """Feast's own form of address is not a URL, and cannot hold a password with a comma."""

    def _get_client(self, online_store_config: Any) -> Any:
        self._client = self._client or redis_client(online_store_config.url, READ_SECONDS)
        return self._client


class RedisRows:
    """Unlike Feast's writer, it lets a row of an earlier time replace one, as after an undo."""

    def __init__(self, client: Redis, config: Any) -> None:
        self._client, self._config = client, config

    def write(self, view: str, rows: pl.DataFrame, key: str, now: datetime) -> None:
        """Each row changes at once."""
        names = rows.drop(key, CHANGED_AT).columns
        fields = [f"_ts:{view}".encode(), *(_mmh3(f"{view}:{name}") for name in names)]
        for part in rows.iter_slices(PIPELINE_ROWS):
            times = [
                Timestamp(seconds=time // 10**6, nanos=time % 10**6 * 1000).SerializeToString()
                for time in part[CHANGED_AT].dt.epoch("us")
            ]
            cells = zip(times, *(encoded(part[name]) for name in names), strict=True)
            with self._client.pipeline(transaction=False) as pipeline:
                for entity, values in zip(self._keys(part[key]), cells, strict=True):
                    pipeline.hset(entity, mapping=dict(zip(fields, values, strict=True)))
                pipeline.execute()

    def delete(self, view: str, ids: pl.Series) -> None:
        """Each entity has one view, so its whole key goes."""
        for first in range(0, len(ids), PIPELINE_ROWS):
            self._client.delete(*self._keys(ids[first : first + PIPELINE_ROWS]))

    def scrub(self) -> None:
        """Redis rewrites its files on a schedule of its own."""

    def close(self) -> None:
        self._client.close()

    def _keys(self, ids: pl.Series) -> list[Any]:
        project, version = self._config.project, self._config.entity_key_serialization_version
        return [_redis_key(project, entity_key(ids.name, id_), version) for id_ in ids.to_list()]
