"""Where heavy work runs, and in what pieces."""

import re

from pydantic import NonNegativeInt, PositiveInt, field_validator

from watchnext.core.settings.section import Section


class ComputeSettings(Section):
    partition_rows: PositiveInt = 1_000_000
    """Features of a longer log are built in partitions of about this many events."""
    ray: str | None = None
    """A Ray cluster that this machine has joined, as HOST:PORT. Left out, all runs here."""
    workers: PositiveInt = 2
    """How many Ray workers train a model together."""
    worker_cpus: PositiveInt = 1
    """The cores that Ray gives each worker, task or trial."""
    min_steps: NonNegativeInt = 5_000
    """A fit of fewer steps stays here, since starting workers would take longer than it does."""

    @field_validator("ray")
    @classmethod
    def _is_address(cls, address: str | None) -> str | None:
        found = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", address or "")
        if address is not None and not (found and int(found[2]) < 2**16):
            raise ValueError("write the head node's HOST:PORT, as in 10.0.0.5:6379")
        return address
