"""What a build contains. `make wheel-check` also trains and recommends from an installed wheel."""

import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
LINKS = [path.name for path in (ROOT / "watchnext").iterdir() if path.is_symlink()]


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    folder.mkdir()
    for name in [*LINKS, "watchnext", "pyproject.toml", "setup.py", "README.md"]:
        if (ROOT / name).is_dir():
            caches = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=caches)
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def build(checkout):
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True)


def test_the_wheel_holds_every_file_of_every_layer_under_one_name(checkout):
    sources = [path for name in LINKS for path in [checkout / name, *(checkout / name).rglob("*")]]
    expected = {f"watchnext/{path.relative_to(checkout)}" for path in sources if path.is_file()}
    built = build(checkout)
    assert built.returncode == 0, built.stderr

    (path,) = (checkout / "dist").glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        assert packed == expected | {"watchnext/__init__.py", "watchnext/py.typed"}
        assert wheel.read("watchnext/mlflow.yaml") == (ROOT / "mlflow.yaml").read_bytes()


def test_a_checkout_without_symlinks_fails_to_build_and_says_why(checkout):
    for name in LINKS:
        link = checkout / "watchnext" / name
        link.unlink()
        link.write_text(f"../{name}")
    built = build(checkout)
    assert built.returncode != 0
    assert "core.symlinks=true" in built.stdout + built.stderr


def test_every_dependency_has_a_plain_pin_within_its_range():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [line for line in lines if line and not line.startswith("#")]
    assert [pin for pin in pins if not re.fullmatch(r"[\w.-]+==[\w.]+", pin)] == []

    pinned = {canonicalize_name(pin.split("==")[0]): pin.split("==")[1] for pin in pins}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for text in project["dependencies"] + project["optional-dependencies"]["dev"]:
        requirement = Requirement(text)
        assert pinned[canonicalize_name(requirement.name)] in requirement.specifier, text
