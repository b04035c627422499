"""`tune`."""

import shlex
import time
from pathlib import Path
from typing import Annotated

import typer

from watchnext.cli.app import WorkspaceOption, app, command_line


@app.command()
def tune(
    minutes: Annotated[
        float, typer.Option(min=0.01, max=100_000, help="The time budget of this call.")
    ] = 30,
    trials: Annotated[
        int | None, typer.Option(min=1, help="Stop sooner, once the search has this many.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting for every trial."),
    ] = None,
    workspace: WorkspaceOption = Path(),
) -> None:
    """Search for better settings, before the gate window. Run it again to go on."""
    deadline = time.monotonic() + 60 * minutes
    from watchnext.core.workspace import Workspace

    saved = Workspace.open(workspace)
    saved.with_overrides(overrides or ())  # A mistyped key is refused before torch loads.
    from watchnext.components.training.tuning import tune as search

    found = search(saved, deadline - time.monotonic(), trials, overrides or ())
    typer.echo(
        f"After {found.trials} trial{'s' * (found.trials != 1)}, the best {found.metric} is "
        f"{found.best:.4g}, against {found.baseline:.4g} as configured.\nWrote {found.file}."
    )
    if found.best == found.baseline:
        typer.echo(f"Next: {command_line('tune', workspace)}, to search for longer")
        return
    changes = shlex.join(word for change in found.overrides for word in ("--set", change))
    typer.echo("The best of several is partly luck, so confirm it on the gate window.")
    typer.echo(f"Next: {command_line(f'train {changes}', workspace)}")
