"""Ingest in three steps: stage a batch beside the lake, validate it, commit it."""

import hashlib
import json
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Final

import polars as pl

from watchnext.components.data import drift
from watchnext.components.data.lake import PARTITIONS, REJECTED, Lake, period_of
from watchnext.components.data.manifest import Batch, Upload
from watchnext.components.data.mapping import CLOCK_SKEW
from watchnext.components.data.schema import (
    DESCRIPTIVE,
    KEY,
    REQUIRED,
    TIME_TYPE,
    Table,
    event_type,
    feedback_in,
)
from watchnext.components.data.sources import Arrival, read_new
from watchnext.components.data.versions import Form, upsert
from watchnext.core import columns as c
from watchnext.core.errors import DataError, SettingsError
from watchnext.core.workspace import Workspace

BATCH: Final = "batch.json"
MANY_DAYS: Final = 400
SPARSE_MONTH: Final = 10_000
"""In a batch of many days, such a month shares one file: thousands of tiny ones are slow."""
_HASH: Final = "__hash"
_LIVE: Final = "__live"


def stage(
    workspace: Workspace,
    events: str | Path | None = None,
    items: str | Path | None = None,
    users: str | Path | None = None,
    *,
    live_events: pl.DataFrame | None = None,
    live_items: pl.DataFrame | None = None,
    cursor: dict[str, Any] | None = None,
) -> Path | None:
    """Writes what is new to a folder beside the lake, or returns None when nothing is.

    A table with no path is read from its configured source. The live frames are the service's
    rows, under the lake's names; `cursor` is saved with the batch.
    """
    lake = Lake(workspace)
    with lake.changing():
        arrivals = read_new(
            workspace, lake.manifest(), {"events": events, "items": items, "users": users}
        )
        discard(workspace)
        folder = lake.staging / uuid.uuid4().hex
        folder.mkdir(parents=True)
        batch = Batch(
            created=datetime.now(UTC), readings=[a.reading for a in arrivals], cursor=cursor
        )
        try:
            fresh = _stage_events(lake, folder, batch, arrivals, live_events)
            catalogue = _stage_attributes(lake, folder, batch, arrivals, "items", live_items)
            _stage_attributes(lake, folder, batch, arrivals, "users", None)
            if batch.rejected:
                pl.concat(a.rejected for a in arrivals).write_csv(folder / REJECTED)
            else:
                _require_usable(lake, batch)
            if not (batch.events or batch.items or batch.users or batch.rejected):
                discard(workspace)
                return None
            read = [a.rows for a in arrivals if a.reading.table == "items"]
            batch.profile = drift.profile(lake, fresh, catalogue, read)
            (folder / BATCH).write_text(batch.model_dump_json(), encoding="utf-8")
        except BaseException:
            discard(workspace)
            raise
    return folder


def validate(workspace: Workspace, staged: Path, accept: bool = False) -> Path:
    """Returns the index of the Data Docs. A failed check raises, unless the user accepts it."""
    # Great Expectations takes seconds to import, which an ingest with nothing new is spared.
    from watchnext.components.data.validation import check_batch

    return check_batch(Lake(workspace), staged, describe(staged), accept)


def commit(workspace: Workspace, staged: Path) -> Batch:
    lake = Lake(workspace)
    with workspace.writing():
        batch = describe(staged)
        _require_usable(lake, batch)
        return lake.add(staged, batch)


def describe(staged: Path) -> Batch:
    """What a staged batch holds. It has no number yet."""
    if not (staged / BATCH).is_file():
        raise DataError(f"{staged} was committed or discarded by another command. Ingest again.")
    return Batch.model_validate_json((staged / BATCH).read_bytes())


def discard(workspace: Workspace) -> None:
    shutil.rmtree(Lake(workspace).staging, ignore_errors=True)


