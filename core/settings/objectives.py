"""What the ranker predicts. An objective's key is its feedback column."""

from typing import Literal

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
