"""Builds a Bento of the code and one bundle, in the store that `bentoml list` shows."""

import fcntl
import hashlib
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any, Final

import yaml

import watchnext
from watchnext.components.recommender.bundle import Bundle
from watchnext.components.training.registry import Registry, copy_package, requirements
from watchnext.core.errors import WatchnextError
from watchnext.core.workspace import Workspace
from watchnext.deploy.home import BUNDLE, LABEL, Label

PACKAGE: Final = "watchnext"
# BentoML first tries a tag as `module:name`, which must not import the installed package.
NAME: Final = "watchnext-service"
KEPT: Final = 3
SERVED_SETTINGS: Final = {"objectives", "features", "serving"}
_README: Final = """\
# watchnext, model version {version}

    bentoml serve {tag}

It follows the workspace that built it, or the one in `WATCHNEXT_WORKSPACE`. With neither, it serves
its own bundle. Set `WATCHNEXT_API_KEY` to serve other machines. The calls are described at `/`.
"""


def build_bento(workspace: Workspace, version: str) -> str:
    """Gives the tag. Of the workspace's earlier Bentos, the latest and those in use stay."""
    import bentoml
    from bentoml.exceptions import BentoMLException

    bundle = Bundle.open(Registry(workspace).fetch(version))
    owner = hashlib.sha256(bytes(workspace.root)).hexdigest()[:8]
    tag = f"{NAME}:v{version}-{owner}"
    try:
        mine = [b for b in bentoml.list() if b.info.labels.get("workspace") == owner]
        mine.sort(key=lambda bento: bento.info.creation_time, reverse=True)
        for age, bento in enumerate(mine, 1):
            if (age >= KEPT or str(bento.tag) == tag) and not _in_use(bento):
                bentoml.delete(bento.tag)
        if not any(str(bento.tag) == tag for bento in bentoml.list()):
            _build(workspace, bundle, version, tag, owner)
    except (BentoMLException, OSError) as error:
        raise WatchnextError(
            f"Could not build the Bento {tag}: {error}. Check that BENTOML_HOME (by default "
            "~/bentoml) can be written to."
        ) from None
    return tag


def _build(workspace: Workspace, bundle: Bundle, version: str, tag: str, owner: str) -> None:
    # `bentoml.build` would install uv, even with nothing to lock. This is the step under it.
    from bentoml._internal.bento.bento import Bento
    from bentoml._internal.bento.build_config import BentoBuildConfig

    from watchnext.deploy.openapi import specification
    from watchnext.deploy.routes import routes

    options: dict[str, Any] = {
        "name": NAME,
        "service": "watchnext.deploy.service:Watchnext",
        "labels": {"workspace": owner, "model_version": version},
        "description": _README.format(version=version, tag=tag),
        "python": {
            "packages": requirements(workspace),
            "lock_packages": False,
            "pack_git_packages": False,
        },
    }
    logging.getLogger("bentoml").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as empty:
        created = Bento.create(
            BentoBuildConfig(**options),
            tag.partition(":")[2],
            empty,
            enabled_features=["no_image"],
        )
    source, package = Path(created.path) / "src", Path(watchnext.__file__).parent
    copy_package(source)
    shutil.copytree(bundle.folder, source / BUNDLE)
    settings = workspace.settings.model_dump(include=SERVED_SETTINGS)
    label = Label(version=version, workspace=workspace.root, settings=settings)  # type: ignore[arg-type]
    (source / LABEL).write_text(label.model_dump_json(indent=1), encoding="utf-8")
    described = yaml.safe_dump(specification(routes(workspace.settings)))
    (Path(created.path) / "apis" / "openapi.yaml").write_text(described, encoding="utf-8")
    saved = Path(created.save().path) / "src" / PACKAGE
    # Numba keeps its compiled kernels only while their source files keep their times.
    for file in saved.rglob("*.py"):
        shutil.copystat(package / file.relative_to(saved), file)


def _in_use(bento: Any) -> bool:
    try:
        with (Path(bento.path) / "src" / LABEL).open("rb") as label:
            fcntl.flock(label, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
