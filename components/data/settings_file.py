"""Writes `watchnext.yaml`. Its comments come from the settings' own documentation."""

import textwrap
from collections.abc import Iterator
from typing import Any, Final

import yaml

from watchnext.components.data.schema import TABLES, Table
from watchnext.core.settings import Settings
from watchnext.core.settings.objectives import Objective
from watchnext.core.settings.section import Section

_WIDTH: Final = 100
_OFFERED: Final[dict[str, tuple[str, ...]]] = {
    "data.events": ("time_zone", "values"),
    "data.items": ("path",),
    "data.users": ("path",),
    "data.checks": ("max_bad_share", "expectations"),
    "features": ("history_length",),
    "retrieval": ("sources",),
    "ranker": ("formulation", "experts", "position", "epochs"),
    "training": ("seed", "warm_start", "device"),
    "gates": ("list_margin", "prediction_margin", "min_users"),
    "rollout": ("mode", "steps", "step_hours", "deadline_days", "metric"),
    "stores": ("database", "online", "files"),
    "schedule": ("ingest", "retrain", "timezone"),
}
"""The settings that are shown at their defaults, as comments."""


def render(settings: Settings, ignored: dict[Table, dict[str, str]]) -> str:
    lines = ["# A commented setting shows its default. Remove the # from it and from its block."]
    notes = {f"data.{table}": left_out(ignored.get(table, {})) for table in TABLES}
    for name in Settings.model_fields:
        if name == "objectives":
            lines += ["", *_objectives(settings.objectives)]
        elif name == "plugins":
            files = [plugin.file for plugin in settings.plugins]
            lines += ["", *_comment(Settings.model_fields[name].description)]
            lines += _entry(name, files) if files else ["# plugins: []"]
        elif block := list(_block(name, getattr(settings, name), notes)):
            lines += ["", *block]
    return "\n".join(lines) + "\n"


def left_out(ignored: dict[str, str]) -> list[str]:
    reasons: dict[str, list[str]] = {}
    for column, reason in ignored.items():
        reasons.setdefault(reason, []).append(column.strip())
    return [f"Ignored ({reason}): {', '.join(columns)}" for reason, columns in reasons.items()]


def _block(path: str, section: Section, notes: dict[str, list[str]]) -> Iterator[str]:
    changed, values = section.model_dump(exclude_defaults=True), section.model_dump(mode="json")
    offered = _OFFERED.get(path, ())
    body: list[str] = []
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, Section):
            body += _block(f"{path}.{name}", value, notes)
        elif name in changed:
            body += [*_comment(field.description), *_entry(name, values[name])]
        elif name in offered:
            body += _comment(field.description)
            body += [f"# {line}" for line in _entry(name, values[name])]
    for note in notes.get(path, []):
        body += _comment(note)
    if body:
        yield f"{'' if changed else '# '}{path.rpartition('.')[2]}:"
        yield from (f"  {line}" for line in body)


def _objectives(objectives: dict[str, Objective]) -> Iterator[str]:
    yield "# What the ranker predicts, by feedback column."
    for name, field in Objective.model_fields.items():
        yield from _comment(f"{name}: {field.description}")
    if not objectives:
        yield "# The log has only watches, so the ranker learns to tell them from other videos."
    shown = {
        name: objective.model_dump(include={"kind", "observed", "role"})
        | objective.model_dump(exclude_defaults=True)
        for name, objective in objectives.items()
    }
    yield from _dump({"objectives": shown}, None)


def _entry(name: str, value: Any) -> list[str]:
    return _dump({name: value}, None if isinstance(value, list) else False)


def _dump(value: dict[str, Any], flow: bool | None) -> list[str]:
    text = yaml.safe_dump(
        value, sort_keys=False, allow_unicode=True, default_flow_style=flow, width=_WIDTH - 8
    )
    return text.rstrip("\n").split("\n")


def _comment(text: str | None) -> list[str]:
    printable = "".join(letter if letter.isprintable() else " " for letter in text or "")
    return [f"# {line}" for line in textwrap.wrap(printable, _WIDTH - 6)]


def summary(settings: Settings, ignored: dict[Table, dict[str, str]]) -> str:
    """What `init` inferred, for the terminal."""
    lines = []
    for table, columns in ignored.items():
        source = getattr(settings.data, table)
        lines.append(f"{table}: {source.path}")
        for name, column in source.columns.items():
            unit = f" ({source.units[name]})" if name in source.units else ""
            lines.append(f"  {name:<17} <- {column.strip()}{unit}")
        rest = source.model_dump(exclude={"path", "columns", "units"}, exclude_defaults=True)
        for name, value in rest.items():
            if isinstance(value, dict):
                value = [f"{key} -> {entry}" for key, entry in value.items()]
            lines.append(f"  {name}: {', '.join(value) if isinstance(value, list) else value}")
        lines += [f"  {note}" for note in left_out(columns)]
    lines.append("objectives:" if settings.objectives else "objectives: none; every row is a watch")
    for name, objective in settings.objectives.items():
        when = "after a click" if objective.observed == "click" else "on every row"
        facts = [objective.kind, objective.role, f"observed {when}"]
        facts += ["less is better"] if objective.negative else []
        facts += [] if objective.liked_from is None else [f"liked from {objective.liked_from:g}"]
        lines.append(f"  {name:<17} {', '.join(facts)}")
    return "\n".join(lines)
