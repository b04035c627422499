"""`watchnext train`: a candidate that is tracked and gated like any other, and never ships."""

from collections.abc import Sequence

from watchnext.components.data import ingest
from watchnext.components.data.lake import Lake
from watchnext.components.recommender.refresh import feature_origin, refresh_features
from watchnext.components.training import pages
from watchnext.components.training.candidate import (
    Candidate,
    build_candidate,
    champion_of,
    with_pins_of,
)
from watchnext.components.training.reweigh import reweigh
from watchnext.core.errors import SettingsError
from watchnext.core.workspace import Workspace
from watchnext.features.store import Store


def run_experiment(
    saved: Workspace,
    overrides: Sequence[str] = (),
    name: str | None = None,
    origin: str | None = None,
) -> Candidate:
    """With an `origin`, that version's networks are kept and nothing is trained."""
    with saved.writing():
        if origin:
            _require_same_stores(overrides)
            _refresh(saved)
            return reweigh(saved, origin, overrides, name)
        workspace = prepared(saved, overrides)
        _refresh(saved)
        return build_candidate(workspace, shipping=False, name=name, label=pages.short(overrides))


def prepared(saved: Workspace, overrides: Sequence[str]) -> Workspace:
    """What a retrain would use, changed as asked.

    The lake stays as it is unless it is empty, since ingesting would change what is served.
    """
    _require_same_stores(overrides)
    if not Lake(saved).batches():
        with saved.writing():
            if staged := ingest.stage(saved):
                ingest.validate(saved, staged)
                ingest.commit(saved, staged)
    _, champion = champion_of(saved) or (None, None)
    workspace = with_pins_of(champion, saved).with_overrides(overrides)
    for name in ("history_length", "engaged_users"):
        kept = getattr(saved.settings.features, name)
        if getattr(workspace.settings.features, name) > kept:
            raise SettingsError(
                f"--set cannot raise features.{name} above the {kept} that Feast holds. Raise it "
                "in watchnext.yaml, and run `watchnext ingest`."
            )
    return workspace


def _refresh(saved: Workspace) -> None:
    wanted = feature_origin(saved)["settings"]
    if Store.of(saved).origin().get("settings", wanted) != wanted and champion_of(saved):
        raise SettingsError(
            "watchnext.yaml has changed what Feast holds since the last ingest, and the champion "
            "serves from that too. Run `watchnext ingest` to apply the change, or undo it and "
            "try it with --set."
        )
    refresh_features(saved)


def _require_same_stores(overrides: Sequence[str]) -> None:
    for block in {"data", "stores"} & {
        each.split("=")[0].split(".")[0].strip() for each in overrides
    }:
        raise SettingsError(
            f"--set cannot change `{block}`, since the lake is shared. Edit watchnext.yaml instead."
        )
