"""Prints `settings.md` from the settings' own documentation: `python docs/reference.py`."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic_core import to_jsonable_python

from watchnext.core.settings import Settings
from watchnext.core.settings.section import Section

HEAD = """# Settings

Every key of `watchnext.yaml`. An unknown key is an error. `--set KEY=VALUE` takes a dotted key and
a YAML value. This page is written by `python docs/reference.py > docs/settings.md`.
"""


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _rows(section: type[Section], prefix: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        if inner := _section_in(field.annotation):
            each = {dict: ".NAME", list: "[]"}.get(get_origin(field.annotation), "")
            yield from _rows(inner, f"{prefix}{name}{each}.")
            continue
        meaning = " ".join((field.description or "").split())
        if get_origin(field.annotation) is Literal:
            meaning += f" One of {', '.join(f'`{value}`' for value in get_args(field.annotation))}."
        default = (
            "required"
            if field.is_required()
            else f"`{json.dumps(to_jsonable_python(field.get_default(call_default_factory=True)))}`"
        )
        cells = (f"`{prefix}{name}`", default, meaning.strip())
        yield f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |"


def page() -> str:
    blocks: dict[str, list[str]] = {}
    for row in _rows(Settings, ""):
        blocks.setdefault(row.split("`")[1].partition(".")[0], []).append(row)
    header = "| Key | Default | Meaning |\n|---|---|---|\n"
    return HEAD + "".join(
        f"\n## {name}\n\n{header}" + "\n".join(rows) + "\n" for name, rows in blocks.items()
    )


if __name__ == "__main__":
    print(page(), end="")
