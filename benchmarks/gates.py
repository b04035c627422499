"""How often the gates pass a retrain that differs from the champion only by its seed."""

import tempfile
from pathlib import Path

from benchmarks.study import Metrics, measure, simulated, table
from watchnext.components.evaluation.judge import judge
from watchnext.components.recommender.bundle import SHIPPED, Bundle, Lineage
from watchnext.components.training import fitting
from watchnext.components.training.timeline import Timeline
from watchnext.features.store import Snapshot, Store


def main(folder: Path) -> None:
    data = simulated(6, seed=2, users=500, videos=400)[0]
    log, store = data.log(), Store(folder / "feast")
    timeline = Timeline.cut(log)
    store.refresh(log, {})
    first = {SHIPPED: fitting.train(log, data.settings, timeline).model}
    champion = Bundle.write(folder / "champion", first, Snapshot.read(store.items_file), Lineage())

    def retrain(seed: int) -> Metrics:
        model = fitting.train(log, data.set(seed).settings, timeline).model
        report = judge(model, champion, log, timeline.gate, store, data.settings).report
        print(f"Seed {seed}: {report.summary()}", flush=True)
        return {
            outcome: report.outcome == outcome for outcome in ("passed", "deferred", "rejected")
        }

    table(
        "Share of ten retrains (simulated)",
        [measure("gates", "another seed", retrain, range(1, 11))],
        digits=2,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
