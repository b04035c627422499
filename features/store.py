"""The workspace's Feast repository. One writer rebuilds its rows from the log."""

import hashlib
import json
import sqlite3
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from watchnext.core import columns as c
from watchnext.core.errors import StoreError
from watchnext.core.files import is_local, reaching, read, remove, replacing
from watchnext.core.progress import track
from watchnext.core.settings.stores import StoreSettings
from watchnext.core.workspace import Workspace
from watchnext.features.log import Log
from watchnext.features.offline import OfflineRows, written_since
from watchnext.features.repository import CHANGING, FILLING, Repository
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
_ATTRIBUTES = pl.selectors.starts_with(ATTRIBUTE)
_EMBEDDED = StoreSettings()


@dataclass(frozen=True)
class Snapshot:
    """Every item's Feast row in one file: reading them one by one online would be far slower."""

    rows: pl.DataFrame
    layout: Layout
    origin: Mapping[str, Any]
    """What the writer said that the rows were made from."""

    @classmethod
    def read(cls, path: Path) -> "Snapshot":
        with reaching(path):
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
    def __init__(
        self, folder: Path, stores: StoreSettings = _EMBEDDED, shared: Path | None = None
    ) -> None:
        """`folder` is this machine's. The files that every machine reads are there or `shared`."""
        self.folder, self.shared = folder, shared or folder
        self.items_file = self.shared / "items.parquet"
        self.users_file = self.shared / "users.parquet"
        self.repository = Repository(folder, stores)

    @classmethod
    def of(cls, workspace: Workspace) -> "Store":
        shared = workspace.files / workspace.feast.name
        return cls(workspace.feast, workspace.settings.stores, shared)

    def reopened(self) -> "Store":
        return Store(self.folder, self.repository.stores, self.shared)

    @cached_property
    def feast(self) -> "FeatureStore":
        return self.repository.open()

    @cached_property
    def _user_view(self) -> Any:
        from watchnext.features.views import USER_VIEW

        return self.feast.get_feature_view(USER_VIEW)

    def origin(self) -> Mapping[str, Any]:
        with reaching(self.shared):
            if not self.items_file.exists():
                return {}
            notes = json.loads(pl.read_parquet_metadata(str(self.items_file))["watchnext"])
        return dict(notes["origin"])

    def is_online(self, origin: Mapping[str, Any]) -> bool:
        """Whether the online store has the rows made from `origin`. Redis may have lost them."""
        return self.repository.note() == _digest(origin)

    def read_user(self, user_id: str) -> UserRow:
        """The one online read that a request makes.

        It asks Feast's provider, as `get_online_features` does, without the resolving of names
        and the conversions that take most of that call's time.
        """
        from watchnext.features.online import entity_key

        feast = self.feast
        ((_, found),) = feast._get_provider().online_read(
            feast.config, self._user_view, [entity_key(c.USER, user_id)], list(USER_LISTS)
        )
        kinds = {name: value.WhichOneof("val") for name, value in (found or {}).items()}
        return {
            name: getattr(found[name], kind).val[:]  # type: ignore[index]
            for name, kind in kinds.items()
            if kind and kind.endswith("list_val")
        }

    def erase_user(self, user_id: str) -> None:
        """After a refresh without the user: deleted rows linger in the file's free pages."""
        from watchnext.features.views import USER_VIEW

        with self.repository.reaching(), closing(self.repository.rows(self.feast.config)) as online:
            online.delete(USER_VIEW, pl.Series(c.USER, [user_id]))
            online.scrub()

    def read_users(self, user_ids: Sequence[str]) -> pl.DataFrame:
        """The same rows in bulk, in the order asked."""
        asked = pl.LazyFrame({c.USER: user_ids}, {c.USER: pl.String})
        stored = pl.scan_parquet(str(self.users_file), glob=False).drop(CHANGED_AT)
        return asked.join(stored, on=c.USER, how="left", maintain_order="left").collect()

    def refresh(
        self,
        log: Log,
        origin: Mapping[str, Any],
        from_scratch: bool = False,
        keep: timedelta = timedelta.max,
    ) -> int:
        """`write`, for a log that is in memory."""
        items = Snapshot(*item_rows(log), origin)
        return self.write([user_rows(log).lazy()], items, from_scratch, keep)

    def write(
        self, users: Sequence[pl.LazyFrame], items: Snapshot, from_scratch: bool, keep: timedelta
    ) -> int:
        """Writes the rows that changed, and says how many. Safe to repeat after a crash.

        `users` are sorted by id from the first part to the last, and are held one part at a time.
        `from_scratch` also drops the offline rows of earlier refreshes, which else stay for `keep`.
        """
        from watchnext.features.views import ITEM_VIEW, USER_VIEW, WRITTEN_AT, feast_objects

        self.repository.describe()
        if is_local(self.shared):  # Half-written files may name a user who is to be forgotten.
            for file in self.shared.rglob(".*.parquet.*.tmp"):
                remove(file)
        is_online, now, count = self.is_online(self.origin()), datetime.now(UTC), 0
        with self._changing(items.origin) as online:
            # It stays after a crash, and says from when the offline files are not to be trusted.
            marker = self.shared / "refreshing"
            if (cut_off := read(marker)) is None:
                with replacing(marker) as scratch:
                    scratch.write_text(now.isoformat())
            with warnings.catch_warnings():
                # Feast calls on-demand views experimental on each apply.
                warnings.simplefilter("ignore")
                self.feast.apply(feast_objects(self.shared / "offline", items.rows.schema))
            for view, key, parts, file in (
                (USER_VIEW, c.USER, users, self.users_file),
                (ITEM_VIEW, c.ITEM, [items.rows.lazy()], self.items_file),
            ):
                parts = [part.drop(_ATTRIBUTES) for part in parts]
                before = parts[0].clear()
                if file.exists():
                    before = pl.scan_parquet(str(file), glob=False).drop(_ATTRIBUTES)
                anew = from_scratch or before.collect_schema() != parts[0].collect_schema()
                folder = self.shared / "offline" / view
                if cut_off:
                    since = datetime.fromisoformat(cut_off.decode())
                    for left in written_since(folder, since):
                        # A row goes offline first, so these name all that no snapshot lists.
                        ids = pl.scan_parquet(str(left), glob=False).select(key)
                        strays = ids.join(before.select(key), on=key, how="anti").collect()
                        online.delete(view, strays[key])
                        remove(left)
                offline = OfflineRows(folder, now, keep, anew, whole=bool(cut_off))
                pairs = _beside(parts, before, key)
                for rows, old in track(pairs, f"Writing {view} to Feast", len(parts)):
                    changed = rows if anew or cut_off or old.is_empty() else _changed(rows, old)
                    kept = rows if offline.whole else changed
                    offline.add(kept.with_columns(pl.lit(now).alias(WRITTEN_AT)))
                    gone = old.select(key).join(rows, on=key, how="anti")[key]
                    online.delete(view, gone)
                    for batch in (changed if is_online else rows).iter_slices(WRITE_BATCH):
                        online.write(view, batch, key, now)
                    count += len(changed) + len(gone)
                offline.prune()
            with replacing(self.users_file) as scratch:
                pl.concat(users).sink_parquet(scratch, row_group_size=WRITE_BATCH)
            items.write(self.items_file)
            remove(marker)
        return count

    @contextmanager
    def _changing(self, origin: Mapping[str, Any]) -> Iterator[Any]:
        """Yields the online store's writer, with a note beside the rows of how far it has come."""
        repository = self.repository
        state = FILLING if (repository.note() or FILLING).startswith(FILLING) else CHANGING
        repository.leave_note(ours := f"{state} {uuid.uuid4().hex}")
        try:
            with (
                repository.reaching(),
                reaching(self.shared),
                closing(repository.rows(self.feast.config)) as online,
            ):
                yield online
        except sqlite3.Error as error:
            raise StoreError(
                f"Cannot write {repository}: {error}. Nothing was lost: make room, or close what "
                "holds that file, and run the command again."
            ) from None
        if (found := repository.note()) != ours:
            repository.leave_note(state if found else FILLING)
            raise StoreError(
                f"{repository} was emptied or written by another during the refresh. Ingest again."
            )
        repository.leave_note(_digest(origin))


def _digest(origin: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(origin, sort_keys=True).encode()).hexdigest()


def _beside(
    parts: Sequence[pl.LazyFrame], before: pl.LazyFrame, key: str
) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """Each part, with the earlier rows of its range of ids. The ranges leave out no id."""
    rest = before
    for part in parts[:-1]:
        if len(rows := part.collect()):
            yield rows, rest.filter(pl.col(key) <= rows[key][-1]).collect()
            rest = before.filter(pl.col(key) > rows[key][-1])
    yield parts[-1].collect(), rest.collect()


def _changed(rows: pl.DataFrame, old: pl.DataFrame) -> pl.DataFrame:
    return rows.filter(~rows.hash_rows().is_in(old.hash_rows().implode()))
