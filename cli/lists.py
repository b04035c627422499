"""`recommend` and `score`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from watchnext.cli.app import WorkspaceOption, app
from watchnext.core.errors import DataError, WatchnextError

if TYPE_CHECKING:
    import polars as pl

MAX_K = 10_000
Version = Annotated[
    str | None, typer.Option(metavar="V", help="A model version. [default: the champion]")
]
_OUTPUT = typer.Option("--output", "-o", metavar="F", help="A .csv or .parquet file to write.")


@app.command()
def recommend(
    user_ids: Annotated[list[str] | None, typer.Argument(metavar="[USER]...")] = None,
    users: Annotated[
        Path | None, typer.Option(metavar="F", help="A file of ids, one a line.")
    ] = None,
    k: Annotated[int, typer.Option("-k", min=1, max=MAX_K, help="Videos for each user.")] = 10,
    output: Annotated[Path | None, _OUTPUT] = None,
    version: Version = None,
    workspace: WorkspaceOption = Path(),
) -> None:
    """Print or save each user's list, as of the end of the log."""
    asked = [*(user_ids or ()), *(_read_ids(users) if users else ())]
    if not asked:
        raise WatchnextError("Name at least one user, or give a file of ids with --users.")
    _check(output)
    from watchnext.components.recommender.api import Recommender
    from watchnext.components.recommender.batch import recommend_users

    lists = recommend_users(Recommender.open(workspace, version), asked, k)
    _write(lists, output, f"{len(lists):,} recommendations for {len(set(asked)):,} users")


@app.command()
def score(
    pairs: Annotated[str, typer.Argument(metavar="F", help="Rows with a user and an item.")],
    output: Annotated[Path | None, _OUTPUT] = None,
    version: Version = None,
    workspace: WorkspaceOption = Path(),
) -> None:
    """Predict every objective for each row, from what was known before the row's time."""
    _check(output)
    from watchnext.components.data.requests import read_pairs
    from watchnext.components.recommender.api import open_bundle
    from watchnext.components.recommender.batch import score_pairs
    from watchnext.components.recommender.refresh import load_log
    from watchnext.core.workspace import Workspace

    opened = Workspace.open(workspace)
    asked, (_, bundle) = read_pairs(opened, pairs), open_bundle(opened, version)
    scores = score_pairs(bundle.model(), load_log(bundle.applied_to(opened), asked), asked)
    _write(scores, output, f"{len(scores):,} scored rows")


def _read_ids(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    return [line.strip() for line in lines if line.strip()]


def _check(output: Path | None) -> None:
    if output is not None and output.suffix.lower() not in (".csv", ".parquet"):
        raise WatchnextError(f"--output {output}: end the name with .csv or .parquet.")


def _write(frame: "pl.DataFrame", output: Path | None, what: str) -> None:
    from watchnext.core.files import replacing

    if output is None:
        sys.stdout.write(frame.write_csv())
        return
    with replacing(output.absolute()) as scratch:
        (frame.write_csv if output.suffix.lower() == ".csv" else frame.write_parquet)(scratch)
    typer.echo(f"Wrote {what} to {output}.")
