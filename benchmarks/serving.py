"""The service against the same stages wired by hand, an empty endpoint, and Feast's push.

python -m benchmarks.serving [http] [events] [large] [memory] [stages]

One worker and one load generator share the machine. Catalogues and users are simulated.
"""

import asyncio
import json
import os
import random
import statistics
import sys
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import uvloop

import watchnext
from benchmarks import serving_by_hand
from benchmarks.platforms import LARGE, SMALL, USERS, workspace_of
from watchnext.components.recommender.asks import RecommendAsk
from watchnext.flows.processes import background, free_port

ROOT = Path(__file__).parents[1]
OUT = ROOT / "benchmarks" / "out" / "serving"
SECONDS, CONNECTIONS, EVENT_BATCH, MEMORY_REQUESTS = 8, 48, 100, 200_000


@contextmanager
def served(*words, **environment):
    port, before = free_port(), set(psutil.Process().children(recursive=True))
    environment["BENTOML_HOME"] = str(OUT / "bentoml")
    with background([*words, "--port", str(port)], port, "/readyz", OUT / "log", environment):
        started = set(psutil.Process().children(recursive=True)) - before
        yield Client(port, max(started, key=lambda process: process.memory_info().rss))


def ours(workspace):
    return served("watchnext.cli", "serve", "--workspace", str(workspace.root))


def theirs(service, folder=""):
    target = f"benchmarks.serving_by_hand:{service}"
    options = ("--host", "127.0.0.1", "--working-dir", str(ROOT))
    return served("bentoml", "serve", target, *options, BY_HAND=str(folder), OMP_NUM_THREADS="1")


def recommend():
    return "recommend", {"user_id": f"u{random.randrange(USERS)}", "k": 10}


def events(count=EVENT_BATCH):
    rows = [
        {"user_id": f"u{random.randrange(USERS)}", "item_id": f"v{random.randrange(SMALL)}"}
        | {"event_id": random.randbytes(8).hex(), "click": 1, "watch_seconds": 30}
        for _ in range(count)
    ]
    return "events", {"events": rows}


class Client:
    """Bare HTTP/1.1 over kept connections: a client library would cost as much as the service."""

    def __init__(self, port, worker):
        self.port, self.worker, self.codes = port, worker, Counter()

    async def call(self, connection, path, body):
        (reader, writer), content = connection, json.dumps(body).encode()
        head = f"POST /{path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
        writer.write(f"{head}content-length: {len(content)}\r\n\r\n".encode() + content)
        reply = await reader.readuntil(b"\r\n\r\n")
        self.codes[int(reply[9:12])] += 1
        await reader.readexactly(int(reply.lower().split(b"content-length:")[1].split()[0]))

    def closed_loop(self, make, connections, seconds=SECONDS, calls=10**9):
        """Calls a second, the median latency, and the worker's CPU time a call."""
        latencies = []

        async def one():
            connection = await asyncio.open_connection("127.0.0.1", self.port)
            while time.perf_counter() < started + seconds and len(latencies) < calls:
                call, sent = make(), time.perf_counter()
                await self.call(connection, *call)
                latencies.append(time.perf_counter() - sent)
            connection[1].close()

        async def every():
            await asyncio.gather(*(one() for _ in range(connections)))

        started, cpu = time.perf_counter(), sum(self.worker.cpu_times()[:2])
        uvloop.run(every())
        assert set(self.codes) == {200}, self.codes
        return {
            "per_second": len(latencies) / (time.perf_counter() - started),
            "median_ms": 1e3 * statistics.median(latencies),
            "cpu_ms": 1e3 * (sum(self.worker.cpu_times()[:2]) - cpu) / len(latencies),
        }

    def open_loop(self, rate, seconds=2 * SECONDS):
        """Poisson arrivals that do not wait for replies, each timed from when it was due."""
        latencies, idle = [], []

        async def one(due):
            connection = idle.pop() if idle else None
            if connection is None or connection[0].at_eof():
                connection = await asyncio.open_connection("127.0.0.1", self.port)
            await self.call(connection, *recommend())
            latencies.append(time.perf_counter() - due)
            idle.append(connection)

        async def every():
            gaps = np.random.default_rng().exponential(1 / rate, int(rate * seconds))
            async with asyncio.TaskGroup() as group:
                for due in time.perf_counter() + np.cumsum(gaps):
                    await asyncio.sleep(due - time.perf_counter())
                    group.create_task(one(min(due, time.perf_counter())))

        uvloop.run(every())
        median, p99 = 1e3 * np.percentile(latencies, [50, 99])
        return {"median_ms": median, "p99_ms": p99, "refused": self.codes.pop(503, 0)}

    def measure(self):
        self.closed_loop(recommend, CONNECTIONS, SECONDS / 2)
        alone, peak = (self.closed_loop(recommend, count) for count in (1, CONNECTIONS))
        return {"alone": alone, "peak": peak, "memory_mb": self.memory()}

    def memory(self):
        return self.worker.memory_info().rss / 2**20


