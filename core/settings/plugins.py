"""The modules named under `plugins`. Their text is a setting, so a bundle keeps its own copy."""

import hashlib
import tokenize
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator


class Plugin(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    file: str
    source: str | None = None
    """None until it has been read, and when it cannot be."""

    @model_validator(mode="before")
    @classmethod
    def _named(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        return {"file": given if given.endswith(".py") else f"{given.replace('.', '/')}.py"}

    @property
    def digest(self) -> str:
        return hashlib.sha256((self.source or "").encode()).hexdigest()[:8]

    def read(self, root: Path) -> "Plugin":
        """Never fails, so that a lost file cannot stop a rollback or a service."""
        try:
            with tokenize.open(root / self.file) as file:
                return Plugin(file=self.file, source=file.read())
        except (OSError, SyntaxError, ValueError):
            return self
