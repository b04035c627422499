"""Where a running service finds its workspace, and in a Bento, the bundle packed with it."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from pydantic import BaseModel

from watchnext.core.settings import Settings
from watchnext.core.workspace import SETTINGS_FILE, Workspace

WORKSPACE_VARIABLE: Final = "WATCHNEXT_WORKSPACE"
LABEL: Final = "watchnext-bento.json"
BUNDLE: Final = "bundle"
# In a Bento, the label and the bundle stand beside the package.
BESIDE: Final = Path(__file__).absolute().parents[2]


class Label(BaseModel):
    version: str
    workspace: Path
    settings: Settings
    """Only the blocks that serving needs, none of which holds an address or a secret."""


@dataclass(frozen=True)
class Home:
    workspace: Workspace | None
    settings: Settings
    packed_version: str | None = None
    packed: Path = BESIDE / BUNDLE

    @classmethod
    def find(cls) -> "Home":
        named = os.environ.get(WORKSPACE_VARIABLE)
        if not (BESIDE / LABEL).exists():
            workspace = Workspace.open(named or ".")
            return cls(workspace, workspace.settings)
        label = Label.model_validate_json((BESIDE / LABEL).read_bytes())
        if named or (label.workspace / SETTINGS_FILE).exists():
            workspace = Workspace.open(named or label.workspace)
            return cls(workspace, workspace.settings, label.version)
        logging.getLogger(__name__).warning(
            "No workspace is at %s, so lists are degraded and events are refused. Set %s.",
            label.workspace,
            WORKSPACE_VARIABLE,
        )
        return cls(None, label.settings, label.version)