def models_trained_on(workspace: Workspace, number: int) -> list[str]:
    manifests = workspace.bundle("").glob("*/manifest.json")
    versions = [
        path.parent.name
        for path in manifests
        if number in json.loads(path.read_bytes()).get("batches", [])
    ]
    return sorted(versions, key=lambda version: (len(version), version))


def _stage_events(
    lake: Lake, folder: Path, batch: Batch, arrivals: list[Arrival], live: pl.DataFrame | None
) -> pl.DataFrame:
    """Writes the day files, and returns the rows from the sources that the lake did not have."""
    frames = [lake.scan([], list(REQUIRED["events"])).collect()]
    frames += [a.rows for a in arrivals if a.reading.table == "events"]
    if live is not None and live.height:
        frames.append(_live_events(live).with_columns(pl.lit(True).alias(_LIVE)))
        batch.live += live.height
    rows = lake.without_forgotten(pl.concat(frames, how="diagonal"))
    present = {column.name for column in rows if column.null_count() < rows.height}
    batch.columns = sorted((present | set(REQUIRED["events"])) - {_LIVE})
    read = rows.height
    rows = rows.with_columns(rows.select(batch.columns).hash_rows().alias(_HASH))
    rows = rows.sort(c.TIME, _HASH)
    rows = rows.filter(
        pl.any_horizontal(pl.col(n).ne_missing(pl.col(n).shift()) for n in (c.TIME, _HASH))
    )

    stored = lake.partitions(lake.batches())
    days = _days(rows, batch.columns)
    (folder / PARTITIONS).write_text(json.dumps(list(days)), encoding="utf-8")
    # Only the days that this batch touches are read back, so memory does not grow with the lake.
    unseen = {name: days[name] for name in sorted(days.keys() - set(stored))}
    touched = set(map(period_of, unseen))
    months = {period[:7] for period in touched}
    overlap = [
        name
        for name, period in zip(stored, map(period_of, stored), strict=True)
        if period in touched or period in months or period[:7] in touched
    ]
    fresh = rows if len(unseen) == len(days) else pl.concat([rows.clear(), *unseen.values()])
    if overlap:
        old = lake.scan(overlap, batch.columns).collect()
        known = old.select(c.TIME, old.hash_rows().alias(_HASH))
        fresh = fresh.join(known, on=[c.TIME, _HASH], how="anti", maintain_order="left")

    def write(name: str) -> None:
        (folder / "events" / name).parent.mkdir(parents=True)
        unseen[name].select(batch.columns).write_parquet(folder / "events" / name)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, unseen))
    batch.events, batch.repeated = fresh.height, read - fresh.height
    if rows.height:
        batch.start, batch.end = rows[c.TIME][0], rows[c.TIME][-1]
    if _LIVE in fresh:
        fresh = fresh.filter(pl.col(_LIVE).is_null())
    return fresh.select(batch.columns)


def _days(rows: pl.DataFrame, columns: list[str]) -> dict[str, pl.DataFrame]:
    """Cuts time-sorted rows into days, each named by its content."""
    days = rows[c.TIME].dt.date().rle().struct.unnest()
    day, count = pl.col("value"), pl.col("len")
    sparse = (pl.len() > MANY_DAYS) & (count.sum().over(day.dt.truncate("1mo")) < SPARSE_MONTH)
    period = pl.when(sparse).then(day.dt.to_string("month=%Y-%m"))
    periods = days.group_by(
        period.otherwise(day.dt.to_string("day=%Y-%m-%d")), maintain_order=True
    ).agg(count.sum())
    hashes, parts, start = rows[_HASH].to_numpy(), {}, 0
    for folder, length in periods.iter_rows():
        content = repr(columns).encode() + hashes[start : start + length].tobytes()
        name = f"{folder}/{hashlib.sha256(content).hexdigest()[:24]}.parquet"
        parts[name] = rows.slice(start, length)
        start += length
    return parts


