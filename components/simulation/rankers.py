"""The platform's own recommenders, which make the logs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from watchnext.components.simulation.behaviour import Encounters, appeal
from watchnext.components.simulation.population import Array, Users, Videos
from watchnext.components.simulation.settings import WorldSettings

SHUFFLED_PAGES = 0.1
PAGES_AT_ONCE = 4096


@dataclass(frozen=True)
class Pages:
    """Requests for a list."""

    user: Array
    day: Array
    device: Array
    context: Array
    """The video being watched, or -1 on the home page."""

    def __len__(self) -> int:
        return len(self.user)

    def __getitem__(self, rows: Array | slice) -> "Pages":
        return Pages(self.user[rows], self.day[rows], self.device[rows], self.context[rows])

    def meeting(self, videos: Array) -> Encounters:
        """`videos` is [pages, slots]."""
        return Encounters(self.user[:, None], videos, self.day[:, None], self.context[:, None])


def own_lists(
    settings: WorldSettings,
    users: Users,
    videos: Videos,
    pages: Pages,
    watched: Callable[[Array, Array], Array],
    rng: np.random.Generator,
) -> Array:
    """[pages, page size] videos, best slot first, padded with -1.

    Each ranker draws a pool that favours recent uploads, without what the user has watched.
    `random` shows it as drawn, `good` by a noisy view of true appeal, and `skewed` with the
    videos that appeal least to people at large on top.
    """
    size, good = settings.page_size, settings.ranker == "good"
    weight = videos.freshness(np.arange(len(videos)), float(pages.day.mean())) + 0.02
    # Videos are in order of upload, so those out by a page's time are a prefix.
    cumulative = np.cumsum(weight * videos.reach if good else weight)
    pull = 0.45 * videos.quality + 1.8 * videos.clickbait
    lists = []
    for first in range(0, len(pages), PAGES_AT_ONCE):
        some = pages[first : first + PAGES_AT_ONCE]
        mass = cumulative[np.searchsorted(videos.published, some.day, side="right") - 1]
        draws = rng.random((len(some), size * (5 if good else 2))) * mass[:, None]
        pool = np.searchsorted(cumulative, np.sort(draws, axis=1))
        score = rng.normal(0, 0.6, pool.shape)
        if good:
            score += np.log(appeal(users, videos, some.meeting(pool)))
        unfit = np.diff(pool, axis=1, prepend=-1) == 0
        unfit |= watched(some.user[:, None], pool) | (pool == some.context[:, None])
        shown = _by_score(np.where(unfit, -1, pool), score)[:, :size]
        if settings.ranker == "skewed":
            fresh = videos.freshness(shown, some.day[:, None])
            shuffled = rng.random((len(some), 1)) < SHUFFLED_PAGES
            poorness = -pull[shown] - np.log(0.25 + 0.75 * fresh)
            shown = _by_score(shown, np.where(shuffled, rng.random(shown.shape), poorness))
        lists.append(shown)
    return np.concatenate(lists)


def _by_score(videos: Array, score: Array) -> Array:
    order = np.argsort(np.where(videos < 0, np.inf, -score), axis=1)
    return np.take_along_axis(videos, order, axis=1)
