"""`ui`."""

from pathlib import Path
from typing import Annotated

import typer

from watchnext.cli.app import WorkspaceOption, app, command_line


@app.command()
def ui(
    port: Annotated[
        int,
        typer.Option(metavar="N", min=1, max=65_000, help="The console's. The others follow it."),
    ] = 3100,
    workspace: WorkspaceOption = Path(),
) -> None:
    """Run the console, MLflow, Prefect and the Data Docs on this machine, until stopped."""
    from watchnext.core.workspace import Workspace

    opened = Workspace.open(workspace)
    from watchnext.flows.ui import ui

    typer.echo("Starting. Each address is printed once it answers.")
    ui(opened, port, typer.echo)
    typer.echo(f"They have stopped.\nNext: {command_line('status', workspace)}")
