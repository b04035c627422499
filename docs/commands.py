"""Prints `cli.md` from the commands' own help: `python docs/commands.py`."""

from collections.abc import Iterator
from typing import Any

import typer

import watchnext.cli.__main__  # noqa: F401  (registers the commands)
from watchnext.cli.app import app

HEAD = """# Commands

Commands act on the current folder's workspace, or on the one in `--workspace DIR` (`-w`). The exit
status is 0 when done, 2 for bad input or settings, and 3 when a gate rejects the candidate. This
page is written by `python docs/commands.py > docs/cli.md`.
"""
USUAL = ("-w, --workspace DIR", "The workspace folder.  [default: .]")


def _sections(command: Any, name: str) -> Iterator[str]:
    for word, inner in getattr(command, "commands", {}).items():
        yield from _sections(inner, f"{name} {word}")
    if hasattr(command, "commands"):
        return
    context = typer.Context(command)
    usage = " ".join([name, *command.collect_usage_pieces(context)[1:]])
    records = [parameter.get_help_record(context) for parameter in command.params]
    rows = [
        f"| `{option}` | {' '.join(meaning.split())} |"
        for option, meaning in (
            [cell.replace("|", r"\|") for cell in record]
            for record in records
            if record not in (None, USUAL)
        )
    ]
    table = "\n".join(["", "| Takes | Meaning |", "|---|---|", *rows, ""]) if rows else ""
    yield f"\n## `{usage}`\n\n{command.help}\n{table}"


def page() -> str:
    return HEAD + "".join(_sections(typer.main.get_command(app), "watchnext"))


if __name__ == "__main__":
    print(page(), end="")
