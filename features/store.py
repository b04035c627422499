"""The workspace's Feast repository. One writer rebuilds its rows from the log."""

import json
import shutil
import sqlite3
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl
import yaml

from watchnext.core import columns as c
from watchnext.core.files import replacing
from watchnext.core.progress import track
from watchnext.features.log import Log
from watchnext.features.rows import (
    ATTRIBUTE,
    CHANGED_AT,
    USER_LISTS,
    Layout,
    UserRow,
    item_rows,
    user_rows,
)

if TYPE_CHECKING:
    from feast import FeatureStore

WRITE_BATCH = 10_000
_KEY_VERSION = 3
_CONFIG = {
    "project": "watchnext",
    "provider": "local",
    "registry": {"path": "registry.db", "cache_ttl_seconds": 0},
    "offline_store": {"type": "duckdb"},
    "online_store": {"type": "sqlite", "path": "online.db"},
    "entity_key_serialization_version": _KEY_VERSION,
}


@dataclass(frozen=True)
class Snapshot:
    """Every item's Feast row in one file: reading them one by one online would be far slower."""

    rows: pl.DataFrame
    layout: Layout
    origin: Mapping[str, Any]
    """What the writer said that the rows were made from."""

    @classmethod
    def read(cls, path: Path) -> "Snapshot":
        return cls.parse(path.read_bytes())

    @classmethod
    def parse(cls, content: bytes) -> "Snapshot":
        notes = json.loads(pl.read_parquet_metadata(content)["watchnext"])
        layout: Any = {
            k: tuple(v) if isinstance(v, list) else v for k, v in notes["layout"].items()
        }
        return cls(pl.read_parquet(content), Layout(**layout), notes["origin"])

    def without_users(self) -> "Snapshot":
        """With no engaged users, so that a copy of it names nobody."""
        emptied = self.rows.with_columns(pl.col("watched_by", "liked_by").list.head(0))
        return Snapshot(emptied, self.layout, self.origin)

    def write(self, path: Path) -> None:
        notes = json.dumps({"layout": asdict(self.layout), "origin": self.origin})
        with replacing(path) as scratch:
            self.rows.write_parquet(scratch, metadata={"watchnext": notes})


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.items_file, self.users_file = folder / "items.parquet", folder / "users.parquet"
        self.online_file = folder / "online.db"

    @cached_property
    def feast(self) -> "FeatureStore":
        from feast import FeatureStore

        return FeatureStore(repo_path=str(self.folder))

    @cached_property
    def _user_view(self) -> Any:
        from watchnext.features.views import USER_VIEW

        return self.feast.get_feature_view(USER_VIEW)

    def origin(self) -> Mapping[str, Any]:
        if not self.items_file.exists():
            return {}
        notes = json.loads(pl.read_parquet_metadata(self.items_file)["watchnext"])
        return dict(notes["origin"])

    def read_user(self, user_id: str) -> UserRow:
        """The one online read that a request makes.

        It asks Feast's provider, as `get_online_features` does, without the resolving of names
        and the conversions that take most of that call's time.
        """
        feast = self.feast
        ((_, found),) = feast._get_provider().online_read(
            feast.config, self._user_view, [_user_key(user_id)], list(USER_LISTS)
        )
        kinds = {name: value.WhichOneof("val") for name, value in (found or {}).items()}
        return {
            name: getattr(found[name], kind).val[:]  # type: ignore[index]
            for name, kind in kinds.items()
            if kind and kind.endswith("list_val")
        }

    def erase_user(self, user_id: str) -> None:
        """After a refresh without the user, which only blanks their row: Feast cannot delete."""
        from feast.infra.key_encoding_utils import serialize_entity_key

        from watchnext.features.views import USER_VIEW

        key = serialize_entity_key(_user_key(user_id), _KEY_VERSION)
        with closing(sqlite3.connect(self.online_file, 30, isolation_level=None)) as database:
            table = f"{_CONFIG['project']}_{USER_VIEW}"
            database.execute(f"DELETE FROM {table} WHERE entity_key = ?", (key,))
            database.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")

    def read_users(self, user_ids: Sequence[str]) -> pl.DataFrame:
        """The same rows in bulk, in the order asked."""
        asked = pl.LazyFrame({c.USER: user_ids}, {c.USER: pl.String})
        stored = pl.scan_parquet(self.users_file, glob=False).drop(CHANGED_AT)
        return asked.join(stored, on=c.USER, how="left", maintain_order="left").collect()

    def refresh(self, log: Log, origin: Mapping[str, Any], from_scratch: bool = False) -> int:
        """Writes the rows that changed, and says how many. Safe to repeat after a crash.

        `from_scratch` also drops the offline rows of earlier refreshes.
        """
        from watchnext.features.views import ITEM_VIEW, USER_VIEW, WRITTEN_AT, feast_objects

        users, (items, layout) = user_rows(log), item_rows(log)
        with replacing(self.folder / "feature_store.yaml") as scratch:
            scratch.write_text(yaml.safe_dump(_CONFIG))
        with closing(sqlite3.connect(self.online_file)) as database:
            database.execute("PRAGMA journal_mode = WAL")  # or requests would wait for each write
        now, changes = datetime.now(UTC), {}
        # A crash leaves this behind, and then the stores may hold rows that no snapshot lists.
        unfinished = self.folder / "refreshing"
        from_scratch |= unfinished.exists()
        unfinished.touch()
        for view, key, rows, file in (
            (USER_VIEW, c.USER, users, self.users_file),
            (ITEM_VIEW, c.ITEM, items, self.items_file),
        ):
            rows = rows.drop(pl.selectors.starts_with(ATTRIBUTE))
            before = pl.read_parquet(file, glob=False) if file.exists() else rows.clear()
            before = before.drop(pl.selectors.starts_with(ATTRIBUTE))
            offline = self.folder / "offline" / view
            if from_scratch or before.schema != rows.schema:
                shutil.rmtree(offline, ignore_errors=True)
                changed = rows
            else:
                changed = rows.filter(~rows.hash_rows().is_in(before.hash_rows().implode()))
            changed = changed.with_columns(pl.lit(now).alias(WRITTEN_AT))
            if len(changed) or not offline.exists():
                with replacing(offline / f"{now:%Y%m%dT%H%M%S%f}.parquet") as scratch:
                    changed.write_parquet(scratch)
            gone = before.select(key).join(rows, on=key, how="anti")
            blank = gone.with_columns(pl.lit(now).alias(name) for name in (CHANGED_AT, WRITTEN_AT))
            changes[view] = pl.concat([changed, blank], how="diagonal")
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore"
            )  # Feast calls on-demand views experimental on each apply
            self.feast.apply(feast_objects(self.folder / "offline", items.schema))
            for view, rows in changes.items():
                batches = list(rows.iter_slices(WRITE_BATCH))
                for batch in track(batches, f"Writing {view} to Feast"):
                    self.feast.write_to_online_store(view, batch.to_pandas())
        with replacing(self.users_file) as scratch:
            users.write_parquet(scratch, row_group_size=WRITE_BATCH)
        Snapshot(items, layout, origin).write(self.items_file)
        unfinished.unlink()
        return sum(map(len, changes.values()))


def _user_key(user_id: str) -> Any:
    from feast.protos.feast.types.EntityKey_pb2 import EntityKey
    from feast.protos.feast.types.Value_pb2 import Value

    return EntityKey(join_keys=[c.USER], entity_values=[Value(string_val=user_id)])
