"""The one record of what serves, changed atomically, with an audit entry for every change."""

import getpass
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, Final, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from watchnext.core.documents import Documents
from watchnext.core.errors import WatchnextError
from watchnext.core.workspace import Workspace

EXTERNAL: Final = "external"
"""Stands where a version would, for the recommender that a team had before watchnext."""

KEPT_CHAMPIONS = 3
RECORD: Final = "record.json"

M = TypeVar("M", bound=BaseModel)


class Deployment(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    revision: int = 0
    """Rises by one with each change."""
    champion: str | None = None
    external: bool = False
    """The team's own recommender is the incumbent: only the challenger's arm gets our lists."""
    previous: tuple[str, ...] = ()
    """The last few champions that a rollback would restore, oldest first."""
    waiting: str | None = None
    """The newest version that passed its gates while it could not start."""
    paused: bool = False
    """Set by a manual rollback. No version is released automatically until it is cleared."""

    challenger: str | None = None
    share: float = Field(default=0.0, ge=0, le=0.5)
    """Of all users, for the challenger. The control is as large."""
    salt: str | None = None
    """New for each experiment, so it also names the experiment in the served log."""
    metric: str | None = None
    steps: tuple[float, ...] = ()
    started_at: datetime | None = None
    """By the wall clock. Decisions use the data's own time."""
    ramped_at: datetime | None = None
    """The data's time when the share last grew."""

    @property
    def incumbent(self) -> str | None:
        """What the control and the unenrolled get."""
        return EXTERNAL if self.external else self.champion

    @property
    def situation(self) -> str:
        """Changes with whatever decides what a promotion, a rollback or a resumption would do."""
        return "/".join(map(str, (self.salt, self.incumbent, self.paused, *self.previous[-1:])))

    @property
    def way_back(self) -> str | None:
        """What a rollback restores."""
        return self.incumbent if self.challenger else next(reversed(self.previous), None)

    def without_experiment(self) -> "Deployment":
        kept = {"revision", "champion", "external", "previous", "waiting", "paused"}
        return Deployment(**self.model_dump(include=kept))

    def but(self, **changes: Any) -> "Deployment":
        return Deployment(**{**self.model_dump(), **changes})


class AuditEntry(BaseModel):
    at: datetime
    actor: str
    action: str
    reason: str
    evidence: dict[str, Any] | None = None
    """The analysis that a check acted on, or the last one before a change by hand."""
    deployment: Deployment
    """The record as this change left it."""


class DeploymentRecord:
    def __init__(self, workspace: Workspace) -> None:
        self.documents = Documents(workspace, "deployment")

    def read(self) -> Deployment:
        """Takes no lock and reads one small document, so a server can poll it."""
        return self._load(Deployment, RECORD, "{}")

    def audit(self, last: int | None = None) -> list[AuditEntry]:
        """Oldest first."""
        revisions = range(1, self.read().revision + 1)
        wanted = revisions if last is None else revisions[max(len(revisions) - last, 0) :]
        return [self._load(AuditEntry, _entry(revision)) for revision in wanted]

    @contextmanager
    def locked(self) -> Iterator[Deployment]:
        """Yields the record, which nobody else can change meanwhile. Hold it only briefly.

        The lock is not the workspace's, so a rollback never waits for a retrain.
        """
        with self.documents.locked():
            yield self.read()

    def write(
        self,
        changed: Deployment,
        action: str,
        reason: str,
        evidence: dict[str, Any] | None = None,
        actor: str | None = None,
    ) -> Deployment:
        """Saves a changed copy of the current record. A copy of an older one is refused."""
        with self.locked() as current:
            if changed.revision != current.revision:
                raise WatchnextError(
                    "The deployment changed while this command was running, so it did nothing. "
                    "See `watchnext status`, then try again."
                )
            saved = changed.but(revision=current.revision + 1)
            entry = AuditEntry(
                at=datetime.now(UTC),
                actor=actor or _actor(),
                action=action,
                reason=reason,
                evidence=evidence,
                deployment=saved,
            )
            # The entry goes first and counts only once the record has its revision, so a crash
            # leaves neither a change without an entry nor an entry without a change.
            for name, content in ((_entry(saved.revision), entry), (RECORD, saved)):
                self.documents.write(name, content.model_dump_json(indent=2))
            return saved

    def _load(self, model: type[M], name: str, default: str = "") -> M:
        content = self.documents.read(name)
        try:
            return model.model_validate_json(default if content is None else content)
        except ValidationError as error:
            problem = error.errors()[0]
            raise WatchnextError(
                f"{self.documents.place(name)} is damaged or from another release of watchnext "
                f"({'.'.join(map(str, problem['loc'])) or 'top level'}: {problem['msg']}). Each "
                "audit entry holds a copy of the record under `deployment`."
            ) from None


def _entry(revision: int) -> str:
    return f"audit/{revision:06d}.json"


def _actor() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return "unknown"
