"""Decides which files and rows at the sources are new, and reads them."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from watchnext.components.data.database import Query, is_database
from watchnext.components.data.files import LINE, find_files, read_chunks
from watchnext.components.data.infer import infer_attributes
from watchnext.components.data.manifest import Manifest, Reading
from watchnext.components.data.mapping import REASON, Mapping
from watchnext.components.data.schema import EVENT_TYPE, FOLLOWS, READ_ONLY, TABLES, Table, plain
from watchnext.core import columns as c
from watchnext.core.errors import DataError, SettingsError
from watchnext.core.progress import track
from watchnext.core.workspace import Workspace

log = logging.getLogger(__name__)


@dataclass
class Arrival:
    reading: Reading
    rows: pl.DataFrame
    rejected: pl.DataFrame


@dataclass
class _Candidate:
    reading: Reading
    mapping: Mapping
    path: Path | None
    named: bool


def read_new(
    workspace: Workspace, manifest: Manifest, named: dict[Table, str | Path | None]
) -> list[Arrival]:
    """Reads each table from the path named for it, or else from its configured source."""
    candidates = [
        candidate
        for table in TABLES
        for candidate in _candidates(workspace, manifest, table, named[table])
    ]
    held = _held_back(manifest, candidates)
    wanted = [x for x in candidates if x.named or _identity(x.reading) not in held]
    read = [
        (candidate, arrival)
        for candidate in track([x for x in wanted if _is_new(manifest, x)], "Reading")
        if (arrival := _read(workspace, manifest, candidate)) is not None
    ]
    for table in TABLES:
        configured = [pair for pair in read if pair[0].reading.table == table and not pair[0].named]
        if configured:
            _require_mapped(manifest, configured[0][0].mapping, [pair[1] for pair in configured])
    return [arrival for _, arrival in read]


def _candidates(
    workspace: Workspace, manifest: Manifest, table: Table, named: str | Path | None
) -> Iterator[_Candidate]:
    settings, root = workspace.settings, workspace.root
    source = getattr(settings.data, table)
    if named is None and source.path is None:
        return
    if named is not None and table != "events" and source == type(source)():
        source = infer_attributes(table, named, Path.cwd())
        data = settings.data.model_copy(update={table: source})
        settings = settings.model_copy(update={"data": data})
    mapping = Mapping.of(settings, table, standard=named is not None)
    configured = Mapping.of(settings, table)
    common = Reading(
        table=table, name="", settings=_settings(configured), columns=list(configured.columns)
    )
    if named is None and is_database(source.path):
        digest = hashlib.sha256(f"{source.query} {source.incremental}".encode()).hexdigest()
        reading = common.model_copy(update={"name": source.path, "digest": digest})
        yield _Candidate(reading, mapping, None, False)
        return
    digests = {(r.name, r.stamp): r.digest for batch in manifest.batches for r in batch.readings}
    for path in find_files(source.path, root) if named is None else find_files(named, Path.cwd()):
        name = str(path.relative_to(root) if path.is_relative_to(root) else path)
        stamp = _stamp(path)
        digest = digests.get((name, stamp)) or _digest(path)
        reading = common.model_copy(update={"name": name, "digest": digest, "stamp": stamp})
        yield _Candidate(reading, mapping, path, named is not None)


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _settings(mapping: Mapping) -> list[str]:
    """Everything that decides how a row is read, one fact a line."""
    facts = [f"columns.{name}={plain(column)}" for name, column in mapping.columns.items()]
    facts += [f"columns.{stored}=" for stored in mapping.context.values()]
    elsewhere = {"path", "query", "incremental", "columns", "categorical", "numeric"}
    for key, value in mapping.source.model_dump(exclude=elsewhere, exclude_defaults=True).items():
        entries = value.items() if isinstance(value, dict) else [("", value)]
        facts += [f"{key}.{name}={json.dumps(entry, sort_keys=True)}" for name, entry in entries]
    if mapping.table != "events":
        facts += [f"kinds.{name}={mapping.kinds[name]}" for name in mapping.columns]
    return sorted(facts)


def _identity(reading: Reading) -> tuple[str, ...]:
    return (reading.table, reading.digest, *reading.settings)


def _held_back(manifest: Manifest, candidates: list[_Candidate]) -> set[tuple[str, ...]]:
    """An undone batch stays out for as long as reading its files again would only repeat it."""
    present = {_identity(x.reading) for x in candidates if x.path and not x.named}
    returned = {_identity(reading) for batch in manifest.live for reading in batch.readings}
    held: set[tuple[str, ...]] = set()
    for batch in manifest.batches:
        files = {_identity(reading) for reading in batch.readings}
        if batch.undone and files <= present and files - returned:
            held |= files - returned
            log.warning(
                "Left out %s, unchanged since batch %d was undone. To take a file again, name it "
                "with --events, --items or --users.",
                ", ".join(reading.name for reading in batch.readings),
                batch.number,
            )
    return held


def _is_new(manifest: Manifest, candidate: _Candidate) -> bool:
    now = candidate.reading
    earlier = [(b.number, r) for b in manifest.live for r in b.readings if r.table == now.table]
    if candidate.path is None:
        return True
    if now.table != "events":
        # A table can go back to an earlier state, so only its latest reading counts.
        latest = [reading for _, reading in earlier if reading.name == now.name][-1:]
        return candidate.named or list(map(_identity, latest)) != [_identity(now)]
    same = [(number, reading) for number, reading in earlier if reading.digest == now.digest]
    if not same:
        return True
    number, before = same[-1]
    if _only_adds(before.settings, now.settings):
        return True
    if before.settings != now.settings:
        log.warning(
            "Batch %d read %s under other settings. To apply the new ones to it, run "
            "`watchnext ingest --undo %d` and ingest again.",
            *(number, now.name, number),
        )
    return False


def _only_adds(before: list[str], now: list[str]) -> bool:
    """Whether reading a file again would add to its rows, rather than contradict them."""

    def columns(facts: Iterable[str]) -> set[str]:
        return {f.partition("=")[0].removeprefix("columns.") for f in facts if f[:8] == "columns."}

    added = set(now) - set(before)
    fresh = columns(added)
    about_fresh = [f"{key}.{name}=" for key in ("units", "values") for name in fresh]
    harmless = ("columns.", "event_types.", *about_fresh)
    # A request id, or impressions for actions to attach to, would give a row a second key.
    return (
        set(before) < set(now)
        and all(fact.startswith(harmless) and not fact.endswith('="impression"') for fact in added)
        and not fresh & {c.REQUEST, EVENT_TYPE}
    )


def _read(workspace: Workspace, manifest: Manifest, candidate: _Candidate) -> Arrival | None:
    reading, mapping, path = candidate.reading, candidate.mapping, candidate.path
    origin = str(path or reading.name)
    if path is None:
        tables = _read_query(
            Query(mapping.source, workspace.root, reading.table), manifest, candidate
        )
        if tables is None:
            return None
        rows, rejected = tables
    elif not path.stat().st_size and not candidate.named and not _alone(workspace, candidate):
        return None
    else:
        rows, rejected = mapping.read(read_chunks(path, mapping.source, mapping.is_header), origin)
        if _stamp(path) != reading.stamp:
            raise DataError(f"{path} changed while it was being read. Ingest when it is complete.")
        if not (rows.height or rejected.height) and (
            candidate.named or _alone(workspace, candidate)
        ):
            raise DataError(f"{path} has no rows under its header. Export it again.")
    reading.rows, reading.rejected = rows.height + rejected.height, rejected.height
    if reading.table == "events" and rows.height:
        _require_consistent(manifest, candidate, rows)
    return Arrival(reading, rows, rejected.select(source=pl.lit(origin), line=LINE, reason=REASON))


def _alone(workspace: Workspace, candidate: _Candidate) -> bool:
    """In a folder, an empty file is only a quiet hour."""
    return (workspace.root / Path(str(candidate.mapping.source.path)).expanduser()).is_file()


def _read_query(
    query: Query, manifest: Manifest, candidate: _Candidate
) -> tuple[pl.DataFrame, pl.DataFrame] | None:
    now = candidate.reading
    same = [
        (batch.undone, reading)
        for batch in manifest.batches
        for reading in batch.readings
        if reading.name == now.name and _identity(reading) == _identity(now)
    ]
    since = [reading.marks[0] for undone, reading in same if reading.marks and not undone]
    # The rows of an undone batch are still in the database, and must not come back.
    after = [reading.marks[1] for undone, reading in same if reading.marks and undone]
    chunks = query.chunks(since[-1] if since else None, after[-1] if after else None)
    rows, rejected = candidate.mapping.read(chunks, now.name)
    now.marks = query.marks()
    now.stamp = f"{rows.hash_rows().sort().implode().hash().item()} {rejected.height}"
    return None if same and same[-1][1].stamp == now.stamp else (rows, rejected)


def _require_consistent(manifest: Manifest, candidate: _Candidate, rows: pl.DataFrame) -> None:
    """Under a new time zone or unit, a file that has grown would bring its history in twice."""
    now, start = candidate.reading, rows.select(pl.col(c.TIME).min()).item()
    numbers = [
        str(batch.number)
        for batch in manifest.live
        for before in batch.readings
        if (before.table, before.name) == (now.table, now.name)
        and (candidate.path or before.digest == now.digest)
        and before.settings != now.settings
        and not _only_adds(before.settings, now.settings)
        and batch.end is not None
        and start <= batch.end
    ]
    if numbers:
        raise SettingsError(
            f"data.events has changed since {now.name} was read, and its rows overlap those "
            f"already in the lake. Take out batch {', '.join(numbers)} with `watchnext ingest "
            "--undo`, or give only the later rows, in another file or query."
        )


def _require_mapped(manifest: Manifest, mapping: Mapping, arrivals: list[Arrival]) -> None:
    """An old file may lack a column that was added later, but a mistyped name is in none."""
    table, source = mapping.table, mapping.source
    attributes = [*getattr(source, "categorical", []), *getattr(source, "numeric", [])]
    wanted = {name: f"data.{table}.columns.{name}" for name in source.columns}
    wanted |= {plain(name): f"the attributes in data.{table}" for name in attributes}
    found = {EVENT_TYPE if n == FOLLOWS else n for a in arrivals for n in a.rows.columns}
    for batch in manifest.live:
        found.update(name for r in batch.readings if r.table == table for name in r.columns)
    for name, key in wanted.items():
        if not {name, mapping.context.get(name)} & found and name not in set(READ_ONLY) - {
            EVENT_TYPE
        }:
            raise SettingsError(
                f"{source.path} has no column {mapping.columns[name]}. Check {key}."
            )
