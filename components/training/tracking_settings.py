"""`mlflow.yaml`, validated. Nothing here imports MLflow, which is slow to load."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Annotated

from pydantic import StringConstraints

from watchnext.core.addresses import filled, require_extra
from watchnext.core.errors import SettingsError
from watchnext.core.files import replacing
from watchnext.core.settings import read_section
from watchnext.core.settings.section import Section

TRACKING_FILE = "mlflow.yaml"
SQLITE = "sqlite:///"
LOCAL_ARTIFACTS = ".watchnext/mlflow/artifacts"

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
StoreUri = Annotated[str, StringConstraints(pattern=r"^([a-z0-9+-]+://.|databricks|\$\{)")]


class TrackingSettings(Section):
    tracking_uri: StoreUri
    registry_uri: StoreUri | None = None
    experiment: Text
    artifact_location: Text | None = None
    registered_model: Annotated[str, StringConstraints(pattern=r"^\w[\w. -]*$")]


def write_default(folder: Path) -> Path:
    """Gives a workspace the default `mlflow.yaml`, unless it already has one."""
    path = folder / TRACKING_FILE
    if not path.exists():
        with replacing(path) as scratch:
            scratch.write_bytes(files("watchnext").joinpath(TRACKING_FILE).read_bytes())
    return path


def load_tracking_settings(folder: Path) -> TrackingSettings:
    """A workspace's settings, with variables filled in and local paths made absolute."""
    path = folder.resolve() / TRACKING_FILE
    if not path.is_file():
        raise SettingsError(
            f"{path} is missing. Restore it, or copy it from a folder made by `watchnext init`."
        )
    written = read_section(TrackingSettings, path)
    tracking = _store(written.tracking_uri, path)
    return written.model_copy(
        update={
            "tracking_uri": tracking,
            "registry_uri": _store(written.registry_uri or written.tracking_uri, path),
            "artifact_location": _artifacts(written.artifact_location, tracking, path),
        }
    )


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(SQLITE)) if uri.startswith(SQLITE) else None


def is_server(uri: str) -> bool:
    return uri.startswith(("http", "databricks"))


def _store(uri: str, origin: Path) -> str:
    uri = filled(uri, origin)
    if re.match(r"postgresql(\+psycopg)?:", uri):
        require_extra("postgres", str(origin))
    file = sqlite_file(uri)
    if file is None:
        return uri
    file = (origin.parent / file.expanduser()).resolve()
    # MLflow and SQLAlchemy disagree on whether these are escapes, and would open another file.
    if re.search(r"\?|%[0-9A-Fa-f]{2}", str(file)):
        raise SettingsError(
            f"{origin}: MLflow cannot keep its database at {file}, a path with ? or a % escape. "
            "Rename the folder."
        )
    return f"{SQLITE}{file}"


def _artifacts(location: str | None, tracking_uri: str, origin: Path) -> str | None:
    if location is None and is_server(tracking_uri):
        return None
    location = filled(location or LOCAL_ARTIFACTS, origin)
    if location.startswith("s3://"):
        require_extra("s3", f"artifact_location in {origin}")
    if re.match(r"[a-z0-9-]+:/", location):
        return location
    return (origin.parent / Path(location).expanduser()).resolve().as_uri()
