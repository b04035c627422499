"""The rules that every list obeys, exploration, and how live feedback becomes training data."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from watchnext.core.settings.section import Section

Chance = Annotated[float, Field(ge=0, le=0.5)]


class RuleSettings(Section):
    hide_watched: bool = True
    """Leave out videos that the user has watched."""
    per_channel: Annotated[int, Field(ge=1, le=10)] = 4
    """The most videos of one channel in any ten places in a row. 10 turns the cap off."""
    topic_discount: Annotated[float, Field(ge=0, lt=1)] = 0
    """The share of its score that a video loses for each one just above it on the same topic."""
    repeat_after_minutes: NonNegativeFloat = 10
    """A video with a reported impression this recent goes to the back of the list."""


class ServingSettings(Section):
    rules: RuleSettings = RuleSettings()
    swap_share: Chance = 0.03
    """The share of live lists in which two neighbours trade places, to reveal position bias."""
    fresh_share: Chance = 0.02
    """The share of live lists whose last place goes to a new video."""
    impressions: Literal["auto", "reported", "served"] = "auto"
    """What counts as shown: what the app reports, all that was served, or as each client acts."""
    feedback_wait_minutes: NonNegativeFloat = 30
    """How long an impression waits for its click before it counts as a miss."""
    keep_days: PositiveFloat = 30
    """How long ingested events and served lists stay in the service's logs."""
    max_waiting: PositiveInt = 128
    """With this many calls queued at a worker, further ones get a 503."""
