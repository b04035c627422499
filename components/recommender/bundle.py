"""A model version on disk: immutable, checksummed, numbered by format, and with no pickle."""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import BaseModel, ConfigDict, ValidationError

from watchnext.components.recommender.model import Facts, Model
from watchnext.core.errors import ModelError
from watchnext.core.settings import Settings
from watchnext.core.settings.pins import Pin
from watchnext.core.workspace import Workspace
from watchnext.features.store import Snapshot

FORMAT = 1
MANIFEST, MANIFEST_DIGEST, ITEMS = "manifest.json", "manifest.sha256", "items.parquet"
SHIPPED, EVALUATED = "shipped", "evaluated"
# The settings that make a model. The others belong to the workspace, and may hold addresses.
MODEL_SETTINGS = {"objectives", "plugins", "features", "retrieval", "ranker", "training"}


class Diagnostics(BaseModel):
    """The numbers behind MLflow's pictures and the console's charts."""

    # A model that diverged is rejected by its gates, and its bundle must still open.
    model_config = ConfigDict(ser_json_inf_nan="constants")

    position_bias: dict[str, list[float]] = {}
    """By device: the logit at each position, less that at the first."""
    expert_use: dict[str, list[float]] = {}
    """By objective: each expert's mean gate weight."""
    calibration: dict[str, list[tuple[float, float]]] = {}
    """By objective: the predicted and the actual mean of each tenth of the predictions."""
    trade_off: dict[str, Any] | None = None
    """The fields of a `TradeOff`."""


class Lineage(BaseModel):
    """The data behind a bundle, and how it fared."""

    fingerprint: str = ""
    batches: list[int] = []
    revision: int = 0
    parent: str | None = None
    shipping: bool = False
    """Made by a retrain, and not as an experiment."""
    inherited: dict[str, Pin] | None = None
    """For a retrain, the pins of the champion at the time."""
    gates: dict[str, Any] = {}
    created: datetime | None = None
    run_id: str | None = None
    training: str = ""
    """Whether it was a warm start or a full retrain, and why."""
    metrics: dict[str, float] = {}
    diagnostics: Diagnostics = Diagnostics()


class Manifest(Lineage):
    model_config = Diagnostics.model_config

    format: int
    settings: dict[str, Any]
    states: dict[str, Facts]
    checksums: dict[str, str]


@dataclass(frozen=True)
class Bundle:
    """`SHIPPED` serves. `EVALUATED` is that model before it caught up on the gate window."""

    folder: Path
    manifest: Manifest

    @classmethod
    def write(
        cls, folder: Path, states: dict[str, Model], items: Snapshot, lineage: Lineage
    ) -> "Bundle":
        """`items` lets the bundle answer by itself when the feature store is out of reach."""
        folder.mkdir(parents=True, exist_ok=True)
        for state, model in states.items():
            tensors = {name: value.contiguous() for name, value in model.state_dict().items()}
            (folder / f"{state}.safetensors").write_bytes(safetensors.torch.save(tensors))
        items.without_users().write(folder / ITEMS)
        files = [ITEMS, *(f"{state}.safetensors" for state in states)]
        manifest = Manifest(
            **lineage.model_dump(),
            format=FORMAT,
            settings=states[SHIPPED].settings.model_dump(mode="json", include=MODEL_SETTINGS),
            states={state: model.facts for state, model in states.items()},
            checksums={name: _digest((folder / name).read_bytes()) for name in files},
        )
        content = manifest.model_dump_json(indent=1).encode()
        (folder / MANIFEST).write_bytes(content)
        (folder / MANIFEST_DIGEST).write_text(_digest(content))
        return cls(folder, manifest)

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        try:
            content = (folder / MANIFEST).read_bytes()
            if (found := _Format.model_validate_json(content).format) > FORMAT:
                raise ModelError(
                    f"The model in {folder} has format {found}, and this watchnext reads up to "
                    f"{FORMAT}. Upgrade watchnext."
                )
            if _digest(content).encode() != (folder / MANIFEST_DIGEST).read_bytes():
                raise _damaged(folder / MANIFEST)
            return cls(folder, Manifest.model_validate_json(content))
        except (OSError, ValidationError):
            raise _damaged(folder / MANIFEST) from None

    @property
    def settings(self) -> Settings:
        return Settings.model_validate(self.manifest.settings)

    @property
    def pins(self) -> dict[str, Pin]:
        return self.manifest.states[SHIPPED].pins

    def applied_to(self, workspace: Workspace) -> Workspace:
        """The workspace with this model's own settings."""
        own = {block: getattr(self.settings, block) for block in MODEL_SETTINGS}
        return Workspace(workspace.root, workspace.settings.model_copy(update=own))

    def model(self, state: str = SHIPPED) -> Model:
        model = Model(self.settings, self.manifest.states[state].model_copy(deep=True))
        tensors = safetensors.torch.load(self._read(f"{state}.safetensors"))
        for name, _ in list(model.named_buffers()):  # their sizes come from the data
            if name in tensors:
                owner, _, leaf = name.rpartition(".")
                setattr(model.get_submodule(owner), leaf, tensors[name])
        try:
            model.load_state_dict(tensors)
        except RuntimeError:
            raise ModelError(
                f"The model in {self.folder} has other layers than this watchnext builds from its "
                "settings. Use the watchnext that trained it."
            ) from None
        return model

    def state_before(self, time: int) -> str | None:
        """The latest state that has seen nothing from `time` on."""
        seen = {s: f.seen_until for s, f in self.manifest.states.items() if f.seen_until <= time}
        return max(seen, key=seen.__getitem__, default=None)

    def items(self) -> Snapshot:
        return Snapshot.parse(self._read(ITEMS))

    def _read(self, name: str) -> bytes:
        path = self.folder / name
        if (
            not path.is_file()
            or _digest(content := path.read_bytes()) != self.manifest.checksums[name]
        ):
            raise _damaged(path)
        return content


class _Format(BaseModel):
    format: int


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _damaged(path: Path) -> ModelError:
    return ModelError(
        f"{path} is missing or damaged. Delete {path.parent} to fetch it from MLflow again, "
        "or use another version."
    )
