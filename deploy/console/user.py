"""A user's page: what they have watched, and what each arm would show them now, and why."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Final

import polars as pl

from watchnext.components.data.served import ServedLog
from watchnext.components.experiments.assignment import Assignment
from watchnext.components.recommender.answers import Recommendation, explained
from watchnext.components.recommender.asks import RecommendAsk
from watchnext.components.recommender.binding import Binding
from watchnext.components.recommender.trace import Fate, trace
from watchnext.core import columns as c
from watchnext.core.workspace import Workspace
from watchnext.deploy.fleet import Lineup
from watchnext.features import signals
from watchnext.features.clock import to_datetime, wall_clock
from watchnext.features.rows import ATTRIBUTE, UserRow

WATCHES, SUGGESTIONS = 14, 12


@dataclass(frozen=True)
class Video:
    title: str | None = None
    channel: str | None = None


@dataclass(frozen=True)
class Watch:
    item_id: str
    at: datetime
    feedback: dict[str, float]


@dataclass(frozen=True)
class ArmList:
    arm: str
    version: str | None
    degraded: bool
    items: list[Recommendation]
    fate: Fate | None
    """Of the video that was asked about."""


@dataclass(frozen=True)
class UserPage:
    assigned: Assignment
    watched: int
    history: list[Watch]
    """The latest, newest first."""
    arms: list[ArmList]
    shared: set[str]
    """The videos in both lists."""
    videos: defaultdict[str, Video]
    binary: set[str]
    """The objectives whose predictions are chances."""


def user_page(lineup: Lineup, user_id: str, item_id: str | None) -> UserPage:
    """The lists of `/recommend` without its exploration. They are not logged: nobody saw them."""
    ask, now, models = RecommendAsk(user_id=user_id), wall_clock(), {"champion": lineup.default}
    if challenger := lineup.models.get(lineup.deployment.challenger or ""):
        models["challenger"] = challenger
    arms = []
    for arm, model in models.items():
        (answer,) = model.answer([ask], now)
        fate = trace(model, user_id, item_id, ask.k, now) if item_id else None
        items = explained(answer.item_ids, answer.detail)
        arms.append(ArmList(arm, model.version, answer.degraded, items, fate))
    binding = lineup.default.binding
    row = lineup.default.users.asker(ask, binding, now).row
    history = _history(row)
    lists = [{video.item_id for video in arm.items} for arm in arms]
    named = {item_id or ""}.union(*lists, (watch.item_id for watch in history))
    objectives = [model.model.settings.objectives for model in models.values()]
    return UserPage(
        lineup.route(user_id)[0],
        len(row.get("watched_item_ids") or ()),
        history,
        arms,
        lists[0] & lists[1] if challenger else set(),
        defaultdict(Video, _described(binding, named)),
        {name for each in objectives for name, found in each.items() if found.kind == "binary"},
    )


def recent_users(workspace: Workspace) -> list[str]:
    users = ServedLog(workspace).latest(20 * SUGGESTIONS)[c.USER].drop_nulls()
    return users.unique(maintain_order=True).head(SUGGESTIONS).to_list()


def _history(row: UserRow) -> list[Watch]:
    feedback: dict[str, dict[str, float]] = defaultdict(dict)
    given = (row.get(f"signal_{part}") or () for part in ("kinds", "item_ids", "amounts"))
    for kind, item_id, amount in zip(*given, strict=True):
        if (objective := kind.removeprefix(signals.kind_of(""))) != kind:
            feedback[item_id][objective] = amount
    ids, times = row.get("watched_item_ids") or (), row.get("watched_at") or ()
    latest = list(zip(ids[::-1], times[::-1], strict=False))[:WATCHES]
    # Feedback is known by video, so a video watched twice shows its latest once.
    return [Watch(item_id, to_datetime(at), feedback.pop(item_id, {})) for item_id, at in latest]


_DESCRIPTION: Final = (c.ITEM, ATTRIBUTE + c.TITLE, ATTRIBUTE + c.CHANNEL)


def _described(binding: Binding, item_ids: Iterable[str]) -> dict[str, Video]:
    wanted, found = pl.col(c.ITEM).is_in(list(item_ids)), {}
    for rows in (binding.snapshot.rows, binding.changed):
        rows = rows.select(name for name in _DESCRIPTION if name in rows).filter(wanted)
        for row in rows.iter_rows(named=True):
            item_id, title, channel = map(row.get, _DESCRIPTION)
            found[str(item_id)] = Video(title, channel)
    return found
