"""What MLflow's own pages show of a run and of a model version."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence

from watchnext.components.evaluation.gates import GateReport
from watchnext.components.recommender.bundle import MODEL_SETTINGS
from watchnext.components.training.compare import BOUNDS, WITHIN
from watchnext.components.training.registry import Registry
from watchnext.components.training.tracking import Run
from watchnext.core.settings import Settings

NAME_LENGTH = 80
# MLflow plots the metric that was logged first.
FIRST = "ndcg_at_10"
SHOWN = {*MODEL_SETTINGS, "serving", "gates"}


def short(overrides: Sequence[str]) -> str:
    """For a run's name, of which a table shows only the start."""
    text = ", ".join(
        re.sub(r"^(objectives|serving\.rules|training)\.|\.weight(?==)", "", o) for o in overrides
    )
    return text if len(text) <= NAME_LENGTH else f"{text[: NAME_LENGTH - 1]}…"


def show_settings(run: Run, settings: Settings) -> None:
    """A plug-in is its digest among the parameters, and its text among the files."""
    digests = {plugin.file: plugin.digest for plugin in settings.plugins}
    run.settings(settings.model_dump(mode="json", include=SHOWN) | {"plugins": digests})
    with run.store.connected() as client:
        for plugin in settings.plugins:
            name = plugin.file.replace("..", "up").replace("/", ".").lstrip(".")
            client.log_text(run.id, plugin.source or "", f"plugins/{name}")


def show_metrics(run: Run, metrics: Mapping[str, float]) -> None:
    names = sorted(metrics, key=lambda name: name != FIRST)
    run.metrics({WITHIN * name.endswith(BOUNDS) + name: metrics[name] for name in names})


def show_data(run: Run, fingerprint: str, batches: Sequence[int], note: str = "") -> None:
    """As tags, and as the dataset by which MLflow's table groups and filters runs."""
    from mlflow.entities import Dataset, DatasetInput

    numbers = _ranges(batches)
    run.tags({"data_fingerprint": fingerprint, "data_batches": numbers})
    name = f"batch{'es' if len(batches) > 1 else ''} {numbers}"[:NAME_LENGTH] + note
    digest = fingerprint or hashlib.sha256(name.encode()).hexdigest()
    dataset = Dataset(name, digest[:8], "code", json.dumps({"tags": {"batches": numbers}}))
    with run.store.connected() as client:
        client.log_inputs(run.id, [DatasetInput(dataset)])


def show_gates(registry: Registry, run: Run, version: str, how: str, report: GateReport) -> None:
    """The description of both the run and the version, with what did not pass first."""
    checks = sorted(report.checks, key=lambda check: check.outcome == "passed")
    rows = [f"| {_cell(x.name)} | {x.outcome} | {_cell(x.detail)} |" for x in checks]
    failed = [check.name for check in checks if check.outcome != "passed"]
    headline = f"Gates: {report.outcome}" + (f" ({_cell(', '.join(failed[:3]))})" if failed else "")
    table = ["| Gate | Outcome | Detail |", "|---|---|---|", *rows]
    text = "\n".join([f"{headline}. {how[0].upper()}{how[1:]}.", "", *table])
    with run.store.connected() as client:
        client.update_model_version(registry.name, version, _whole_lines(text, 5_000))
    run.tags({"mlflow.note.content": _whole_lines(text, 5_000)})


def _whole_lines(text: str, most: int) -> str:
    return text if len(text) <= most else text[:most].rpartition("\n")[0]


def _cell(text: str) -> str:
    """Markdown shows it as it is."""
    return re.sub(r"([\\`*\[\]<>|&!~]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))


def _ranges(numbers: Sequence[int]) -> str:
    """As in `1-4, 6`."""
    held = set(numbers)
    starts, ends = ([n for n in sorted(held) if n + step not in held] for step in (-1, 1))
    return ", ".join(f"{a}-{b}" if b > a else str(a) for a, b in zip(starts, ends, strict=True))
