"""The `watchnext` command. Commands import their work lazily, to keep `--help` quick."""

import logging
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from watchnext.core.errors import WatchnextError

app = typer.Typer(
    name="watchnext",
    help="Video and feed recommendation, from watch logs to a served model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

WorkspaceOption = Annotated[
    Path, typer.Option("--workspace", "-w", metavar="DIR", help="The workspace folder.")
]


def command_line(words: str, workspace: Path) -> str:
    """A command to type next, in the same workspace."""
    where = "" if workspace == Path() else f" --workspace {shlex.quote(str(workspace))}"
    return f"watchnext {words}{where}"


def run() -> None:
    progress = logging.getLogger("watchnext")
    progress.addHandler(logging.StreamHandler())
    progress.setLevel(logging.INFO)
    progress.propagate = False
    try:
        app()
    except (WatchnextError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(2)