def http():
    workspace = workspace_of(SMALL)
    with theirs("Empty") as client:
        empty = client.measure()
    with theirs("ByHand", serving_by_hand.prepare(workspace, workspace.root / "by-hand")) as client:
        by_hand = client.measure()
    with ours(workspace) as client:
        found = client.measure()
        loaded = client.open_loop(0.7 * found["peak"]["per_second"])
    return {
        "watchnext": found | {"at_70_percent": loaded},
        "by_hand": by_hand,
        "empty": empty,
        "requests_a_second_over_by_hand": found["peak"]["per_second"]
        / by_hand["peak"]["per_second"],
        "median_over_empty": found["alone"]["median_ms"] / empty["alone"]["median_ms"],
        "p99_over_median_at_70_percent": loaded["p99_ms"] / loaded["median_ms"],
        "p99_at_70_percent_over_median_alone": loaded["p99_ms"] / found["alone"]["median_ms"],
    }


def large():
    found = {}
    for videos in (SMALL, LARGE):
        with ours(workspace_of(videos)) as client:
            found[videos] = client.measure()
    ratio = found[LARGE]["alone"]["median_ms"] / found[SMALL]["alone"]["median_ms"]
    return found | {"median_large_over_small": ratio}


def posted_events():
    workspace = workspace_of(SMALL)
    pushed = serving_by_hand.pushes_a_second(
        serving_by_hand.prepare(workspace, workspace.root / "by-hand")
    )
    with ours(workspace) as client:
        batched = client.closed_loop(events, 1)
        single = client.closed_loop(lambda: events(1), 1, SECONDS / 4)
        overlaid = client.closed_loop(recommend, 1, SECONDS / 2)
    rate = EVENT_BATCH * batched["per_second"]
    return {
        "events_a_second": rate,
        "feast_pushes_a_second": pushed,
        "over_feast": rate / pushed,
        "batch": batched,
        "single_event": single,
        "recommend_before_they_are_ingested": overlaid,
    }


def memory():
    """One call in a hundred posts events, and one in a hundred has a filter of its own."""

    def mixed():
        (path, body), draw = recommend(), random.random()
        longest = {"filter": {"duration_seconds": {"max": random.randrange(60, 6_000)}}}
        return events(10) if draw < 0.01 else (path, body | longest if draw < 0.02 else body)

    sizes = {}
    with ours(workspace_of(SMALL)) as client:
        for tenth in range(1, 11):
            client.closed_loop(mixed, CONNECTIONS, 3_600, MEMORY_REQUESTS // 10)
            sizes[tenth * MEMORY_REQUESTS // 10] = client.memory()
            print(sizes, file=sys.stderr, flush=True)
    return {"worker_mb_after_requests": sizes}


def stages():
    """The CPU time of one recommendation, in this process and with no HTTP."""
    import faiss
    import torch

    torch.set_num_threads(1)
    faiss.omp_set_num_threads(1)
    model, spent = watchnext.Recommender.open(workspace_of(SMALL).root), defaultdict(list)
    model.warm()

    def done(stage):
        nonlocal last
        spent[stage].append(1e3 * (time.thread_time() - last))
        last = time.thread_time()

    for _ in range(3_000):
        ask, last = RecommendAsk(**recommend()[1]), time.thread_time()
        model.answer([ask], done=done)
        done("list")
    asked = model.queries_of([f"u{n}" for n in range(200)], model.binding)
    candidates = len(model.binding.funnel.ranked(asked, 10).score) / 200
    medians = {f"{stage}_ms": statistics.median(times[1_000:]) for stage, times in spent.items()}
    return medians | {"candidates": candidates}


if __name__ == "__main__":
    parts = {"http": http, "events": posted_events, "large": large}
    parts |= {"memory": memory, "stages": stages}
    OUT.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:] or parts:
        result = parts[name]() | {"load_average": os.getloadavg()[0]}
        text = json.dumps(result, indent=1)
        (OUT / f"{name}.json").write_text(text)
        print(name, json.loads(text, parse_float=lambda number: round(float(number), 2)))
