"""`run` and `train`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from watchnext.cli.app import WorkspaceOption, app, command_line

if TYPE_CHECKING:
    from watchnext.components.training.candidate import Candidate

REJECTED = 3
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
_NEXT = {
    "champion": "serve",
    "challenger": "rollout check",
    "waiting": "rollout check",
    "held": "rollout resume",
}


@app.command()
def run(as_json: AsJson = False, workspace: WorkspaceOption = Path()) -> None:
    """Retrain: ingest, validate, train, gate, and release a model that passes."""
    from watchnext.core.workspace import Workspace
    from watchnext.flows.temporary import temporary_prefect

    opened = Workspace.open(workspace)
    with temporary_prefect(opened):
        from watchnext.flows.retrain import retrain

        result = retrain(str(opened.root))
    if as_json:
        found = _fields(result.candidate) if result.candidate else {}
        typer.echo(json.dumps(result.model_dump(exclude={"candidate"}) | found))
    else:
        if result.candidate:
            typer.echo(_measures(result.candidate))
        typer.echo(result.message)
        if result.bento:
            typer.echo(f"Bento: {result.bento}")
        typer.echo(f"Next: {command_line(_NEXT.get(result.outcome, 'status'), workspace)}")
    raise typer.Exit(REJECTED if result.outcome == "rejected" else 0)


@app.command()
def train(
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")
    ] = None,
    name: Annotated[str | None, typer.Option(metavar="N", help="The run's name in MLflow.")] = None,
    origin: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="VERSION", help="Keep its networks; change weights or rules."
        ),
    ] = None,
    as_json: AsJson = False,
    workspace: WorkspaceOption = Path(),
) -> None:
    """Run an experiment: train, gate and register a model, and never ship it."""
    from watchnext.core.workspace import Workspace

    saved = Workspace.open(workspace)
    if not origin:
        saved.with_overrides(overrides or ())  # A mistyped key is refused before torch loads.
    from watchnext.components.training.experiment import run_experiment

    candidate = run_experiment(saved, overrides or (), name, origin)
    if as_json:
        typer.echo(json.dumps({"outcome": candidate.report.outcome} | _fields(candidate)))
    else:
        typer.echo(_measures(candidate))
        typer.echo(f"Registered version {candidate.version}. {candidate.report.summary()}")
        versions = f"{origin or 'OTHER'} {candidate.version}"
        typer.echo(f"Next: {command_line(f'compare {versions}', workspace)}")
    raise typer.Exit(REJECTED if candidate.report.outcome == "rejected" else 0)


def _fields(candidate: "Candidate") -> dict[str, object]:
    return {
        "version": candidate.version,
        "training": candidate.training,
        "gates": [check.model_dump() for check in candidate.report.checks],
        "metrics": candidate.metrics,
    }


def _measures(candidate: "Candidate") -> str:
    from watchnext.components.evaluation.headline import headline

    lines = [
        f"  {name:24}{value:8.4g}  ({low:.3g} to {high:.3g})"
        for name, value, low, high in headline(candidate.metrics)
    ]
    return "\n".join(
        ["On the held-out events:", *lines] if lines else ["No event could be held out."]
    )
