"""`watchnext compare`."""

from pathlib import Path
from typing import Annotated

import typer

from watchnext.cli.app import WorkspaceOption, app


@app.command()
def compare(
    references: Annotated[
        list[str],
        typer.Argument(metavar="A B...", help="Model versions, run names or run ids."),
    ],
    workspace: WorkspaceOption = Path(),
) -> None:
    """Show runs or model versions side by side."""
    from watchnext.components.training.compare import compare as side_by_side
    from watchnext.core.workspace import Workspace

    typer.echo(side_by_side(Workspace.open(workspace), references).table())
    typer.echo("\nTo try a version on live traffic: watchnext rollout start VERSION")
