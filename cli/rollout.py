"""`status`, `rollout …` and `schedule`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from watchnext.cli.app import WorkspaceOption, app, command_line

if TYPE_CHECKING:
    from watchnext.core.workspace import Workspace

rollout = typer.Typer(
    help="Try a model on live traffic, and keep or drop it.", no_args_is_help=True
)
app.add_typer(rollout, name="rollout")


@app.command()
def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    workspace: WorkspaceOption = Path(),
) -> None:
    """Show what serves, how its experiment stands, and the latest changes."""
    from watchnext.components.experiments import status as state

    opened = _open(workspace)
    if as_json:
        typer.echo(json.dumps(state.status(opened), indent=2))
    else:
        _show(opened, workspace, details=True)


@rollout.command()
def start(
    version: Annotated[str, typer.Argument(help="A registered model version.")],
    force: Annotated[bool, typer.Option("--force", help="Override failed gates.")] = False,
    external: Annotated[
        bool, typer.Option("--external", help="Test against your own recommender.")
    ] = False,
    metric: Annotated[
        str | None,
        typer.Option(
            metavar="OBJECTIVE", help="What decides this experiment. [default: rollout.metric]"
        ),
    ] = None,
    workspace: WorkspaceOption = Path(),
) -> None:
    """Start an experiment on a version."""
    from watchnext.components.experiments import release

    opened = _open(workspace)
    release.start(opened, version, force, external, metric)
    _show(opened, workspace)


@rollout.command()
def check(workspace: WorkspaceOption = Path()) -> None:
    """Analyse live results and take the step that they call for."""
    from watchnext.components.experiments.check import check

    opened = _open(workspace)
    typer.echo(check(opened).summary())
    _show(opened, workspace)


@rollout.command()
def promote(workspace: WorkspaceOption = Path()) -> None:
    """Make the challenger champion now."""
    from watchnext.components.experiments import release

    opened = _open(workspace)
    release.promote(opened)
    _show(opened, workspace)


@rollout.command()
def rollback(
    to: Annotated[
        str | None, typer.Option(metavar="VERSION", help="The version to restore, or `external`.")
    ] = None,
    workspace: WorkspaceOption = Path(),
) -> None:
    """End the experiment, or else restore the previous champion. Pauses automatic releases."""
    from watchnext.components.experiments import release

    opened = _open(workspace)
    release.rollback(opened, to)
    _show(opened, workspace)


@rollout.command()
def resume(workspace: WorkspaceOption = Path()) -> None:
    """Let models that pass their gates be released again."""
    from watchnext.components.experiments import release

    opened = _open(workspace)
    release.resume(opened)
    _show(opened, workspace)


@app.command()
def schedule(
    port: Annotated[
        int, typer.Option(min=1, max=65535, help="For Prefect, unless PREFECT_API_URL is set.")
    ] = 4200,
    workspace: WorkspaceOption = Path(),
) -> None:
    """Ingest, retrain and check rollouts on cron, until stopped."""
    from watchnext.flows.server import prefect_server

    opened = _open(workspace)
    with prefect_server(opened, port) as url:
        from watchnext.flows.schedule import serve_schedule

        serve_schedule(opened, url, typer.echo)
    typer.echo(f"The schedule has stopped.\nNext: {command_line('status', workspace)}")


def _open(folder: Path) -> "Workspace":
    from watchnext.core.workspace import Workspace

    return Workspace.open(folder)


def _show(workspace: "Workspace", folder: Path, details: bool = False) -> None:
    from watchnext.components.experiments import status as state

    found = state.status(workspace)
    typer.echo(state.as_text(found, details))
    typer.echo(f"Next: {command_line(state.next_command(found), folder)}")
