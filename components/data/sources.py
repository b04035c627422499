"""Decides which files and rows at the sources are new, and reads them."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from watchnext.components.data.database import Mark, Query, is_database
from watchnext.components.data.files import LINE, find_files, read_chunks
from watchnext.components.data.infer import infer_attributes
from watchnext.components.data.manifest import Manifest, Reading
from watchnext.components.data.mapping import REASON, Mapping
from watchnext.components.data.schema import TABLES, Table, plain
from watchnext.core.errors import DataError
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
    arrivals = [
        _read(workspace, manifest, candidate)
        for candidate in track([x for x in wanted if _is_new(manifest, x)], "Reading")
    ]
    return [arrival for arrival in arrivals if arrival is not None]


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
    how = _settings(Mapping.of(settings, table))
    if named is None and is_database(source.path):
        digest = hashlib.sha256(f"{source.query} {source.incremental}".encode()).hexdigest()
        reading = Reading(table=table, name=source.path, digest=digest, settings=how)
        yield _Candidate(reading, mapping, None, False)
        return
    digests = {(r.name, r.stamp): r.digest for batch in manifest.batches for r in batch.readings}
    for path in find_files(source.path, root) if named is None else find_files(named, Path.cwd()):
        name = str(path.relative_to(root) if path.is_relative_to(root) else path)
        stamp = _stamp(path)
        digest = digests.get((name, stamp)) or _digest(path)
        reading = Reading(table=table, name=name, digest=digest, stamp=stamp, settings=how)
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
    harmless = ("columns.", "event_types.", "values.", *(f"units.{name}=" for name in fresh))
    # A request id or a session would give the same impression a second key.
    return (
        set(before) < set(now)
        and all(fact.startswith(harmless) for fact in added)
        and not fresh & {"request_id", "event_type"}
    )


def _read(workspace: Workspace, manifest: Manifest, candidate: _Candidate) -> Arrival | None:
    reading, mapping, path = candidate.reading, candidate.mapping, candidate.path
    earlier = [r for batch in manifest.live for r in batch.readings if r.table == reading.table]
    origin = str(path or reading.name)
    if path is None:
        query = Query(mapping.source, workspace.root, reading.table)
        chunks = query.chunks(_resume_from(earlier, reading))
    elif earlier and reading.table == "events" and not candidate.named and not path.stat().st_size:
        return None
    else:
        chunks = read_chunks(path, mapping.source, mapping.is_header)
    # Old files may lack a column that was added later, but a mistyped name is in no file.
    untried = not candidate.named and not any(r.settings == reading.settings for r in earlier)
    single = path is None or (workspace.root / str(mapping.source.path)).is_file()
    rows, rejected = mapping.read(
        _complete(chunks, mapping, origin) if untried and single else chunks, origin
    )
    if path is None:
        reading.mark = query.mark
    elif _stamp(path) != reading.stamp:
        raise DataError(f"{path} changed while it was being read. Ingest when it is complete.")
    reading.rows, reading.rejected = rows.height + rejected.height, rejected.height
    if not reading.rows and candidate.named:
        raise DataError(f"{origin} has no rows under its header. Export it again.")
    located = rejected.select(source=pl.lit(origin), line=LINE, reason=REASON)
    return Arrival(reading, rows, located)


def _complete(
    chunks: Iterable[pl.DataFrame], mapping: Mapping, origin: str
) -> Iterator[pl.DataFrame]:
    source = mapping.source
    attributes = [*getattr(source, "categorical", []), *getattr(source, "numeric", [])]
    for chunk in chunks:
        found = mapping.locate(chunk.columns, origin)
        for name in (*source.columns, *map(plain, attributes)):
            if name not in found:
                raise mapping.missing(name, chunk.columns, origin)
        yield chunk


def _resume_from(earlier: list[Reading], reading: Reading) -> Mark | None:
    """The mark before last: a slow transaction can commit below a mark that was already taken."""
    marks = [
        r.mark
        for r in earlier
        if r.mark is not None and (r.name, r.digest) == (reading.name, reading.digest)
    ]
    return marks[-2] if len(marks) > 1 else None
