"""The models that a worker holds. It follows the deployment record, away from requests."""

import gc
import logging
import time
from dataclasses import dataclass
from pathlib import Path

from watchnext.components.experiments.assignment import Assignment, assign
from watchnext.components.experiments.record import Deployment, DeploymentRecord
from watchnext.components.recommender.api import Recommender
from watchnext.components.recommender.bundle import Bundle
from watchnext.components.training.registry import Registry
from watchnext.core.errors import WatchnextError
from watchnext.deploy import metrics
from watchnext.deploy.home import Home

RETRY_SECONDS = 10
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lineup:
    """Replaced whole, so a request sees one record and the models that go with it."""

    deployment: Deployment
    models: dict[str, Recommender]
    default: Recommender
    """The champion, or what stands in for it."""

    def route(self, user_id: str | None) -> tuple[Assignment, Recommender]:
        """A challenger that is not loaded leaves its users with the champion, and says so."""
        assigned = assign(self.deployment, user_id)
        found = self.models.get(assigned.version or "")
        if found is None and assigned.arm == "challenger":
            arm = "external" if self.deployment.external else "champion"
            assigned = assigned._replace(arm=arm)  # type: ignore[arg-type]
        return assigned, found or self.default

    @property
    def loaded(self) -> set[Recommender]:
        return {self.default, *self.models.values()}


class Fleet:
    def __init__(self, home: Home) -> None:
        self.home = home
        self._retry_at: dict[str, float] = {}
        try:
            deployment = self._record()
        except WatchnextError as error:
            log.error("%s", error)
            deployment = Deployment(champion=home.packed_version)
        models = self._models(deployment, {})
        default = models.get(deployment.champion or "") or self._stand_in(deployment)
        self.lineup = Lineup(deployment, models, default)
        _settle()

    def follow(self) -> None:
        """A new version is loaded, checked and warmed before any request is sent to it."""
        deployment, old = self._record(), self.lineup
        held = {model.version: model for model in old.loaded if model.version}
        if deployment != old.deployment:
            # A rollback to a model that is here must not wait for another one to load.
            kept = {version: held[version] for version in _named(deployment) & held.keys()}
            if deployment.champion in kept and deployment.challenger is None:
                old = self.lineup = Lineup(deployment, kept, kept[deployment.champion])
        models = self._models(deployment, held)
        if (deployment, models) != (old.deployment, old.models):
            default = models.get(deployment.champion or "", old.default)
            self.lineup = Lineup(deployment, models, default)
            del old, held
            _settle()

    def refresh(self) -> None:
        for model in self.lineup.loaded:
            model.refresh()

    def _record(self) -> Deployment:
        workspace = self.home.workspace
        found = DeploymentRecord(workspace).read() if workspace else Deployment()
        return found if found.champion else found.but(champion=self.home.packed_version)

    def _models(
        self, deployment: Deployment, held: dict[str, Recommender]
    ) -> dict[str, Recommender]:
        found = {v: held.get(v) or self._load(v) for v in _named(deployment)}
        metrics.BEHIND.set(sum(model is None for model in found.values()))
        return {version: model for version, model in found.items() if model}

    def _load(self, version: str) -> Recommender | None:
        if time.monotonic() < self._retry_at.get(version, 0):
            return None
        try:
            model = self._warmed(Bundle.open(self._folder(version)), version)
        except Exception as error:  # Whatever is wrong with it, the models that serve must go on.
            log.error("Version %s was refused: %s", version, error)
            metrics.LOADS.labels("refused").inc()
            self._retry_at[version] = time.monotonic() + RETRY_SECONDS
            return None
        log.info("Version %s is loaded.", version)
        metrics.LOADS.labels("loaded").inc()
        return model

    def _folder(self, version: str) -> Path:
        """Neither MLflow nor its settings are touched while there is a copy here."""
        workspace = self.home.workspace
        if workspace and workspace.bundle(version).is_dir():
            return workspace.bundle(version)
        if workspace is None or version == self.home.packed_version:
            return self.home.packed
        return Registry(workspace).fetch(version)

    def _stand_in(self, deployment: Deployment) -> Recommender:
        """The last champion that loads, else the Bento's own bundle, else trending."""
        for version in reversed(deployment.previous):
            if model := self._load(version):
                return model
        if self.home.packed_version:
            return self._warmed(Bundle.open(self.home.packed), self.home.packed_version)
        return self._warmed(None, None)

    def _warmed(self, bundle: Bundle | None, version: str | None) -> Recommender:
        model = Recommender(bundle, self.home.workspace, version, self.home.settings)
        model.warm()
        return model


def _named(deployment: Deployment) -> set[str]:
    return {version for version in (deployment.champion, deployment.challenger) if version}


def _settle() -> None:
    """Takes what is loaded out of the collector's sight, whose full passes stall every request."""
    gc.collect()
    gc.freeze()
