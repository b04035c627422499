"""A folder of ordinary log files, and beside them what is needed to carry the world on."""

from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from watchnext.components.simulation.settings import WorldSettings
from watchnext.components.simulation.world import Log, World
from watchnext.core.errors import SettingsError
from watchnext.core.files import replacing

Format = Literal["parquet", "csv"]
WORLD_FILE = "world.npz"


def write_log(log: Log, folder: Path, format: Format = "parquet", suffix: str = "") -> list[Path]:
    """Writes the events, items and users files, and gives their paths in that order."""
    tables = {f"events{suffix}": log.events, "items": log.items, "users": log.users}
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
