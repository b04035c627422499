"""Deletes old model versions, so that years of nightly retrains fit on a disk."""

from watchnext.components.experiments.record import KEPT_CHAMPIONS, DeploymentRecord
from watchnext.components.training.registry import Registry
from watchnext.core.workspace import Workspace


def prune(workspace: Workspace) -> list[str]:
    """Gives the versions that it deleted."""
    registry, record = Registry(workspace), DeploymentRecord(workspace)
    deleted = []
    with workspace.writing():
        oldest_first = [found.version for found in registry.versions()]
        for version in oldest_first[: -workspace.settings.schedule.keep_versions]:
            # Asked each time, since `rollout start` may pick an old version meanwhile.
            if version not in protected(record):
                registry.delete(version)
                deleted.append(version)
    return deleted


def protected(record: DeploymentRecord) -> set[str]:
    """Those in use, the last champions before this one, and those that a rollback would restore."""
    now = record.read()
    reigns = dict.fromkeys(entry.deployment.champion for entry in reversed(record.audit()))
    former = [version for version in reigns if version != now.champion][:KEPT_CHAMPIONS]
    return {v for v in (now.champion, now.challenger, now.waiting, *former, *now.previous) if v}
