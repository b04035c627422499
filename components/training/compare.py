"""Runs or model versions side by side: the settings that differ, and metrics with intervals."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from watchnext.components.training.registry import Registry
from watchnext.core.errors import WatchnextError
from watchnext.core.workspace import Workspace

ABSENT = "-"
BOUNDS = (".low", ".high")
# MLflow lists metrics by name, and this prefix puts the bounds after all the values.
WITHIN = "within/"

Rows = dict[str, list[str]]


@dataclass(frozen=True)
class Comparison:
    """Each row has one cell per compared run."""

    names: list[str]
    about: Rows
    settings: Rows
    metrics: Rows

    def table(self) -> str:
        blocks = {"": self.about, "Settings that differ": self.settings, "Metrics": self.metrics}
        lines = [["", *self.names]]
        for title, rows in blocks.items():
            if title:
                lines += [[], [title if rows else f"{title}: none"]]
            lines += [[f"  {name}", *cells] for name, cells in rows.items()]
        full = [line for line in lines if len(line) > 1]
        widths = [max(map(len, column)) for column in zip(*full, strict=True)]
        return "\n".join("   ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def compare(workspace: Workspace, references: Sequence[str]) -> Comparison:
    """A reference is a model version, a run id, or a run name (the latest run of that name)."""
    if len(references) < 2:
        raise WatchnextError("Name at least two runs or versions, as in `watchnext compare 1 2`.")
    registry = Registry(workspace)
    runs = [_find(registry, reference) for reference in references]
    about = [
        {
            "run": run.info.run_name,
            "status": run.info.status.lower(),
            **{name: value for name, value in run.data.tags.items() if "mlflow." not in name},
        }
        for run in runs
    ]
    settings = _aligned([run.data.params for run in runs])
    return Comparison(
        list(references),
        _aligned(about),
        {name: cells for name, cells in sorted(settings.items()) if len(set(cells)) > 1},
        dict(sorted(_aligned([_with_intervals(run.data.metrics) for run in runs]).items())),
    )


def _find(registry: Registry, reference: str) -> Any:
    store = registry.store
    if store.is_unborn(store.settings.tracking_uri):
        raise WatchnextError("This workspace has no runs yet. Make one with `watchnext train`.")
    versions = {each.version: each.run_id for each in registry.versions()}
    run_id = versions.get(reference) or reference
    with store.connected() as client:
        if re.fullmatch(r"[0-9a-f]{32}", run_id):
            return client.get_run(run_id)
        # Names are matched here, since MLflow's filters have no way to escape a quote.
        names: list[str] = []
        token = None
        while True:
            page = client.search_runs([store.experiment_id], max_results=100, page_token=token)
            for run in page:
                if run.info.run_name == reference:
                    return run
                names.append(run.info.run_name)
            if not (token := page.token):
                break
    raise WatchnextError(
        f"No model version or run is called {reference!r}. "
        f"Latest versions: {', '.join(list(versions)[-5:]) or 'none'}. "
        f"Latest runs: {', '.join(list(dict.fromkeys(names))[:5]) or 'none'}."
    )


def _aligned(columns: Sequence[Mapping[str, str]]) -> Rows:
    names = dict.fromkeys(name for column in columns for name in column)
    return {name: [_cell(column.get(name, ABSENT)) for column in columns] for name in names}


def _cell(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _with_intervals(metrics: Mapping[str, float]) -> dict[str, str]:
    cells = {name.removeprefix(WITHIN): _number(value) for name, value in metrics.items()}
    for name in metrics:
        if name in cells and all(name + bound in cells for bound in BOUNDS):
            low, high = (cells.pop(name + bound) for bound in BOUNDS)
            cells[name] += f" [{low}, {high}]"
    return cells


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