def _live_events(live: pl.DataFrame) -> pl.DataFrame:
    feedback = feedback_in(live.columns)
    kept = (
        *DESCRIPTIVE,
        *feedback,
        *map(c.happened_at, feedback),
        *filter(c.is_context, live.columns),
    )
    rows = live.select(pl.col(name).cast(event_type(name)) for name in live.columns if name in kept)
    if rows[c.USER].has_nulls() or rows[c.TIME].has_nulls():
        raise DataError("A live event has no user_id or no timestamp.")
    if (rows[c.TIME] > datetime.now(UTC) + CLOCK_SKEW).any():
        raise DataError("A live event is in the future. Check this machine's clock.")
    return rows


def _stage_attributes(
    lake: Lake,
    folder: Path,
    batch: Batch,
    arrivals: list[Arrival],
    table: Table,
    live: pl.DataFrame | None,
) -> pl.DataFrame:
    """Writes item or user rows, and returns the versions that the lake would then hold."""
    uploads = [(a.rows, False) for a in arrivals if a.reading.table == table and a.rows.height]
    if len({tuple(rows.columns) for rows, _ in uploads}) == 1:
        # The files of one export are one table, in which a later file wins.
        uploads = [(pl.concat(rows for rows, _ in uploads), False)]
    if live is not None and live.height:
        uploads.append((live.with_columns(pl.selectors.numeric().cast(pl.Float64)), True))
        batch.live += live.height
    if not uploads and table == "users":
        return pl.DataFrame()
    versions = lake.versions(table)
    before = versions.height
    # An undated row may reflect anything up to the end of the log, so it holds only from there.
    end = pl.lit(max(filter(None, (lake.end(), batch.end)), default=batch.created), TIME_TYPE)
    for index, (rows, partial) in enumerate(uploads):
        dated = c.VALID_FROM in rows
        since = pl.col(c.VALID_FROM).cast(TIME_TYPE).fill_null(end) if dated else end
        rows = lake.without_forgotten(rows).with_columns(since.alias(c.VALID_FROM))
        form: Form = "partial" if partial else "dated" if dated else "current"
        upload = Upload(table=table, file=f"{table}-{index}.parquet", form=form)
        rows.write_parquet(folder / upload.file)
        batch.uploads.append(upload)
        versions = upsert(versions, rows, KEY[table], form)
        if table == "items" and not partial:
            _require_catalogue(versions.unique(c.ITEM, keep="last"))
    setattr(batch, table, versions.height - before)
    return versions


def _require_catalogue(items: pl.DataFrame) -> None:
    if c.AVAILABLE in items and not items[c.AVAILABLE].fill_null(True).any():
        raise DataError(
            "No item would be available. Check data.items.columns.available, and if its values "
            "mean the opposite, map them in data.items.values.available."
        )
    if c.EMBEDDING in items:
        lengths = items[c.EMBEDDING].list.len().drop_nulls().unique().sort().to_list()
        if len(lengths) > 1:
            raise DataError(
                f"The items' embeddings would have lengths {lengths[:5]}. Export all at one length."
            )


def _require_usable(lake: Lake, batch: Batch) -> None:
    """Refuses what no model could be trained on, which accepting a batch does not change."""
    settings, batches = lake.workspace.settings, [*lake.batches(), batch]
    if not any(b.end for b in batches):
        read = ", ".join(r.name for r in batch.readings if r.table == "events")
        raise DataError(
            f"{read} has no events. Export it again, or check data.events in watchnext.yaml."
            if read
            else "The lake has no events. Set data.events.path, or ingest with --events FILE."
        )
    feedback = feedback_in(lake.columns(batches))
    for name in settings.logged:
        if name not in feedback:
            raise SettingsError(
                f"objectives.{name}: the events have no values for {name} (their feedback: "
                f"{', '.join(feedback) or 'none'}). Map it in data.events.columns.{name}, "
                "or remove the objective."
            )
