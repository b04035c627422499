"""The lake's table of contents. Replacing this one file is what commits a change."""

import json
import secrets
from datetime import datetime
from pathlib import Path
from typing import Any, Final

from pydantic import BaseModel, Field

from watchnext.components.data.database import Mark
from watchnext.components.data.schema import Table
from watchnext.components.data.versions import Form
from watchnext.core.errors import DataError
from watchnext.core.files import read, replacing

FORMAT: Final = 1


class Reading(BaseModel):
    """One file or query, as a batch read it."""

    table: Table
    name: str
    digest: str = ""
    stamp: str = ""
    """A file's size and change times, or a hash of a query's rows: a quick test for change."""
    settings: list[str] = []
    columns: list[str] = []
    """The lake's names for the columns that were mapped."""
    marks: tuple[Mark, Mark] | None = None
    """Of a query: where to resume, and the highest value read."""
    rows: int = 0
    rejected: int = 0


class Upload(BaseModel):
    """Item or user rows as they arrived, kept so that versions can be rebuilt after an undo."""

    table: Table
    file: str
    form: Form


class Batch(BaseModel):
    number: int = 0
    created: datetime
    readings: list[Reading] = []
    events: int = 0
    """Rows that the lake did not have."""
    repeated: int = 0
    live: int = 0
    """Rows that came from the service."""
    items: int = 0
    """New or changed rows, as is `users`."""
    users: int = 0
    start: datetime | None = None
    end: datetime | None = None
    columns: list[str] = []
    uploads: list[Upload] = []
    profile: dict[str, float] = {}
    cursor: dict[str, Any] | None = None
    undone: bool = False

    @property
    def rejected(self) -> int:
        return sum(reading.rejected for reading in self.readings)

    def summary(self) -> str:
        counts = {
            "new events": self.events,
            "repeated events": self.repeated,
            "new or changed items": self.items,
            "new or changed users": self.users,
            "rejected rows": self.rejected,
        }
        shown = [f"{count:,} {what}" for what, count in counts.items() if count]
        span = f" ({self.start:%Y-%m-%d} to {self.end:%Y-%m-%d})" if self.start and self.end else ""
        return ", ".join(shown or ["no new rows"]) + span


class Manifest(BaseModel):
    format: int = FORMAT
    revision: int = 0
    batches: list[Batch] = []
    versions: dict[Table, str] = {}
    """The file that holds every version of the items, and of the users."""
    cursor: dict[str, Any] | None = None
    salt: str = Field(default_factory=lambda: secrets.token_hex(16))
    forgotten: list[str] = []
    """Salted hashes of erased users' ids."""

    @property
    def live(self) -> list[Batch]:
        return [batch for batch in self.batches if not batch.undone]

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        if (content := read(path)) is None:
            if any(path.parent.glob("batches/*/*")):
                raise DataError(f"{path} is missing. Restore it from a backup.")
            return cls()
        try:
            values = json.loads(content)
            if values["format"] > FORMAT:
                raise DataError(
                    f"{path.parent} is in format {values['format']}, and this watchnext reads up "
                    f"to format {FORMAT}. Upgrade watchnext."
                )
            return cls.model_validate(values)
        except (ValueError, KeyError, TypeError):
            raise DataError(f"{path} is damaged. Restore it from a backup.") from None

    def write(self, path: Path) -> None:
        with replacing(path) as scratch:
            scratch.write_text(self.model_dump_json(), encoding="utf-8")
