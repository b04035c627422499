"""`init` and `ingest`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from watchnext.cli.app import WorkspaceOption, app, command_line
from watchnext.core.errors import WatchnextError

if TYPE_CHECKING:
    from watchnext.core.workspace import Workspace

_EVENTS = typer.Option(metavar="F", help="The log: a file, folder or glob.")
Items = Annotated[str | None, typer.Option(metavar="F", help="The catalogue of videos.")]
Users = Annotated[str | None, typer.Option(metavar="F", help="The users' attributes.")]


@app.command()
def init(
    events: Annotated[str, typer.Option(metavar="F", help="The log: a file, folder, glob or URL.")],
    items: Items = None,
    users: Users = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Settle what the data leaves open."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace existing settings.")] = False,
    workspace: WorkspaceOption = Path(),
) -> None:
    """Infer the mapping and objectives from your files, and write the settings."""
    from watchnext.components.data.infer import init_workspace
    from watchnext.components.data.settings_file import summary

    found = init_workspace(workspace, events, items, users, overrides=overrides or (), force=force)
    typer.echo(summary(found.workspace.settings, found.ignored))
    typer.echo(f"\nWrote {found.workspace.root / 'watchnext.yaml'}, beside mlflow.yaml.")
    typer.echo(f"Next: {command_line('run', workspace)}")


@app.command()
def ingest(
    events: Annotated[str | None, _EVENTS] = None,
    items: Items = None,
    users: Users = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, but add nothing.")] = False,
    accept: Annotated[bool, typer.Option("--accept", help="Add it even if checks fail.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="Show the lake's batches.")] = False,
    undo: Annotated[int | None, typer.Option(metavar="BATCH", help="Take a batch out.")] = None,
    workspace: WorkspaceOption = Path(),
) -> None:
    """Validate and add what is new at the sources, and refresh features. No training."""
    from watchnext.components.data import ingest as steps
    from watchnext.components.data.feedback import stage_all
    from watchnext.components.data.lake import REJECTED, Lake
    from watchnext.core.workspace import Workspace

    adding = any((events, items, users, dry_run, accept))
    if sum((adding, listing, undo is not None)) > 1:
        raise WatchnextError("--list and --undo each go alone, with no option but --workspace.")
    opened = Workspace.open(workspace)
    if listing:
        return _list(opened)
    with opened.writing():
        if undo is not None:
            return _undo(opened, undo, workspace)
        staged = stage_all(opened, events, items, users)
        if staged is None:
            if not dry_run:
                _refresh(opened)
            return typer.echo("Nothing is new.")
        try:
            report = steps.validate(opened, staged, accept)
            batch = steps.describe(staged) if dry_run else steps.commit(opened, staged)
        finally:
            steps.discard(opened)
        typer.echo(f"{'Would add' if dry_run else f'Batch {batch.number}:'} {batch.summary()}.")
        if batch.rejected:
            folder = Lake(opened).reports if dry_run else Lake(opened).folder(batch.number)
            typer.echo(f"Rejected rows: {folder / REJECTED}")
        typer.echo(f"Report: {report}")
        if not dry_run:
            _refresh(opened)
    following = "the same command without --dry-run" if dry_run else command_line("run", workspace)
    return typer.echo(f"Next: {following}")


def _list(workspace: "Workspace") -> None:
    from watchnext.components.data.lake import Lake

    batches = Lake(workspace).manifest().batches
    for batch in batches:
        state = " (undone)" if batch.undone else ""
        typer.echo(f"{batch.number}{state}  {batch.created:%Y-%m-%d %H:%M} UTC  {batch.summary()}")
        for reading in batch.readings:
            typer.echo(f"    {reading.table}: {reading.name}")
        if batch.live:
            typer.echo(f"    {batch.live:,} rows from the service")
    if not batches:
        typer.echo("The lake is empty. Next: watchnext ingest")


def _undo(workspace: "Workspace", number: int, folder: Path) -> None:
    from watchnext.components.data.ingest import models_trained_on
    from watchnext.components.data.lake import Lake
    from watchnext.components.training.registry import Registry

    batch = Lake(workspace).undo(number)
    typer.echo(f"Took out batch {number}: {batch.summary()}.")
    _refresh(workspace)
    Registry(workspace).gather()
    if models := models_trained_on(workspace, number):
        typer.echo(f"Model versions that trained on it: {', '.join(models)}.")
    else:
        typer.echo("No model trained on it.")
    typer.echo(f"Next: {command_line('run', folder)}, which will retrain in full.")


def _refresh(workspace: "Workspace") -> None:
    from watchnext.components.recommender.refresh import refresh_features

    refresh_features(workspace)
