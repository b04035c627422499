"""Feast's configuration, and what its online store says of itself. Feast loads on first use."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import yaml

from watchnext.core import files
from watchnext.core.addresses import cause_of, require_extra, server_url, without_credentials
from watchnext.core.errors import StoreError
from watchnext.core.postgres import CLIENT, SCHEMA, Postgres
from watchnext.core.settings.stores import StoreSettings

if TYPE_CHECKING:
    from feast import FeatureStore
    from redis import Redis

    from watchnext.features.online import SqliteRows
    from watchnext.features.redis_store import RedisRows

SETTING: Final = "stores.online"
READ_SECONDS: Final = 1
NOTE_SECONDS: Final = 3
WRITE_SECONDS: Final = 60
FILLING, CHANGING = "filling", "changing"
"""How a note begins while a refresh writes: to an empty store, or to one that can serve."""
_NOTE: Final = "watchnext:note"


def redis_client(url: str, timeout: float) -> "Redis":
    from redis import ConnectionError, Redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    # One more try replaces a connection that died while idle. Waiting would stall every request.
    retry = Retry(NoBackoff(), 1, (ConnectionError,))
    return Redis.from_url(url, socket_timeout=timeout, socket_connect_timeout=timeout, retry=retry)


class Repository:
    def __init__(self, folder: Path, stores: StoreSettings) -> None:
        self.folder, self.stores, self.online_file = folder, stores, folder / "online.db"
        self._url = ""
        if stores.online:
            require_extra("redis", SETTING)
            self._url = server_url(stores.online, SETTING, ("redis", "rediss"))

    def __str__(self) -> str:
        return without_credentials(self._url) or str(self.online_file)

    def open(self) -> "FeatureStore":
        from feast import FeatureStore, RepoConfig
        from sqlalchemy import NullPool

        url = self.stores.database and Postgres(self.stores.database, "", []).url
        config = _config(url and f"postgresql+psycopg:{url.partition(':')[2]}", self._url)
        if url:  # Each loaded model would otherwise keep a connection that it used once.
            config["registry"]["sqlalchemy_config_kwargs"]["poolclass"] = NullPool
        return FeatureStore(str(self.folder), RepoConfig(repo_path=self.folder, **config))

    def describe(self) -> None:
        """For `FeatureStore(repo_path=...)`, which fills in each ${NAME} itself."""
        with files.replacing(self.folder / "feature_store.yaml") as scratch:
            scratch.write_text(yaml.safe_dump(_config(self.stores.database, self.stores.online)))

    def rows(self, config: Any) -> "SqliteRows | RedisRows":
        """The writer of the online store."""
        if self._url:
            from watchnext.features.redis_store import RedisRows

            return RedisRows(redis_client(self._url, WRITE_SECONDS), config)
        from watchnext.features.online import SqliteRows

        return SqliteRows(self.online_file, config)

    def note(self) -> str | None:
        """What the last refresh left with the rows. It is lost when they are."""
        if self._url:
            with self.reaching():
                found: Any = self.redis.get(_NOTE)
        else:
            found = files.read(self.folder / "online.note") if self.online_file.exists() else None
        return None if found is None else str(found.decode())

    def leave_note(self, note: str) -> None:
        if self._url:
            with self.reaching():
                self.redis.set(_NOTE, note)
            return
        with files.replacing(self.folder / "online.note") as scratch:
            scratch.write_text(note)

    def stamp(self) -> object:
        """None while there are no rows to read. It changes when a reader must connect anew."""
        if not self._url:
            return files.stamp_of(self.online_file)
        with suppress(StoreError):
            return None if (self.note() or FILLING).startswith(FILLING) else True
        return None

    @cached_property
    def redis(self) -> "Redis":
        try:
            return redis_client(self._url, NOTE_SECONDS)
        except ValueError:
            raise StoreError(f"{SETTING} is not a URL that Redis accepts.") from None

    @contextmanager
    def reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            library = type(error).__module__.partition(".")[0]
            if library == "redis":
                raise StoreError(
                    f"Cannot use {self}: {cause_of(error, self._url)}. Check that Redis is up, "
                    f"and {SETTING}."
                ) from None
            if library == "sqlalchemy":
                raise StoreError(
                    f"Cannot use Feast's registry: {cause_of(error)}. Check that PostgreSQL is "
                    "up, and stores.database."
                ) from None
            raise


def _config(database: str | None, redis: str | None) -> dict[str, Any]:
    registry: dict[str, Any] = {"path": "registry.db", "cache_ttl_seconds": 0}
    if database:
        engine = {"connect_args": CLIENT | {"options": f"-c search_path={SCHEMA}"}}
        registry |= {"registry_type": "sql", "path": database, "sqlalchemy_config_kwargs": engine}
    online = {"type": "sqlite", "path": "online.db"}
    if redis:
        online = {"type": "watchnext.features.redis_store.UrlOnlineStore", "url": redis}
    return {
        "project": "watchnext",
        "provider": "local",
        "registry": registry,
        "offline_store": {"type": "duckdb"},
        "online_store": online,
        "entity_key_serialization_version": 3,
    }
