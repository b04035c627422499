"""`serve`, `explain` and `forget`."""

from pathlib import Path
from typing import Annotated

import typer

from watchnext.cli.app import WorkspaceOption, app


@app.command()
def serve(
    port: Annotated[int, typer.Option(metavar="N", min=1, max=65_535)] = 3000,
    workers: Annotated[int, typer.Option(metavar="N", min=1, help="Processes; one a core.")] = 1,
    host: Annotated[
        str, typer.Option(metavar="IP", help="Beyond loopback, WATCHNEXT_API_KEY must be set.")
    ] = "127.0.0.1",
    workspace: WorkspaceOption = Path(),
) -> None:
    """Serve lists and take events over HTTP, following each new model without a restart."""
    from watchnext.components.experiments.record import DeploymentRecord
    from watchnext.core.workspace import Workspace
    from watchnext.deploy import launch

    opened = Workspace.open(workspace)
    champion = DeploymentRecord(opened).read().champion
    what = f"version {champion}" if champion else "trending until `watchnext run` makes a champion"
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    news = (
        f"Serving {what} at {url}, where the calls are described. Once it has loaded, try:\n"
        f'  curl {url}/recommend --json \'{{"user_id": "1", "k": 5}}\''
    )
    launch.serve(opened, host, port, workers, lambda: typer.echo(news))


@app.command()
def explain(
    request_id: Annotated[str, typer.Argument(help="From a reply of the service.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    workspace: WorkspaceOption = Path(),
) -> None:
    """Say why each video of a served list was shown."""
    import json

    from watchnext.components.data.served import ServedLog
    from watchnext.components.recommender.answers import account, account_table
    from watchnext.core.workspace import Workspace

    found = account(ServedLog(Workspace.open(workspace)).find(request_id))
    typer.echo(json.dumps(found, indent=1) if as_json else account_table(found))


@app.command()
def forget(
    user_id: Annotated[str, typer.Argument(metavar="USER")], workspace: WorkspaceOption = Path()
) -> None:
    """Erase a user from the lake, the logs and the feature store, for good."""
    from watchnext.components.recommender.forget import forget as erase
    from watchnext.core.workspace import Workspace

    erased = erase(Workspace.open(workspace), user_id)
    typer.echo(
        f"Erased {user_id}: {erased.lake_rows:,} rows of the lake, {erased.live_events:,} live "
        f"events and {erased.served_lists:,} served lists. Later rows with this id are dropped.\n"
        "Your source files are as they were, and so are the models trained so far.\n"
        "Next: watchnext run, which will retrain in full."
    )
