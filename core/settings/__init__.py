"""`watchnext.yaml`, validated."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError, field_validator, model_validator

from watchnext.core import columns as c
from watchnext.core.errors import SettingsError
from watchnext.core.settings.compute import ComputeSettings
from watchnext.core.settings.data import DataSettings
from watchnext.core.settings.models import (
    FeatureSettings,
    GateSettings,
    RankerSettings,
    RetrievalSettings,
    TrainingSettings,
)
from watchnext.core.settings.objectives import Objective, with_observed
from watchnext.core.settings.plugins import Plugin
from watchnext.core.settings.rollout import RolloutSettings, ScheduleSettings
from watchnext.core.settings.section import Section
from watchnext.core.settings.serving import ServingSettings
from watchnext.core.settings.stores import StoreSettings
from watchnext.core.settings.tuning import TuneSettings

S = TypeVar("S", bound=Section)


class Settings(Section):
    data: DataSettings = DataSettings()
    objectives: dict[str, Objective] = {}
    plugins: list[Plugin] = []
    """Python modules in the workspace that add features, sources, rules or gates."""
    features: FeatureSettings = FeatureSettings()
    retrieval: RetrievalSettings = RetrievalSettings()
    ranker: RankerSettings = RankerSettings()
    training: TrainingSettings = TrainingSettings()
    tune: TuneSettings = TuneSettings()
    gates: GateSettings = GateSettings()
    serving: ServingSettings = ServingSettings()
    rollout: RolloutSettings = RolloutSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    stores: StoreSettings = StoreSettings()
    compute: ComputeSettings = ComputeSettings()

    @property
    def logged(self) -> dict[str, Objective]:
        """The objectives that are columns of the log. Only these enter histories."""
        return {name: each for name, each in self.objectives.items() if not each.expression}

    @field_validator("objectives", mode="before")
    @classmethod
    def _expressions_follow_their_columns(cls, given: Any) -> Any:
        return with_observed(given) if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _names_are_free(self) -> "Settings":
        taken = {name for name in vars(c).values() if isinstance(name, str)}
        for name in self.features.context.keys() & {*taken, *self.objectives, "request", "place"}:
            raise ValueError(f"features.context.{name}: that name is taken; map it to another")
        for name in self.objectives.keys() - self.logged.keys():
            if name in taken or not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
                raise ValueError(
                    f"objectives.{name}: give an expression a new name, in lower-case words joined "
                    "by underscores"
                )
        return self

    @model_validator(mode="after")
    def _objectives_fit(self) -> "Settings":
        for name in {"score", "relevance"} & set(self.objectives):
            raise ValueError(f"objectives.{name}: that name is taken; map the column to another")
        primary = self.ranker.primary
        if primary is not None and (
            primary not in self.objectives or self.objectives[primary].negative
        ):
            raise ValueError(f"ranker.primary: {primary!r} is not an objective to maximise")
        return self

    def with_overrides(self, overrides: Sequence[str]) -> "Settings":
        """Applies `KEY=VALUE` strings, where a key is dotted and a value is YAML."""
        return _validate(Settings, overridden(self.model_dump(), overrides), "--set")


def overridden(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Changes `values` in place."""
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise SettingsError(f"--set {override}: write KEY=VALUE, as in ranker.experts=8.")
        *parents, leaf = key.strip().split(".")
        block = values
        for parent in parents:
            block = block.setdefault(parent, {})
            if not isinstance(block, dict):
                raise SettingsError(f"--set {override}: {parent} has no keys under it.")
        block[leaf] = _parse(text, f"--set {override}")
    return values


def load_settings(path: Path) -> Settings:
    return read_section(Settings, path)


def read_section(section: type[S], path: Path) -> S:
    return _validate(section, _parse(path.read_bytes(), str(path)) or {}, str(path))


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise SettingsError(f"{origin} is not valid YAML: {error}") from None


def _validate(section: type[S], values: Any, origin: str) -> S:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, problem['loc'])) or 'top level'}: "
            + ("unknown setting" if problem["type"] == "extra_forbidden" else problem["msg"])
            for problem in error.errors()
        ]
        raise SettingsError(f"{origin}: {'; '.join(problems)}") from None
