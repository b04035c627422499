"""Training, features, batch lists and whole runs, each beside its baseline.

python -m benchmarks.speed [ranker] [candidates] [features] [batch] [run]

Each side runs in a process of its own on one thread, and is timed in CPU seconds as the median of
three. `candidates` needs WATCHNEXT_TEST_DATA. `run` is timed once.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl

from benchmarks.peers.results import show

ROOT = Path(__file__).parents[1]
PEERS = os.environ.get("PEERS", ROOT / ".venv-peers")
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
# This process imports little, because a child's peak memory starts from its parent's.
Figures = dict[str, float]


def _measured(words: list[object], environment: dict[str, str]) -> tuple[str, Figures]:
    """A process's output, and what it cost."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            list(map(str, words)), stdout=output, cwd=ROOT, env=os.environ | environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{words} failed.")
        output.seek(0)
        return output.read(), {
            "elapsed": time.perf_counter() - started,
            "CPU": usage.ru_utime + usage.ru_stime,
            "GB": usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20),
        }


def _job(python: object, module: str, name: str, path: object, given: object) -> dict:
    words = [python, "-m", module, name, path, json.dumps(given)]
    output, cost = _measured(words, ONE_THREAD | {"TQDM_DISABLE": "1"})
    return json.loads(output.splitlines()[-1]) | {"GB": cost["GB"]}


def _here(name: str, path: object, given: object = None) -> dict:
    return _job(sys.executable, "benchmarks.speed_jobs", name, path, given)


def _peer(name: str, path: object, given: object = None) -> dict:
    return _job(Path(PEERS, "bin", "python"), "benchmarks.peers.speed", name, path, given)


def _row(case: object, ours: dict, theirs: dict, ratio: float) -> dict:
    ours = {name: value for name, value in ours.items() if name != "sizes"}
    return {
        "input": case,
        **ours,
        **{f"baseline {n}": v for n, v in theirs.items()},
        "ratio": ratio,
    }


def ranker(folder: Path) -> list[dict]:
    """Examples a second, against torch-rechub."""
    rows = []
    for events, videos in ((100_000, 2_000), (1_000_000, 100_000)):
        _here("ingest", root := folder / str(events), [events, videos])
        ours = _here("ranker", root)
        theirs = _peer("ranker", root / "peer.npz", ours["sizes"])
        rows.append(_row(events, ours, theirs, ours["a second"] / theirs["a second"]))
    return rows


def candidates(folder: Path) -> list[dict]:
    """Seconds to SASRec's best NDCG@10, on the window before the first cut-off."""
    rows = []
    for log in ("movietweetings", "kuairand-pure"):
        theirs = _peer("sasrec", log)
        ours = _here("candidates", log, theirs["ndcg"])
        rows.append(_row(log, ours, theirs, theirs["seconds"] / ours["all sources, seconds"]))
    return rows


def features(folder: Path) -> list[dict]:
    """Seconds for every row's point-in-time user and video features, against Feast on DuckDB."""
    rows = []
    for events in (100_000, 1_000_000):
        _here("ingest", root := folder / str(events), [events, events // 50])
        ours = _here("features", root)
        _here("feature_files", root)
        theirs = _here("feast_join", root)
        rows.append(_row(events, ours, theirs, theirs["seconds"] / ours["seconds"]))
    return rows


def batch(folder: Path) -> list[dict]:
    """Users a second, against FAISS and torch-rechub's models."""
    rows = []
    for videos in (2_000, 100_000):
        root = Path(_here("train", folder, videos)["root"])
        ours = _here("batch", root)
        theirs = _peer("batch", root / "peer.npz", ours["sizes"])
        rows.append(_row(videos, ours, theirs, ours["a second"] / theirs["a second"]))
    return rows


def run(folder: Path) -> list[dict]:
    """`watchnext run`, from files to a Bento."""
    rows = []
    for events in (1_000_000, 10_000_000):
        root = folder / str(events)
        _here("simulate", root, [events, events // 100])
        words = [sys.executable, "-m", "watchnext.cli", "run", "--workspace", root]
        rows.append(
            {"input": events} | _measured(words, ONE_THREAD | {"BENTOML_HOME": str(folder)})[1]
        )
    return [row | {"ratio": row["CPU"] / rows[0]["CPU"]} for row in rows]


if __name__ == "__main__":
    known = {part.__name__: part for part in (ranker, candidates, features, batch, run)}
    possible = [n for n in known if n != "candidates" or os.environ.get("WATCHNEXT_TEST_DATA")]
    for name in sys.argv[1:] or possible:
        with tempfile.TemporaryDirectory() as scratch:
            table = pl.DataFrame(known[name](Path(scratch)))
        print(f"{known[name].__doc__} Load average {os.getloadavg()[0]:.1f}.", flush=True)
        show(table)
