"""The Parquet lake: numbered batches of events, partitioned by day, and attribute versions.

manifest.json                     which batches count
events/day=D/DIGEST.parquet       named by content, so a day exported twice is stored once
batches/N/partitions.json         the day files that batch N holds
batches/N/*.parquet, rejected.csv its item and user rows, and the rows that it set aside
versions/*.parquet                derived from those rows
"""

import hashlib
import json
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Final

import polars as pl

from watchnext.components.data.manifest import Batch, Manifest
from watchnext.components.data.mapping import Mapping
from watchnext.components.data.merge import merge_events
from watchnext.components.data.schema import KEY, REQUIRED, Table, event_type, feedback_in
from watchnext.components.data.tombstones import Tombstones, tombstone
from watchnext.components.data.versions import no_versions, upsert
from watchnext.core import columns as c
from watchnext.core.errors import DataError
from watchnext.core.files import THREADS, is_local, move_in, reaching, remove, replacing
from watchnext.core.workspace import Workspace

PARTITIONS: Final = "partitions.json"
REJECTED: Final = "rejected.csv"


class Lake:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.root = workspace.lake
        self.staging = workspace.state / "staged"
        self.reports = workspace.state / "validation"

    def events(self) -> pl.DataFrame:
        """Every impression and search, merged by key and sorted by time."""
        return self.merged(self.stored().collect())

    def stored(self) -> pl.LazyFrame:
        """Every row of events, before merging."""
        batches = self.batches()
        return self.scan(self.partitions(batches), self.columns(batches))

    def merged(self, rows: pl.DataFrame) -> pl.DataFrame:
        """`rows` must hold all the stored rows of each user that they name."""
        if c.CLICK in rows and _only_watches(self.batches()):
            # Served lists brought a click column to a log whose rows were all watches.
            watched = pl.when(pl.col(c.ITEM).is_not_null()).then(pl.lit(1, pl.Float32))
            rows = rows.with_columns(pl.col(c.CLICK).fill_null(watched))
        return merge_events(rows, feedback_in(rows.columns))

    def items(self) -> pl.DataFrame:
        return self._mapped("items")

    def users(self) -> pl.DataFrame:
        return self._mapped("users")

    def versions(self, table: Table) -> pl.DataFrame:
        """Every version of every row, sorted by id and then by `valid_from`."""
        name = self.manifest().versions.get(table)
        if name is None:
            return no_versions(KEY[table])
        return _rows(self.root / "versions" / name)

    def batches(self) -> list[Batch]:
        return self.manifest().live

    def revision(self) -> int:
        """Rises whenever something is taken out."""
        return self.manifest().revision

    def cursor(self) -> dict[str, Any] | None:
        """How far the service's inbox has been ingested."""
        return self.manifest().cursor

    def end(self) -> datetime | None:
        return max((batch.end for batch in self.batches() if batch.end), default=None)

    def fingerprint(self) -> str:
        """A digest of the content, however it was split into batches. It reads the whole lake."""
        digest = hashlib.sha256()
        for frame in (self.events(), self.items(), self.users()):
            names = sorted(frame.columns)
            digest.update(repr(names).encode())
            digest.update(frame.select(names).hash_rows().to_numpy().tobytes())
        return digest.hexdigest()[:16]

    def manifest(self) -> Manifest:
        return Manifest.read(self.root / "manifest.json")

    def folder(self, number: int) -> Path:
        return self.root / "batches" / f"{number:06d}"

    def partitions(self, batches: Iterable[Batch]) -> list[str]:
        """The day files of these batches, oldest day first."""
        asked = [(self.folder(batch.number), batch.created) for batch in batches]
        with ThreadPoolExecutor(THREADS) as pool:
            lists = list((map if is_local(self.root) else pool.map)(_day_files, asked))
        return sorted({name for names in lists for name in names}, key=lambda n: (period_of(n), n))

    def columns(self, batches: Iterable[Batch]) -> list[str]:
        return sorted({*REQUIRED["events"], *(name for b in batches for name in b.columns)})

    def scan(self, partitions: list[str], columns: list[str]) -> pl.LazyFrame:
        """Rows as they were stored, not merged."""
        schema = {name: event_type(name) for name in columns}
        if not partitions:
            return pl.LazyFrame(schema=schema)
        return pl.scan_parquet(
            [f"{self.root}/events/{name}" for name in partitions],
            schema=schema,
            missing_columns="insert",
            extra_columns="ignore",
            hive_partitioning=False,
            glob=False,
        )

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Holds the workspace's lock, and reports a full disk as what it is."""
        with self.workspace.writing(), reaching(self.root):
            try:
                yield
            except pl.exceptions.ComputeError as error:
                if "os error" not in str(error):
                    raise
                cause = str(error).rpartition(": ")[2]
                raise DataError(
                    f"Could not write in {self.workspace.state}: {cause}. Nothing was lost: "
                    "make room and run the command again."
                ) from None

    def add(self, staged: Path, batch: Batch) -> Batch:
        """Moves a staged batch in. None of it counts until the manifest is replaced."""
        with self.changing():
            manifest = self.manifest()
            if not manifest.batches:
                self._save(manifest)
            batch = batch.model_copy(update={"number": len(manifest.batches) + 1})
            folder = self.folder(batch.number)
            if folder.exists():
                self._sweep(manifest)
            # The batch's folder comes first: if it is there next time, the rest is swept too.
            move_in({file: folder / file.name for file in sorted(staged.glob("*.*"))})
            days = staged.glob("events/*/*.parquet")
            move_in({file: self.root / file.relative_to(staged).as_posix() for file in days})
            remove(staged)
            self._fold(manifest, [batch])
            manifest.batches.append(batch)
            manifest.cursor = manifest.cursor if batch.cursor is None else batch.cursor
            self._save(manifest)
            self._sweep_versions(manifest)
        return batch

    def undo(self, number: int) -> Batch:
        """Takes a batch out. Rows that another batch also brought stay."""
        with self.changing():
            manifest = self.manifest()
            batch = next((batch for batch in manifest.live if batch.number == number), None)
            if batch is None:
                raise DataError(
                    f"The lake has no batch {number}. `watchnext ingest --list` shows its batches."
                )
            batch.undone = True
            # A staged batch may count on day files that are about to go.
            remove(self.staging)
            if batch.live and batch.readings:
                # The service's rows only shared a batch with the bad export: take them again.
                earlier = [b.cursor for b in manifest.batches[: number - 1] if b.cursor is not None]
                manifest.cursor = earlier[-1] if earlier else None
            manifest.versions = {}
            self._fold(manifest, manifest.live)
            manifest.revision += 1
            self._save(manifest)
            self._sweep(manifest)
        return batch

    def forget(self, user_id: str) -> int:
        """Erases a user for good, and returns the number of rows removed. Safe to repeat."""
        with self.changing():
            manifest = self.manifest()
            manifest.forgotten = sorted({*manifest.forgotten, tombstone(manifest.salt, user_id)})
            self._save(manifest)
            self._sweep(manifest)
            for folder in (self.staging, self.reports, self.workspace.scratch):
                remove(folder)
            removed = 0
            for file in self._files_with(user_id, manifest):
                rows = _rows(file)
                kept = rows.filter(pl.col(c.USER) != user_id)
                removed += rows.height - kept.height
                with replacing(file) as scratch:
                    kept.write_parquet(scratch)
            for file in self.root.glob(f"batches/*/{REJECTED}"):
                rows = pl.read_csv(file.read_bytes(), infer_schema=False)
                reason = pl.col("reason").str.replace_all(f"'{user_id}'", "''", literal=True)
                with replacing(file) as scratch:
                    rows.with_columns(reason).write_csv(scratch)
            manifest.revision += 1
            self._save(manifest)
        return removed

    def publish_tombstones(self, manifest: Manifest) -> None:
        if manifest.forgotten:
            Tombstones(self.workspace).publish(manifest.salt, manifest.forgotten)

    def without_forgotten(self, rows: pl.DataFrame) -> pl.DataFrame:
        manifest = self.manifest()
        if not manifest.forgotten or c.USER not in rows:
            return rows
        tombstones = set(manifest.forgotten)
        users = rows[c.USER].drop_nulls().unique()
        erased = [user for user in users if tombstone(manifest.salt, user) in tombstones]
        return rows.filter(~pl.col(c.USER).is_in(erased).fill_null(False))

    def _mapped(self, table: Table) -> pl.DataFrame:
        """An attribute that is taken out of the settings, perhaps for leaking, leaves at once."""
        mapping = Mapping.of(self.workspace.settings, table)
        readings = [r for b in self.batches() for r in b.readings if r.table == table]
        removed = {name for reading in readings for name in reading.columns} - {*mapping.columns}
        removed = removed - {c.VALID_FROM} if mapping.source.path else set()
        return self.versions(table).drop(removed, strict=False)

    def _files_with(self, user_id: str, manifest: Manifest) -> list[Path]:
        files = [self.root / "events" / name for name in self.partitions(manifest.live)]
        files += [*self.root.glob("batches/*/users*"), *self.root.glob("versions/users*")]
        if not files:
            return []
        users = pl.scan_parquet(
            list(map(str, files)),
            schema={c.USER: pl.String},
            extra_columns="ignore",
            hive_partitioning=False,
            include_file_paths="file",
            glob=False,
        )
        holding = users.filter(pl.col(c.USER) == user_id).select("file").unique().collect()
        named = {str(file): file for file in files}
        return [named[name] for name in holding["file"]]

    def _fold(self, manifest: Manifest, batches: list[Batch]) -> None:
        """Applies the batches' item and user rows to the manifest's versions, in new files."""
        tables: dict[Table, pl.DataFrame] = {}
        for batch in batches:
            for upload in batch.uploads:
                table = upload.table
                if table not in tables:
                    known = table in manifest.versions
                    tables[table] = self.versions(table) if known else no_versions(KEY[table])
                rows = _rows(self.folder(batch.number) / upload.file)
                tables[table] = upsert(tables[table], rows, KEY[table], upload.form)
        for table, versions in tables.items():
            manifest.versions[table] = f"{table}-{uuid.uuid4().hex}.parquet"
            with replacing(self.root / "versions" / manifest.versions[table]) as scratch:
                versions.write_parquet(scratch)

    def _save(self, manifest: Manifest) -> None:
        with self.workspace.writing():  # which proves that the lock was not lost meanwhile
            manifest.write(self.root / "manifest.json")
        self.publish_tombstones(manifest)

    def _sweep(self, manifest: Manifest) -> None:
        """Deletes what an undone batch or an interrupted command left behind."""
        partitions = {self.root / "events" / name for name in self.partitions(manifest.live)}
        for file in {*self.root.glob("events/*/*"), *self.root.glob("batches/*/.*")} - partitions:
            remove(file)
        folders = {self.folder(batch.number) for batch in manifest.live}
        for folder in set(self.root.glob("batches/*")) - folders:
            remove(folder)
        self._sweep_versions(manifest)

    def _sweep_versions(self, manifest: Manifest) -> None:
        for file in self.root.glob("versions/*"):
            if file.name not in manifest.versions.values():
                remove(file)


def _only_watches(batches: list[Batch]) -> bool:
    from_sources = [batch.profile for batch in batches if "rows" in batch.profile]
    return bool(from_sources) and not any(f"{c.CLICK}.count" in p for p in from_sources)


def period_of(partition: str) -> str:
    """The day, or the month, that a partition's name gives."""
    return partition.partition("/")[0].partition("=")[2]


def _rows(file: Path) -> pl.DataFrame:
    return pl.read_parquet(str(file), glob=False, hive_partitioning=False)


@lru_cache(maxsize=100_000)
def _day_files(batch: tuple[Path, datetime]) -> list[str]:
    """A batch never changes. Its time tells it from one of a lake that was here before."""
    with reaching(batch[0]):
        return list(json.loads((batch[0] / PARTITIONS).read_bytes()))
