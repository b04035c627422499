"""What kind of platform to simulate."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from watchnext.core.settings.section import Section

Chance = Annotated[float, Field(ge=0, le=1)]


class WorldSettings(Section):
    seed: NonNegativeInt = 0
    start: AwareDatetime = datetime(2025, 1, 6, tzinfo=UTC)
    users: Annotated[int, Field(ge=1, le=5_000_000)] = 2000
    newcomers: Chance = 0.15
    """The share of users who join after the start, on average a month later."""
    visits_per_day: Annotated[float, Field(gt=0, le=100)] = 1.0
    """The mean for one user. A few users come far more often."""
    page_size: Annotated[int, Field(ge=1, le=100)] = 10
    search_share: Chance = 0.15
    """The share of visits that begin with a search."""
    up_next_share: Chance = 0.5
    """How often a watch leads on to an up-next page."""
    drift: NonNegativeFloat = 0.02
    """How far a typical taste turns in a day, in radians."""
    taste_groups: Annotated[int, Field(ge=2, le=16)] | None = None
    """Puts every user and video in one of this many groups, in place of mixed tastes."""

    videos: Annotated[int, Field(ge=1, le=5_000_000)] = 600
    """The catalogue at the start."""
    channels: Annotated[int, Field(ge=1, le=1_000_000)] = 80
    uploads_per_day: Annotated[int, Field(ge=0, le=100_000)] = 20
    half_life_days: PositiveFloat | None = 10
    """How fast a typical video fades. Null keeps every video fresh."""
    clickbait_share: Chance = 0.1
    content: bool = True
    """Whether the items table has channels, tags, titles and durations."""
    embeddings: bool = False
    """Whether it has a noisy content vector."""

    ranker: Literal["random", "good", "skewed"] = "good"
    """The platform's own recommender, which makes the log."""
