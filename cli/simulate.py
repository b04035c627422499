"""`simulate`."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from watchnext.cli.app import app
from watchnext.core.errors import SettingsError


@app.command()
def simulate(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The simulated world's folder.")
    ] = Path("simulated"),
    days: Annotated[
        float | None,
        typer.Option(min=0.04, max=3650, help="By default 14, or 1 when carrying on."),
    ] = None,
    users: Annotated[
        int | None, typer.Option(min=1, max=5_000_000, help="By default 2000.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0)] = None,
    settings: Annotated[
        Path | None, typer.Option(metavar="FILE", help="YAML with any of the world's settings.")
    ] = None,
    format: Annotated[Literal["parquet", "csv"], typer.Option()] = "parquet",
    resume: Annotated[
        bool, typer.Option("--resume", help="Carry the world on, adding to its files.")
    ] = False,
    url: Annotated[
        str | None, typer.Option(help="Carry the world on as traffic to a running service.")
    ] = None,
) -> None:
    """Write the logs of a simulated video platform, or send its users to a service."""
    from watchnext.components.simulation import World, WorldSettings, files
    from watchnext.core.settings import read_section

    given = {name: value for name, value in (("users", users), ("seed", seed)) if value is not None}
    if (resume or url) and (given or settings):
        raise SettingsError(
            f"The world in {output} keeps its settings. Leave out --users, --seed and --settings."
        )
    if url:
        from watchnext.components.simulation.traffic import drive

        arms = drive(output, url, days or 1)
        counts = ", ".join(f"{count:,} by the {arm}" for arm, count in arms.most_common())
        typer.echo(
            f"Sent {arms.total():,} requests and their feedback to {url}: {counts or 'none'}."
        )
        typer.echo("Next: watchnext rollout check, or watchnext run to train on them")
    elif resume:
        log, (events, *_) = files.extend(files.load_world(output), output, days or 1)
        typer.echo(f"Added {len(log.events):,} events to {events}.\nNext: watchnext run")
    else:
        base = read_section(WorldSettings, settings) if settings else WorldSettings()
        world = World(base.model_copy(update=given))
        log, paths = files.create(world, output, days or 14, format)
        options = " ".join(f"--{path.stem} {shlex.quote(str(path))}" for path in paths)
        typer.echo(
            f"Wrote {len(log.events):,} events of {len(log.users):,} users and "
            f"{len(log.items):,} videos to {output}.\nNext: watchnext init {options}"
        )
