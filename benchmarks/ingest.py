"""How ingest's time and memory grow: `python -m benchmarks.ingest [ROWS]`, on generated CSV.

It measures all that `watchnext ingest` does, each batch in a new process and without import time.
"""

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import polars as pl

from watchnext.components.data.infer import init_workspace
from watchnext.components.data.ingest import commit, stage, validate
from watchnext.components.recommender.refresh import refresh_features
from watchnext.core.workspace import Workspace
from watchnext.features.store import Store

OUT = Path(__file__).parent / "out" / "ingest.json"
PARTS = 10
WEEK_MS = 7 * 86_400_000


def write_week(path: Path, week: int, rows: int) -> None:
    random = np.random.default_rng(week)
    click = random.random(rows) < 0.3
    pl.DataFrame(
        {
            "user_id": random.integers(0, 500_000, rows),
            "video_id": random.zipf(1.2, rows) % 100_000,
            "time_ms": 1_700_000_000_000 + week * WEEK_MS + random.integers(0, WEEK_MS, rows),
            "position": random.integers(1, 11, rows),
            "device": pl.Series(["phone", "tv", "web"]).gather(random.integers(0, 3, rows)),
            "is_click": click.astype(np.int8),
            "play_time_ms": (click * random.exponential(40_000, rows)).astype(np.int64),
            "is_like": (click & (random.random(rows) < 0.05)).astype(np.int8),
        }
    ).write_csv(path)


def prepare(folder: Path, rows: int) -> None:
    (folder / "logs").mkdir()
    for week in range(PARTS + 1):
        write_week(folder / "logs" / f"{week:02d}.csv", week, rows // PARTS)
    for name in ("small", "large"):
        init_workspace(folder / name, folder / "logs" / "00.csv")
    # A first ingest compiles the kernels, which would flatter the ratio.
    write_week(folder / "first.csv", 0, 1_000)
    ingest(
        init_workspace(folder / "first", folder / "first.csv").workspace.root, folder / "first.csv"
    )


def ingest(root: Path, events: Path) -> dict[str, float]:
    for module in ("components.data.validation", "features.views"):
        import_module(f"watchnext.{module}")
    workspace, write, marks = Workspace.open(root), Store.write, []

    def marked_write(*arguments: Any) -> int:
        marks.append((time.process_time(), peak_gb()))
        return write(*arguments)

    wall, cpu = time.perf_counter(), time.process_time()
    staged = stage(workspace, events)
    assert staged is not None
    validate(workspace, staged)
    batch = commit(workspace, staged)
    marks.append((time.process_time(), peak_gb()))
    with patch.object(Store, "write", marked_write):
        written = refresh_features(workspace)
    (committed, lake_peak), (built, built_peak), end = *marks, time.process_time()
    return {
        "rows": batch.events,
        "feast_rows": written,
        "seconds": round(time.perf_counter() - wall, 1),
        "cpu_seconds": round(end - cpu, 1),
        "lake_cpu_seconds": round(committed - cpu, 1),
        "features_cpu_seconds": round(built - committed, 1),
        "feast_cpu_seconds": round(end - built, 1),
        "peak_gb_after_lake": lake_peak,
        "peak_gb_after_features": built_peak,
        "peak_gb": peak_gb(),
    }


def peak_gb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round(peak / (2**30 if sys.platform == "darwin" else 2**20), 2)


def apart(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main(rows: int = 20_000_000) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        apart(prepare, folder, rows)
        cases = {
            "a tenth, into an empty lake": ("small", "00.csv"),
            "all, into an empty lake": ("large", "0?.csv"),
            "a further tenth, into that lake": ("large", f"{PARTS}.csv"),
        }
        results = {}
        for case, (name, files) in cases.items():
            results[case] = apart(ingest, folder / name, folder / "logs" / files)
            print(case, results[case], flush=True)
    tenth, whole, further = results.values()
    for measure in ("seconds", "cpu_seconds"):
        print(f"Ten times the rows: {whole[measure] / tenth[measure]:.1f} times the {measure}")
    print(f"Memory beside a full lake: {further['peak_gb'] / tenth['peak_gb']:.2f} times")
    OUT.parent.mkdir(exist_ok=True)
    OUT.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
