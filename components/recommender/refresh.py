"""From the lake to the log in memory, and from there to Feast."""

import hashlib
from datetime import timedelta
from typing import Any

import polars as pl

from watchnext.components.data.lake import Lake
from watchnext.components.data.mapping import Mapping
from watchnext.components.recommender.partitions import partitioned_rows, stored_rows
from watchnext.core.errors import DataError
from watchnext.core.workspace import Workspace
from watchnext.features.log import Log
from watchnext.features.store import Snapshot, Store


def load_log(workspace: Workspace, asked: pl.DataFrame | None = None) -> Log:
    lake = Lake(workspace)
    if not lake.batches():
        raise DataError(f"{workspace.root} has no data yet. Run `watchnext ingest` first.")
    return Log(lake.events(), lake.items(), lake.users(), workspace.settings, asked)


def refresh_features(workspace: Workspace, log: Log | None = None) -> int:
    """Brings Feast up to date with the lake, and says how many rows that took."""
    with Lake(workspace).changing():
        store, origin = Store.of(workspace), feature_origin(workspace)
        before = store.origin()
        if before == origin and store.is_online(origin):
            return 0
        rebuilt = any(before.get(key) != origin[key] for key in ("revision", "settings"))
        lake, keep = Lake(workspace), timedelta(workspace.settings.data.offline_days)
        if log is None and (size := stored_rows(lake)) > workspace.settings.compute.partition_rows:
            with partitioned_rows(lake, size) as (users, items, layout):
                count = store.write(users, Snapshot(items, layout, origin), rebuilt, keep)
        else:
            log = log or Log(lake.events(), lake.items(), lake.users(), workspace.settings)
            count = store.refresh(log, origin, rebuilt, keep)
        if origin["plugins"] or before.get("plugins"):
            from watchnext.components.plugins.views import publish

            publish(workspace, store.feast)
        return count


def feature_origin(workspace: Workspace) -> dict[str, Any]:
    """All that the stored features depend on."""
    lake, settings = Lake(workspace), workspace.settings
    objectives = {n: o.model_dump(exclude={"weight"}) for n, o in settings.logged.items()}
    limits = settings.features.model_dump(exclude={"context"})
    # Where an export lies and how it is spelled change nothing that the lake already holds.
    tables = Mapping.of(settings, "items"), Mapping.of(settings, "users")
    chosen = (objectives, limits, [(sorted(t.columns), bool(t.source.path)) for t in tables])
    place = f"{workspace.files} {bool(settings.stores.database)}"
    return {
        "batches": [batch.number for batch in lake.batches()],
        "revision": lake.revision(),
        # Feast's registry holds absolute paths, so a moved workspace must register its views again.
        "place": hashlib.sha256(place.encode(errors="replace")).hexdigest(),
        "cursor": lake.cursor(),
        "plugins": [plugin.digest for plugin in settings.plugins],
        "settings": hashlib.sha256(repr(chosen).encode()).hexdigest(),
    }
