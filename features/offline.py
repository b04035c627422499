"""One view's files in Feast's offline store: each refresh adds the rows that it changed."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import polars as pl

from watchnext.core.files import remove, replacing

_STAMP = "%Y%m%dT%H%M%S%f"
_WHOLE = "whole"


class OfflineRows:
    """Once in every `keep`, a refresh adds all rows. When those are `keep` old, what came before
    them serves no read that was promised, and is deleted."""

    def __init__(
        self, folder: Path, now: datetime, keep: timedelta, anew: bool, whole: bool = False
    ) -> None:
        if anew:
            remove(folder)
        self._folder, self._now, self._added = folder, now, 0
        wholes = {_written(file) for file in folder.glob(f"*-{_WHOLE}-*.parquet")}
        self._expired = {time for time in wholes if now - time >= keep}
        self.whole = whole or wholes == self._expired
        """Whether this refresh must add its unchanged rows too."""

    def add(self, rows: pl.DataFrame) -> None:
        # Feast needs one file, even if it is empty.
        if len(rows) or (self.whole and not self._added):
            name = f"{self._now:{_STAMP}}-{_WHOLE if self.whole else 'changed'}-{self._added}"
            with replacing(self._folder / f"{name}.parquet") as scratch:
                rows.write_parquet(scratch)
            self._added += 1

    def prune(self) -> None:
        for file in self._folder.glob("*.parquet") if self._expired else ():
            if _written(file) < max(self._expired):
                remove(file)


def written_since(folder: Path, time: datetime) -> list[Path]:
    return [file for file in folder.glob("*.parquet") if _written(file) >= time]


def _written(file: Path) -> datetime:
    return datetime.strptime(file.name.partition("-")[0], _STAMP).replace(tzinfo=UTC)
