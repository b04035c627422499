"""A folder of ordinary log files, and beside them what is needed to carry the world on."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from watchnext.components.simulation.settings import WorldSettings
from watchnext.components.simulation.world import Log, World
from watchnext.core import columns as c
from watchnext.core.errors import SettingsError
from watchnext.core.files import replacing

Format = Literal["parquet", "csv"]
WORLD_FILE = "world.npz"


def create(world: World, folder: Path, days: float, format: Format) -> tuple[Log, list[Path]]:
    names = [WORLD_FILE, *(f"{table}.{format}" for table in ("events", "items", "users"))]
    if taken := next((name for name in names if (folder / name).exists()), None):
        raise SettingsError(
            f"{folder / taken} exists already. Name another --output, or add --resume to carry "
            "a simulated world on."
        )
    log = world.run(days)
    paths = write_log(log, folder, format)
    save_world(world, folder)
    return log, paths


def extend(world: World, folder: Path, days: float) -> tuple[Log, list[Path]]:
    """Adds to the files, and gives the new events alone."""
    log = world.run(days)
    format: Format = "csv" if (folder / "events.csv").exists() else "parquet"
    path = folder / f"events.{format}"
    old = pl.read_csv(path, schema=log.events.schema) if format == "csv" else pl.read_parquet(path)
    paths = write_log(replace(log, events=pl.concat([old, log.events])), folder, format)
    save_world(world, folder)
    return log, paths


def write_log(log: Log, folder: Path, format: Format = "parquet") -> list[Path]:
    """Writes the events, items and users files, and gives their paths in that order."""
    if format == "csv" and c.EMBEDDING in log.items:
        raise SettingsError("CSV cannot hold content vectors. Use Parquet, or turn embeddings off.")
    tables = {"events": log.events, "items": log.items, "users": log.users}
    for name, table in tables.items():
        with replacing(folder / f"{name}.{format}") as scratch:
            (pl.DataFrame.write_csv if format == "csv" else pl.DataFrame.write_parquet)(
                table, scratch
            )
    return [folder / f"{name}.{format}" for name in tables]


def save_world(world: World, folder: Path) -> None:
    with replacing(folder / WORLD_FILE) as scratch, scratch.open("wb") as file:
        settings = world.settings.model_dump_json()
        np.savez(file, settings=settings, hour=world.hour, watched=world.watched)


def load_world(folder: Path) -> World:
    if not (folder / WORLD_FILE).is_file():
        raise SettingsError(
            f"{folder} holds no simulated world. Make one with `watchnext simulate --output DIR`."
        )
    with np.load(folder / WORLD_FILE) as saved:
        world = World(WorldSettings.model_validate_json(saved["settings"].item()))
        world.hour, world.watched = int(saved["hour"]), saved["watched"]
    return world
