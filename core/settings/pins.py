"""Score weights and rules that an experiment set, and that stay with the model if it wins."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from watchnext.core.settings import Settings
from watchnext.core.settings.serving import RuleSettings

RULES = "serving.rules."


class Pin(BaseModel):
    """It holds while `watchnext.yaml` says `instead_of`, so a later edit there takes over."""

    value: Any
    instead_of: Any


Pins = Mapping[str, Pin]


def adjustable(settings: Settings) -> dict[str, Any]:
    """By dotted key, the settings that can change with no new training."""
    return {
        **{f"objectives.{name}.weight": each.weight for name, each in settings.objectives.items()},
        "ranker.relevance_weight": settings.ranker.relevance_weight,
        **{RULES + name: value for name, value in settings.serving.rules},
    }


def pins_between(saved: Settings, chosen: Settings) -> dict[str, Pin]:
    before = adjustable(saved)
    return {
        key: Pin(value=value, instead_of=before.get(key))
        for key, value in adjustable(chosen).items()
        if value != before.get(key)
    }


def with_pins(saved: Settings, pins: Pins) -> Settings:
    now = adjustable(saved)
    held = {key: pin.value for key, pin in pins.items() if now.get(key, ()) == pin.instead_of}
    return saved.with_overrides([f"{key}={json.dumps(value)}" for key, value in held.items()])


def pinned_rules(rules: RuleSettings, pins: Pins) -> RuleSettings:
    found = {name: pins.get(RULES + name) for name in RuleSettings.model_fields}
    held = {n: pin.value for n, pin in found.items() if pin and pin.instead_of == getattr(rules, n)}
    return rules.model_copy(update=held)
