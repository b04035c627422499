"""What the ranker predicts. An objective's key is its feedback column, or names its expression."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import field_validator

from watchnext.core.settings.section import Section


class Objective(Section):
    kind: Literal["binary", "watch_time", "regression"] = "binary"
    """Cross-entropy, weighted logistic regression, or squared loss."""
    observed: Literal["impression", "click"] = "impression"
    """Whether the value can be seen on every impression or only after a click."""
    role: Literal["engagement", "satisfaction"] = "satisfaction"
    """Engagement is corrected for position. Satisfaction marks a video as liked or disliked."""
    negative: bool = False
    """True when less is better, as for dismissals."""
    liked_from: float | None = None
    """For a rating, the lowest value that means the user liked the video."""
    weight: float | None = None
    """The exponent in the final score. Left out, it is fitted on validation data."""
    expression: str | None = None
    """SQL over an impression and its video, in place of a feedback column."""

    @field_validator("expression")
    @classmethod
    def _reads_only_its_row(cls, expression: str | None) -> str | None:
        if expression is not None and (not words(expression) or "select" in words(expression)):
            raise ValueError("write one expression over a row's columns, with no SELECT")
        return expression


def words(expression: str | None) -> set[str]:
    """The names and keywords of an expression, leaving out its quoted text."""
    return set(re.findall(r"[^\W\d]\w*", re.sub(r"'[^']*'", " ", expression or "").lower()))


def with_observed(objectives: Mapping[str, Any]) -> dict[str, Any]:
    """Unless told otherwise, an expression of feedback that needs a click needs one too."""
    blocks = {name: block for name, block in objectives.items() if isinstance(block, dict)}
    found = dict(objectives)
    for name, block in blocks.items():
        if isinstance(expression := block.get("expression"), str):
            used = {blocks[word].get("observed") for word in words(expression) & blocks.keys()}
            found[name] = {"observed": "click" if used == {"click"} else "impression"} | block
    return found
