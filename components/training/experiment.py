"""`watchnext train`: a candidate that is tracked and gated like any other, and never ships."""

from collections.abc import Sequence

from watchnext.components.data import ingest
from watchnext.components.data.lake import Lake
from watchnext.components.recommender.refresh import refresh_features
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
            refresh_features(saved)
            return reweigh(saved, origin, overrides, name)
        workspace = prepared(saved, overrides)
        refresh_features(saved)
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
    return with_pins_of(champion, saved).with_overrides(overrides)


def _require_same_stores(overrides: Sequence[str]) -> None:
    for block in {"data", "stores"} & {
        each.split("=")[0].split(".")[0].strip() for each in overrides
    }:
        raise SettingsError(
            f"--set cannot change `{block}`, since the lake is shared. Edit watchnext.yaml instead."
        )
