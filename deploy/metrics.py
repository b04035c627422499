"""Prometheus metrics, summed over the workers."""

import os
import time

from prometheus_client import (
    REGISTRY,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
    multiprocess,
)

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
REQUESTS = Counter("watchnext_requests", "Replies.", ["call", "status"])
LISTS = Histogram(
    "watchnext_list_seconds",
    "From a call's arrival to its list.",
    ["call", "arm", "version", "degraded"],
    buckets=_SECONDS,
)
STAGES = Histogram(
    "watchnext_stage_seconds",
    "One stage of one batch of calls.",
    ["stage", "arm"],
    buckets=_SECONDS,
)
ROWS = Counter("watchnext_accepted_rows", "Events and items acknowledged.", ["table"])
LOADS = Counter("watchnext_model_loads", "Attempts to load a version.", ["outcome"])
UNLOGGED = Counter("watchnext_unlogged_lists", "Lists that the served log could not take.")
BEHIND = Gauge(
    "watchnext_versions_missing",
    "Versions that the deployment record names and a worker has not loaded.",
    multiprocess_mode="mostrecent",
)


class Stopwatch:
    """Call it as each stage ends."""

    def __init__(self, arm: str) -> None:
        self._arm, self._last = arm, time.perf_counter()

    def __call__(self, stage: str) -> None:
        now = time.perf_counter()
        STAGES.labels(stage, self._arm).observe(now - self._last)
        self._last = now


def exposition() -> bytes:
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return generate_latest(REGISTRY)
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return generate_latest(registry)
