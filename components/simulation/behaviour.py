"""How a user responds to a video: the ground truth, and feedback drawn from it.

A click needs attention and appeal, and their chances multiply. A ranker that adds a position
term to a logit therefore does not have the world's own form.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from watchnext.components.simulation.population import Array, Users, Videos

ATTENTION_DECAY = np.array([0.7, 0.4, 1.0])
"""By device. Attention is position to the power of minus this."""
STALE_APPEAL = 0.25
"""What is left of a video's appeal once it has faded."""
REWATCH_APPEAL = 0.15
"""What is left for a user who has watched it."""


@dataclass(frozen=True)
class Encounters:
    """Pairs of user and video, as arrays that broadcast against each other."""

    user: Array
    video: Array
    day: Array
    context: Array
    """The video being watched, or -1."""


@dataclass(frozen=True)
class Response:
    appeal: Array
    """The chance of a click, once the video is noticed."""
    completion: Array
    """The mean share of it that is watched, after a click."""
    satisfaction: Array
    """The chance that the user is glad to have watched it."""


def attention(position: Array, device: Array) -> Array:
    noticed: Array = position.astype(np.float64) ** -ATTENTION_DECAY[device]
    return noticed


def appeal(users: Users, videos: Videos, met: Encounters) -> Array:
    return _appeal(users, videos, met, _match(users, videos, met))


def respond(users: Users, videos: Videos, met: Encounters) -> Response:
    match = _match(users, videos, met)
    quality, bait = videos.quality[met.video], videos.clickbait[met.video]
    length = np.log(videos.duration[met.video] / 240)
    staying = -0.8 + 1.6 * match + 0.4 * quality - 0.5 * length - 1.8 * bait
    return Response(
        appeal=_appeal(users, videos, met, match),
        completion=expit(staying + users.patience[met.user]),
        satisfaction=expit(-0.6 + 2.2 * match + 0.9 * quality - 4 * bait),
    )


def draw_feedback(
    users: Users,
    videos: Videos,
    met: Encounters,
    response: Response,
    click_chance: Array,
    rng: np.random.Generator,
) -> dict[str, Array]:
    """Click, watch time, like and dismiss for flat arrays of encounters."""
    click = rng.random(len(click_chance)) < click_chance
    mean = response.completion[click]
    seconds = videos.duration[met.video[click]] * rng.beta(3 * mean, 3 * (1 - mean))
    glad = rng.random(len(mean)) < response.satisfaction[click]
    # Being tricked annoys people more than being bored does.
    urge = np.where(glad | videos.clickbait[met.video[click]], 1.0, 0.3)
    speaks = rng.random(len(mean)) < urge * users.candour[met.user[click]]

    def on_clicks(values: Array) -> Array:
        spread = np.zeros(len(click), values.dtype)
        spread[click] = values
        return spread

    return {
        "click": click.astype(np.int8),
        "watch_seconds": on_clicks(np.maximum(seconds, 0.1).round(1)),
        "like": on_clicks((speaks & glad).astype(np.int8)),
        "dismiss": on_clicks((speaks & ~glad).astype(np.int8)),
    }


def _match(users: Users, videos: Videos, met: Encounters) -> Array:
    return _dot(users.taste_at(met.user, met.day), videos.subject[met.video])


def _appeal(users: Users, videos: Videos, met: Encounters, match: Array) -> Array:
    logit = -2.6 + 3.2 * match + users.eagerness[met.user]
    logit += 0.45 * videos.quality[met.video] + 1.8 * videos.clickbait[met.video]
    if (met.context >= 0).any():
        kinship = _dot(videos.subject[met.context], videos.subject[met.video])
        logit += np.where(met.context >= 0, 1.2 * kinship - 0.3, 0)
    fresh = videos.freshness(met.video, met.day)
    chance: Array = expit(logit) * (STALE_APPEAL + (1 - STALE_APPEAL) * fresh)
    return chance


def _dot(left: Array, right: Array) -> Array:
    product: Array = np.einsum("...d,...d->...", left, right)
    return product
