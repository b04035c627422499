import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_command_reference_is_what_the_commands_say():
    # In a process of its own, since commands are listed in the order of their import.
    page = subprocess.check_output([sys.executable, DOCS / "commands.py"], text=True)
    assert (DOCS / "cli.md").read_text("utf-8") == page, "python docs/commands.py > docs/cli.md"
