"""Where heavy work runs, and in what pieces."""

from pydantic import PositiveInt

from watchnext.core.settings.section import Section


class ComputeSettings(Section):
    partition_rows: PositiveInt = 1_000_000
    """Features of a longer log are built in partitions of about this many events."""
