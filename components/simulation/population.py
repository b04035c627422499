"""The hidden traits of users, channels and videos. Times are days since the world's start."""

from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from watchnext.components.simulation.settings import WorldSettings

Array: TypeAlias = NDArray[Any]

TOPICS = 12
DIMENSIONS = 16
"""One for each topic. The rest are style, which no tag describes."""
DEVICES = ("phone", "desktop", "tv")
REGIONS = ("north", "south", "east", "west")


@dataclass(frozen=True)
class Users:
    taste: Array  # [users, DIMENSIONS], unit length, at the start
    heading: Array  # [users, DIMENSIONS], at right angles to the taste, which turns towards it
    turn_rate: Array
    visit_rate: Array
    joined: Array
    eagerness: Array  # to click
    patience: Array  # to keep watching
    candour: Array  # to press like or dismiss
    device: Array
    region: Array
    age: Array

    def taste_at(self, user: Array, day: Array) -> Array:
        angle = (self.turn_rate[user] * day).astype(np.float32)[..., None]
        taste: Array = np.cos(angle) * self.taste[user] + np.sin(angle) * self.heading[user]
        return taste


@dataclass(frozen=True)
class Channels:
    subject: Array  # [channels, DIMENSIONS]
    quality: Array
    reach: Array
    output: Array  # its share of all uploads
    log_duration: Array
    bait_rate: Array


@dataclass(frozen=True)
class Videos:
    subject: Array  # [videos, DIMENSIONS], unit length
    channel: Array
    quality: Array
    reach: Array  # how hard the platform's own ranker pushes it
    clickbait: Array
    duration: Array
    published: Array
    half_life: Array
    wording: Array  # [videos, 4] random integers that pick the title's words
    content: Array  # [videos, DIMENSIONS], the subject as a content model would see it

    def __len__(self) -> int:
        return len(self.channel)

    def followed_by(self, others: "Videos") -> "Videos":
        names = [field.name for field in fields(self)]
        return Videos(*(np.concatenate([getattr(self, n), getattr(others, n)]) for n in names))

    def freshness(self, video: Array, day: Array | float) -> Array:
        """1 at upload, halving with each half-life."""
        age = np.maximum(day - self.published[video], 0)
        left: Array = np.exp2(-age / self.half_life[video])
        return left


def draw_users(settings: WorldSettings, rng: np.random.Generator) -> Users:
    count = settings.users
    age = np.clip(rng.gamma(6, 6, count), 13, 85).round()
    region = rng.integers(len(REGIONS), size=count)
    if settings.taste_groups:
        taste = _near(rng.integers(settings.taste_groups, size=count), 0.03, rng)
    else:
        # Age and region tilt which topics a user takes to, so demographics carry some signal.
        tilt = np.outer((age - 36) / 15, rng.normal(0, 0.6, TOPICS))
        tilt += rng.normal(0, 0.5, (len(REGIONS), TOPICS))[region]
        favourites = np.argsort(-tilt - rng.gumbel(size=tilt.shape), axis=1)[:, :3]
        taste = rng.normal(0, 0.12, (count, DIMENSIONS))
        taste[np.arange(count)[:, None], favourites] += (1.0, 0.6, 0.35)
        taste = _unit(taste)
    heading = _near(rng.integers(settings.taste_groups or TOPICS, size=count), 0.12, rng)
    heading = _unit(heading - taste * np.sum(heading * taste, axis=1, keepdims=True))
    late = rng.random(count) < settings.newcomers
    return Users(
        taste=taste,
        heading=heading,
        turn_rate=settings.drift * rng.gamma(2, 0.5, count),
        visit_rate=settings.visits_per_day * rng.lognormal(-0.5, 1, count),
        joined=np.where(late, rng.exponential(30, count), 0),
        eagerness=rng.normal(0, 0.4, count),
        patience=rng.normal(0, 0.5, count),
        candour=rng.beta(2, 4, count),
        device=rng.choice(len(DEVICES), count, p=(0.6, 0.25, 0.15)),
        region=region,
        age=age,
    )


def draw_channels(settings: WorldSettings, rng: np.random.Generator) -> Channels:
    count = settings.channels
    topic = np.arange(count) % (settings.taste_groups or TOPICS)
    output = rng.lognormal(0, 0.6, count)
    # Clickbait is a habit: some channels make five times their share of it, most almost none.
    habit = np.where(rng.permutation(count) < 0.16 * count, 5.0, 0.25)
    habit /= np.average(habit, weights=output)
    return Channels(
        subject=_near(topic, 0.03 if settings.taste_groups else 0.15, rng),
        quality=rng.normal(0, 0.6, count),
        reach=rng.normal(0, 0.6, count),
        output=output / output.sum(),
        log_duration=rng.normal(np.log(240), 0.6, count),
        bait_rate=1 - (1 - settings.clickbait_share) ** habit,
    )


def draw_videos(
    settings: WorldSettings, channels: Channels, published: Array, rng: np.random.Generator
) -> Videos:
    count = len(published)
    channel = rng.choice(len(channels.output), count, p=channels.output)
    spread = 0.03 if settings.taste_groups else 0.12
    subject = _unit(channels.subject[channel] + rng.normal(0, spread, (count, DIMENSIONS)))
    quality = channels.quality[channel] + rng.normal(0, 0.8, count)
    return Videos(
        subject=subject,
        channel=channel,
        quality=quality,
        reach=np.exp(channels.reach[channel] + 0.4 * quality),
        clickbait=rng.random(count) < channels.bait_rate[channel],
        duration=np.clip(rng.lognormal(channels.log_duration[channel], 0.5), 15, 3600).round(),
        published=np.sort(published),
        half_life=(settings.half_life_days or np.inf) * rng.lognormal(0, 0.7, count),
        wording=rng.integers(1 << 30, size=(count, 4)),
        content=_unit(subject + rng.normal(0, 0.15, subject.shape)),
    )


def _near(topic: Array, spread: float, rng: np.random.Generator) -> Array:
    return _unit(np.eye(DIMENSIONS)[topic] + rng.normal(0, spread, (len(topic), DIMENSIONS)))


def _unit(vectors: Array) -> Array:
    unit: Array = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return unit.astype(np.float32)
