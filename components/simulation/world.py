"""A platform that runs forward in time, on its own ranker or on anyone's lists."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl

from watchnext.components.simulation import behaviour, population, tables
from watchnext.components.simulation.behaviour import Encounters, Response
from watchnext.components.simulation.population import DEVICES, Array
from watchnext.components.simulation.rankers import Pages, own_lists
from watchnext.components.simulation.settings import WorldSettings
from watchnext.core import columns as c
from watchnext.core.errors import DataError
from watchnext.core.progress import track

Policy = Callable[[pl.DataFrame], Sequence[Sequence[str] | None]]
"""Takes a frame of requests and gives each a list of item ids, or None for the world's own."""

PAGES_IN_A_VISIT = 4
MAX_VISITS = 5_000_000
SECOND = 1 / 86_400


@dataclass(frozen=True)
class Log:
    events: pl.DataFrame
    items: pl.DataFrame
    """Every video published so far."""
    users: pl.DataFrame
    truth: pl.DataFrame
    """What was expected of each row of `events`, in the same order. Null for a search."""


class World:
    """The same settings give the same world, and two short runs equal one long one."""

    def __init__(self, settings: WorldSettings | None = None) -> None:
        self.settings = settings = settings or WorldSettings()
        self.hour = 0
        self.watched: Array = np.array([-1])
        """Sorted keys of who has watched what. The -1 keeps look-ups in range."""
        self._users = population.draw_users(settings, self._rng(0))
        self._channels = population.draw_channels(settings, self._rng(1))
        rng = self._rng(2)
        backlog = min(settings.videos / (settings.uploads_per_day or 1), 30)
        published = -backlog * rng.random(settings.videos)
        self._videos = population.draw_videos(settings, self._channels, published, rng)
        self._upload_days = 0

    @property
    def now(self) -> datetime:
        return self.settings.start.astimezone(UTC) + timedelta(hours=self.hour)

    def run(self, days: float, policy: Policy | None = None) -> Log:
        """Moves on by `days`, to the nearest hour, and gives the events of that time."""
        steps = list(self.steps(days, policy))
        return replace(
            steps[-1],
            events=pl.concat(step.events for step in steps),
            truth=pl.concat(step.truth for step in steps),
        )

    def steps(self, days: float, policy: Policy | None = None, hours: int = 24) -> Iterator[Log]:
        """Like `run`, but yields every `hours`, so that a policy can learn as it goes."""
        end = self.hour + round(days * 24)
        if days * self.settings.users * self.settings.visits_per_day > MAX_VISITS:
            raise DataError(
                f"That is over {MAX_VISITS:,} visits, the most for one run. Ask for fewer users "
                "or days."
            )
        if end <= self.hour:
            raise DataError(f"Cannot simulate {days} days. Ask for an hour (0.04) or more.")
        users = self.users()
        for first in track(range(self.hour, end, hours), "Simulating"):
            rows = self._step(first, min(first + hours, end), policy)
            self.hour = min(first + hours, end)
            truth = rows.select(pl.col("^true_.*$").name.map(lambda name: name[5:]))
            yield Log(rows.drop("^true_.*$"), self.items(), users, truth)

    def users(self) -> pl.DataFrame:
        return tables.users_table(self._users)

    def items(self) -> pl.DataFrame:
        self._upload_until(self.hour / 24)
        out = np.flatnonzero(self._videos.published <= self.hour / 24)
        return tables.items_table(self.settings, self._videos, out)

    def truth(self, pairs: pl.DataFrame) -> pl.DataFrame:
        """Adds the ground truth for a first viewing to rows of `user_id` and `item_id`.

        `timestamp` (by default now), `position` (the top), `device` (a phone) and
        `context_item_id` are used when present.
        """
        defaults = {c.TIME: self.now, c.POSITION: 1, c.DEVICE: DEVICES[0], c.CONTEXT_ITEM: None}
        full = pairs.with_columns(
            pl.lit(value).alias(name) for name, value in defaults.items() if name not in pairs
        )
        if full.select(c.USER, c.ITEM, c.TIME, c.POSITION).null_count().sum_horizontal().item():
            raise DataError("The truth needs a user and an item in each row. Drop the searches.")
        met = Encounters(
            tables.indices("u", full[c.USER], self.settings.users),
            self._video_indices(full[c.ITEM]),
            tables.days(self.settings, full[c.TIME]),
            self._video_indices(full[c.CONTEXT_ITEM].cast(pl.String)),
        )
        device = full[c.DEVICE].cast(pl.Enum(DEVICES)).to_physical().to_numpy()
        noticed = behaviour.attention(full[c.POSITION].to_numpy(), device)
        response = behaviour.respond(self._users, self._videos, met)
        return pairs.with_columns(**self._expectations(met, response, noticed))

    def attention(self) -> pl.DataFrame:
        """The chance that a slot is noticed, by device and position."""
        device, slot = np.divmod(
            np.arange(len(DEVICES) * self.settings.page_size), self.settings.page_size
        )
        return pl.DataFrame(
            {
                c.DEVICE: tables.names(DEVICES, device),
                c.POSITION: pl.Series(slot + 1, dtype=pl.Int32),
                "attention": behaviour.attention(slot + 1, device),
            }
        )

    def _step(self, first_hour: int, end_hour: int, policy: Policy | None) -> pl.DataFrame:
        rng, end = self._rng(4, first_hour), end_hour / 24
        self._upload_until(end)
        pages = self._visits(first_hour / 24, end, rng)
        searches = self._searches(pages[rng.random(len(pages)) < self.settings.search_share], rng)
        pages = replace(pages, day=pages.day + 20 * SECOND)
        rows = []
        for depth in range(PAGES_IN_A_VISIT):
            pages = pages[pages.day < end]
            requests = tables.pages_table(
                self.settings, self._users, pages, f"{first_hour}-{depth}"
            )
            shown, pages = self._show(
                pages, requests, self._lists(pages, requests, policy, rng), rng
            )
            rows.append(shown)
        return pl.concat([*rows, searches], how="diagonal").sort(c.TIME, maintain_order=True)

    def _visits(self, start: float, end: float, rng: np.random.Generator) -> Pages:
        users = self._users
        # Thinned from the evening peak, which is half again the mean rate.
        visits = rng.poisson(1.5 * users.visit_rate * (end - start))
        user = np.repeat(np.arange(len(visits)), visits)
        day = rng.uniform(start, end, len(user))
        rhythm = (1 + 0.5 * np.cos(2 * np.pi * (day - 20 / 24))) / 1.5
        elsewhere = rng.random(len(user)) < 0.2
        device = np.where(elsewhere, rng.integers(len(DEVICES), size=len(user)), users.device[user])
        pages = Pages(user, day, device, np.full(len(user), -1))
        pages = pages[(rng.random(len(user)) < rhythm) & (day >= users.joined[user])]
        return pages[np.argsort(pages.day)]

    def _searches(self, visits: Pages, rng: np.random.Generator) -> pl.DataFrame:
        query = tables.queries(self.settings, self._users.taste_at(visits.user, visits.day), rng)
        rows = tables.pages_table(self.settings, self._users, visits, "")
        return rows.select(c.USER, c.TIME, c.DEVICE, c.REGION, query.alias(c.QUERY))

    def _lists(
        self, pages: Pages, requests: pl.DataFrame, policy: Policy | None, rng: np.random.Generator
    ) -> Array:
        size = self.settings.page_size
        lists = np.full((len(pages), size), -1)
        own = np.ones(len(pages), dtype=bool)
        if policy and len(pages):
            given = pl.Series(list(policy(requests)), dtype=pl.List(pl.String)).list.head(size)
            if len(given) != len(pages):
                raise DataError(f"The policy gave {len(given)} lists for {len(pages)} requests.")
            own = given.is_null().to_numpy()
            filled = np.arange(size) < given.list.len().fill_null(0).to_numpy()[:, None]
            lists[filled] = self._video_indices(
                given.explode(empty_as_null=False, keep_nulls=False)
            )
        if own.any():
            lists[own] = own_lists(
                self.settings, self._users, self._videos, pages[own], self._has_watched, rng
            )
        return lists

    def _show(
        self, pages: Pages, requests: pl.DataFrame, lists: Array, rng: np.random.Generator
    ) -> tuple[pl.DataFrame, Pages]:
        """The impressions with their feedback, and the up-next pages that they lead to."""
        page, slot = np.nonzero(lists >= 0)
        met = Encounters(pages.user[page], lists[page, slot], pages.day[page], pages.context[page])
        response = behaviour.respond(self._users, self._videos, met)
        novelty = np.where(self._has_watched(met.user, met.video), behaviour.REWATCH_APPEAL, 1)
        response = replace(response, appeal=response.appeal * novelty)
        noticed = behaviour.attention(slot + 1, pages.device[page])
        feedback = behaviour.draw_feedback(
            self._users, self._videos, met, response, response.appeal * noticed, rng
        )
        truth = self._expectations(met, response, noticed)
        shown = requests[page].with_columns(
            tables.ids("v", met.video).alias(c.ITEM),
            pl.Series(c.POSITION, slot + 1, dtype=pl.Int32),
            *(pl.Series(name, values) for name, values in feedback.items()),
            **{f"true_{name}": values for name, values in truth.items()},
        )

        clicks = np.flatnonzero(feedback[c.CLICK])
        keys = np.sort(_key(met.user[clicks], met.video[clicks]))
        self.watched = np.insert(self.watched, np.searchsorted(self.watched, keys), keys)
        last = clicks[np.diff(page[clicks], append=-1) != 0]
        last = last[rng.random(len(last)) < self.settings.up_next_share]
        seconds = np.bincount(page, feedback[c.WATCH_SECONDS], len(pages))[page[last]] + 5
        onward = pages[page[last]]
        return shown, replace(onward, day=onward.day + seconds * SECOND, context=met.video[last])

    def _expectations(
        self, met: Encounters, response: Response, noticed: Array
    ) -> dict[str, pl.Series]:
        click = response.appeal * noticed
        seconds = click * response.completion * self._videos.duration[met.video]
        truth = {
            "appeal": response.appeal,
            "attention": noticed,
            "click_probability": click,
            "satisfaction": response.satisfaction,
            "expected_watch_seconds": seconds,
            "satisfied_watch_seconds": seconds * response.satisfaction,
            "clickbait": self._videos.clickbait[met.video],
        }
        return {name: pl.Series(values) for name, values in truth.items()}

    def _has_watched(self, user: Array, video: Array) -> Array:
        key = _key(user, video)
        found: Array = self.watched[np.searchsorted(self.watched, key, side="right") - 1] == key
        return found

    def _upload_until(self, day: float) -> None:
        while self._upload_days < day:
            rng = self._rng(3, self._upload_days)
            published = self._upload_days + rng.random(self.settings.uploads_per_day)
            uploads = population.draw_videos(self.settings, self._channels, published, rng)
            self._videos = self._videos.followed_by(uploads)
            self._upload_days += 1

    def _video_indices(self, item_ids: pl.Series) -> Array:
        self._upload_until(self.hour / 24)
        return tables.indices("v", item_ids, len(self._videos))

    def _rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, *stream])


def _key(user: Array, video: Array) -> Array:
    key: Array = user.astype(np.int64) << 32 | video
    return key
