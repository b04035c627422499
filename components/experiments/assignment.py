"""Which users try the challenger: a salted hash, so every worker agrees without talking."""

from hashlib import blake2b
from typing import Literal, NamedTuple

from watchnext.components.experiments.record import Deployment

Group = Literal["challenger", "control", "unenrolled"]
Arm = Literal["champion", "challenger", "external"]


class Assignment(NamedTuple):
    group: Group
    """For the served log. The control and the unenrolled get the same lists."""
    arm: Arm
    """For the reply. `external` tells the caller to show its own list."""
    version: str | None
    """The model that answers. None for the external arm, or before there is a champion."""


def bucket(salt: str, user_id: str) -> float:
    """The user's fixed place in [0, 1) for one experiment."""
    digest = blake2b(f"{salt}:{user_id}".encode(), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


def group_of(place: float, share: float) -> Group:
    """The arms grow inwards from the two ends, so only the unenrolled ever move."""
    if place < share:
        return "challenger"
    return "control" if place >= 1 - share else "unenrolled"


def assign(deployment: Deployment, user_id: str | None) -> Assignment:
    """Visitors with no id are never enrolled, since they cannot be followed."""
    group: Group = "unenrolled"
    if deployment.challenger and deployment.salt and user_id:
        group = group_of(bucket(deployment.salt, user_id), deployment.share)
    if group == "challenger":
        return Assignment(group, "challenger", deployment.challenger)
    if deployment.external:
        return Assignment(group, "external", None)
    return Assignment(group, "champion", deployment.champion)
