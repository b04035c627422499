"""Refuses a checkout without its symlinks, which would build an empty package."""

from pathlib import Path

from setuptools import setup

LAYERS = ("cli", "flows", "deploy", "components", "features", "core")

package = Path(__file__).parent / "watchnext"
if broken := [layer for layer in LAYERS if not (package / layer).is_dir()]:
    raise SystemExit(
        f"watchnext/{broken[0]} should be a symlink to ../{broken[0]}, but this checkout has no "
        "symlinks. Clone again with `git clone -c core.symlinks=true` (on Windows, inside WSL)."
    )

setup()
