"""Plug-in gates, and what they are shown."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from watchnext.components.evaluation.gates import Check
from watchnext.components.plugins.parts import parts_of
from watchnext.core.errors import PluginError
from watchnext.core.settings import Settings


@dataclass(frozen=True)
class Review:
    """A model on the held-out events."""

    metrics: Mapping[str, float]
    """Under their names in MLflow, such as `ndcg_at_10` and `click.auc.low`."""
    lists: pl.DataFrame
    """Ten videos for each returning user: `user_id`, `rank`, `item_id` and its attributes."""
    champion: "Review | None" = None
    """The champion, on the same users. None for the first model."""


def own_checks(settings: Settings, review: Review) -> Iterator[Check]:
    for part in parts_of(settings, "gate"):
        with part.running():
            result = part.function(review)
            passed, why = result if isinstance(result, tuple) else (result, "")
            if not isinstance(passed, bool | np.bool_):
                raise PluginError("it must give True or False, and may add why: (True, 'text').")
        detail = f"{why} (plug-in {part.plugin.file})".lstrip()
        yield Check(name=part.name, outcome="passed" if passed else "rejected", detail=detail)
