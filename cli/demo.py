"""`demo`."""

from pathlib import Path
from typing import Annotated

import typer

from watchnext.cli.app import app, command_line


@app.command()
def demo(
    workspace: Annotated[
        Path, typer.Option("--workspace", "-w", metavar="DIR", help="Replaces an earlier demo.")
    ] = Path("watchnext-demo"),
) -> None:
    """Run the whole loop on a simulated platform: train, serve, retrain, test, promote, stop."""
    from watchnext.flows.demo import demo

    demo(workspace, typer.echo)
    typer.echo("\nNext:")
    for words in ("status", "recommend u1", "serve"):
        typer.echo(f"  {command_line(words, workspace)}")
