"""What an event, a list and a user cost in each store, on simulated data and loopback servers."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import psutil

from tests.cluster import servers
from watchnext.components.data.inbox import Inbox
from watchnext.components.data.infer import init_workspace
from watchnext.components.data.ingest import commit, stage
from watchnext.components.data.served import Served, ServedLog, new_request_id
from watchnext.components.recommender.refresh import load_log, refresh_features
from watchnext.components.simulation import World, WorldSettings
from watchnext.components.simulation.files import write_log
from watchnext.core.workspace import Workspace
from watchnext.features.clock import wall_clock
from watchnext.features.store import Store

EVENTS, LISTS, READS = 20_000, 5_000, 1_000
Row = tuple[str, float]


def processor_seconds() -> float:
    """Ours and the servers'. Unlike elapsed time, it does not depend on what else is running."""
    spent = time.process_time()
    for server in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            spent += sum(server.cpu_times()[:4])
    return spent


def mean_ms(work: Callable[[Any], Any], arguments: list[Any]) -> float:
    work(arguments[0])
    started = processor_seconds()
    for argument in arguments[1:]:
        work(argument)
    return 1e3 * (processor_seconds() - started) / (len(arguments) - 1)


def journals(workspace: Workspace, events: pl.DataFrame) -> Iterator[Row]:
    inbox, log = Inbox(workspace), ServedLog(workspace)
    rows = events.head(EVENTS).with_columns(pl.col("timestamp").dt.epoch("us")).to_dicts()
    rows = [{name: value for name, value in row.items() if value is not None} for row in rows]
    for size, part in ((100, rows[: EVENTS // 4]), (1_000, rows[EVENTS // 4 :])):
        batches = [part[first : first + size] for first in range(0, len(part), size)]
        rate = size / mean_ms(inbox.add_events, batches) * 1e3
        yield f"events a second into the inbox, {size:,} a commit", rate
    follow = mean_ms(lambda end: inbox.changes(0, end), [inbox.ends().signals] * 4) / 1e3
    yield "events a second that a worker can read back", EVENTS / follow
    users = [row["user_id"] for row in rows[:: EVENTS // READS]]
    start = inbox.ends().signals - 1_000

    def request(user: str) -> None:
        inbox.changes_of(user, start)
        inbox.withdrawn(0)

    yield "ms for a request's two inbox reads", mean_ms(request, users)

    random, now = np.random.default_rng(0), wall_clock()
    videos = events["item_id"].drop_nulls().unique().to_numpy()

    def served() -> Served:
        # The shape of what a list of ten keeps for `explain`, with five objectives and sources.
        detail = {"score": random.random(10), "ranks": random.integers(0, 300, (10, 5))}
        detail["predictions"] = random.random((10, 5), np.float32)
        place = ("recommend", users[0], now, "tv", "home", None, None, None, "control", "champion")
        items = random.choice(videos, 10).tolist()
        return Served(now, new_request_id(now), *place, items=items, detail=detail)

    flushes = [[served() for _ in range(100)] for _ in range(LISTS // 100)]
    yield "lists a second into the served log, 100 a commit", 1e5 / mean_ms(log.append, flushes)
    if workspace.settings.stores.database:

        def size_of(table: str) -> int:
            return int(inbox.query(f"SELECT pg_total_relation_size('{table}')")[0][0])

        yield "bytes an event in the inbox", (size_of("events") + size_of("signals")) / EVENTS
        yield "bytes a list in the served log", size_of("lists") / LISTS


def features(workspace: Workspace) -> Iterator[Row]:
    commit(workspace, stage(workspace))  # type: ignore[arg-type]
    log, store = load_log(workspace), Store.of(workspace)
    refresh_features(workspace, log)
    lake = sum(file.stat().st_size for file in workspace.lake.glob("events/*/*"))
    yield "bytes an event in the lake", lake / len(log.time)
    users = log.users.ids.names[:READS]
    yield "ms for a request's online read", mean_ms(store.read_user, users)
    if workspace.settings.stores.online:
        client: Any = store.repository.redis
        keys = [key for key in client.scan_iter(count=1000) if b"user_id" in key]
        held = sum(client.memory_usage(key, samples=0) for key in keys)
        yield "bytes a user in Redis", held / len(keys)
        yield "  at this many events a user", len(log.time) / len(keys)


def main() -> None:
    if missing := [name for name in ("initdb", "redis-server") if not servers.program(name)]:
        return print(f"Skipped: {' and '.join(missing)} must be installed.")
    os.environ.update({name: value for name, value in servers.SECRETS.items() if "AWS" not in name})
    log = World(WorldSettings(users=1_000, videos=2_000, seed=0)).run(10)
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as data,
        servers.Postgres(data) as postgres,
        servers.Redis(folder) as redis,
    ):
        shared = [
            f"stores.database={postgres.address('postgres', '${DATABASE_PASSWORD}')}",
            f"stores.online=redis://:${{REDIS_PASSWORD}}@{servers.HOST}:{redis.port}",
        ]
        exports, found = write_log(log, Path(folder), "parquet"), []
        for name, overrides in (("embedded", []), ("shared", shared)):
            workspace = init_workspace(Path(folder, name), *exports, overrides=overrides).workspace
            found.append(dict([*journals(workspace, log.events), *features(workspace)]))
    print(f"{'':<52}{'embedded':>10}{'shared':>10}")
    for name in found[1]:
        cells = (f"{x:,.{2 if x < 10 else 0}f}" if (x := each.get(name)) else "" for each in found)
        print(f"{name:<52}" + "".join(f"{cell:>10}" for cell in cells))
    return None


if __name__ == "__main__":
    main()
