"""Tries each store that a workspace is set to use, and says what to fix. Imports no Prefect."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Literal

import httpx
import polars as pl

from watchnext.components.cluster.connection import connect, require_room
from watchnext.components.data.inbox import Inbox
from watchnext.components.data.lake import Lake
from watchnext.components.experiments.record import DeploymentRecord
from watchnext.components.training.registry import Registry
from watchnext.components.training.tracking_settings import (
    TRACKING_FILE,
    load_tracking_settings,
    sqlite_file,
)
from watchnext.core import files
from watchnext.core.addresses import cause_of, without_credentials
from watchnext.core.errors import StoreError, WatchnextError
from watchnext.core.postgres import SCHEMA, Postgres
from watchnext.core.workspace import Workspace
from watchnext.features.store import Store
from watchnext.flows.environment import prefect_url

MAX_SKEW_SECONDS: Final = 5
State = Literal["ok", "warning", "failed"]
Said = Iterator[tuple[State, str]]


@dataclass(frozen=True)
class Finding:
    store: str
    state: State
    message: str


def examine(workspace: Workspace) -> Iterator[Finding]:
    """It changes nothing, apart from a small file that it writes to each bucket and deletes."""
    checks: dict[str, Callable[[Workspace], Said]] = {
        "database": _database,
        "online": _online,
        "files": _files,
        "mlflow": _mlflow,
        "prefect": _prefect,
        "ray": _ray,
        "machines": _machines,
    }
    for name, check in checks.items():
        try:
            for state, message in check(workspace):
                yield Finding(name, state, without_credentials(message))
        except (WatchnextError, OSError) as error:
            yield Finding(name, "failed", without_credentials(" ".join(str(error).split())))


def _database(workspace: Workspace) -> Said:
    if not (written := workspace.settings.stores.database):
        Inbox(workspace).ends()
        DeploymentRecord(workspace).read()
        yield "ok", f"SQLite and files in {workspace.state}"
        return
    database = Postgres(written, "", [])
    with database.reaching(), closing(database.connect()) as connection:

        def ask(expression: str) -> Any:
            return connection.execute(f"SELECT {expression}").fetchone()[0]

        may_create = ask(
            f"coalesce(has_schema_privilege(to_regnamespace('{SCHEMA}')::oid, 'CREATE'), "
            "has_database_privilege(current_database(), 'CREATE'))"
        )
        faults = {
            "is read-only. Name the primary": ask("current_setting('transaction_read_only')::bool"),
            "is not in UTF8. Create a database that is": ask("getdatabaseencoding() <> 'UTF8'"),
            "does not let this user create tables. Grant it CREATE there": not may_create,
        }
        durable = ask("current_setting('fsync')::bool")
        skew = abs(float(ask("extract(epoch FROM clock_timestamp())")) - time.time())
        version = connection.info.server_version // 10_000
    for fault in filter(faults.get, faults):
        raise StoreError(f"{database} {fault}.")
    yield "ok", f"PostgreSQL {version} at {database}"
    if not durable:
        yield "warning", "A power cut would lose acknowledged events. Set fsync = on."
    if skew > MAX_SKEW_SECONDS:
        yield "warning", f"Its clock and this machine's are {skew:.0f} s apart. Run NTP on both."


def _online(workspace: Workspace) -> Said:
    stores = workspace.settings.stores
    repository, info = Store(workspace.feast, stores).repository, dict[str, Any]()
    if stores.online:
        with repository.reaching():
            info = repository.redis.info()  # type: ignore[assignment,unused-ignore]
        if info.get("cluster_enabled") or info.get("role") == "slave":
            raise StoreError(f"{repository} is a cluster or a replica. Name a single primary.")
    yield "ok", f"Redis {info['redis_version']} at {repository}" if info else str(repository)
    if info.get("maxmemory") and info["maxmemory_policy"].startswith("allkeys"):
        yield "warning", "Evicted users would pass for new. Set maxmemory-policy noeviction."
    if info and not info.get("aof_enabled"):
        yield "warning", "A restart may lose rows until the next ingest. Set appendonly yes."
    try:
        origin = (store := Store.of(workspace)).origin()
    except WatchnextError:  # which the check of the files reports
        return
    if origin and not store.is_online(origin):
        yield "warning", "It lacks the latest features. Unless one is running, `watchnext ingest`."


def _files(workspace: Workspace) -> Said:
    if not files.is_local(workspace.files):
        _try_bucket(workspace.scratch)
    elif not os.access(workspace.state if workspace.state.exists() else workspace.root, os.W_OK):
        raise StoreError(f"This user cannot write in {workspace.state}. Change its owner.")
    batches = Lake(workspace).batches()
    yield "ok", f"{workspace.files}, with {len(batches):,} batches in the lake"
    own = workspace.state / workspace.lake.name
    if not batches and not files.is_local(workspace.files) and own.exists():
        yield "warning", f"{own} is no longer read. Copy it to {workspace.lake} before you ingest."


def _try_bucket(folder: Path) -> None:
    """Polars has an S3 client of its own, so both must get in."""
    probe = folder / f"doctor-{uuid.uuid4().hex}.parquet"
    with files.replacing(probe) as scratch:
        pl.DataFrame({"probe": [1]}).write_parquet(scratch)
    try:
        with files.reaching(probe):
            pl.read_parquet(str(probe), glob=False)
    finally:
        files.remove(probe)


def _mlflow(workspace: Workspace) -> Said:
    registry = Registry(workspace)
    settings, versions = registry.store.settings, {found.version for found in registry.versions()}
    if not registry.store.is_unborn(settings.tracking_uri):
        with registry.store.connected() as client:
            client.get_experiment_by_name(settings.experiment)
    if not files.is_local(location := settings.artifact_location or ""):
        _try_bucket(files.in_bucket(location))
    yield "ok", f"{settings.tracking_uri} has {len(versions):,} versions of {registry.name}"
    try:
        live = DeploymentRecord(workspace).read()
    except WatchnextError:  # which the check of the database reports
        return
    for version in filter(None, (live.champion, live.challenger)):
        if version not in versions:
            yield "warning", f"Version {version} serves, but a new machine could not fetch it."


def _prefect(workspace: Workspace) -> Said:
    if not (url := prefect_url(workspace)):
        yield "ok", "started by each command that needs it"
        return
    try:
        reply = httpx.get(f"{url.rstrip('/')}/ready", timeout=10)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        problem = cause_of(error, url)
    else:
        # A server that asks for a key is there, and its keys are Prefect's own business.
        is_api = "json" in reply.headers.get("content-type", "")
        if reply.status_code in (401, 403) or (reply.is_success and is_api):
            yield "ok", url
            return
        problem = f"it answered {reply.status_code}"
    raise StoreError(f"Cannot use {url}: {problem}. Check that it is up, and ends in /api.")


def _ray(workspace: Workspace) -> Said:
    if not (compute := workspace.settings.compute).ray:
        return
    connect(compute)
    require_room(compute, compute.workers)
    yield "ok", f"{compute.ray} has room for {compute.workers} workers"
    if files.is_local(workspace.files):
        yield "warning", f"Each node must mount {workspace.root}. Or else set stores.files."


def _machines(workspace: Workspace) -> Said:
    stores = workspace.settings.stores
    own = [f"stores.{key}" for key in ("database", "online", "files") if not getattr(stores, key)]
    if len(own) == 3:
        yield "ok", "one"
        return
    tracking = load_tracking_settings(workspace.root)
    if sqlite_file(tracking.registry_uri or tracking.tracking_uri):
        own.append(f"tracking_uri in {TRACKING_FILE}")
    elif (tracking.artifact_location or "").startswith("file:"):
        own.append(f"artifact_location in {TRACKING_FILE}")
    if own:
        yield "warning", f"Use only one. For more, also share {', '.join(own)}."
    else:
        yield "ok", "any number: every store is shared"
