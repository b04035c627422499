"""`watchnext train`: a candidate that is tracked and gated like any other, and never ships."""

from watchnext.components.data import ingest
from watchnext.components.data.lake import Lake
from watchnext.components.recommender.refresh import refresh_features
from watchnext.components.training.candidate import Candidate, build_candidate
from watchnext.core.errors import SettingsError
from watchnext.core.workspace import Workspace


def run_experiment(workspace: Workspace, name: str | None = None) -> Candidate:
    """Trains on the lake as it is, since ingesting would change what is served."""
    saved = Workspace.open(workspace.root)
    if workspace.settings.data != saved.settings.data:
        raise SettingsError(
            "--set cannot change `data`, since the lake is shared. Edit watchnext.yaml instead."
        )
    with saved.writing():
        if not Lake(saved).batches() and (staged := ingest.stage(saved)):
            ingest.validate(saved, staged)
            ingest.commit(saved, staged)
        refresh_features(saved)
        return build_candidate(workspace, shipping=False, name=name)
