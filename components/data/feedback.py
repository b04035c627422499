"""Joins live feedback to the lists that were served, and stages both for the lake."""

from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import Final

import numpy as np
import polars as pl

from watchnext.components.data.inbox import RECEIVED, SEQ, Cursor, Inbox
from watchnext.components.data.ingest import stage
from watchnext.components.data.lake import Lake
from watchnext.components.data.merge import merge_events
from watchnext.components.data.schema import FOLLOWS, event_type, feedback_in
from watchnext.components.data.served import PLACEMENT, ServedLog
from watchnext.core import columns as c
from watchnext.core.settings import Settings
from watchnext.core.workspace import Workspace
from watchnext.features.clock import DAY, HOUR, SECOND, micros, wall_clock, watermark

KEY: Final = [c.REQUEST, c.USER, c.ITEM]
# Feedback that names no request belongs to the user's latest list with that video, within this.
MATCH_WINDOW: Final = HOUR
_DUE: Final = "due__"


def stage_all(
    workspace: Workspace,
    events: str | Path | None = None,
    items: str | Path | None = None,
    users: str | Path | None = None,
) -> Path | None:
    """`stage`, with whatever the service has taken in since the last batch."""
    with workspace.writing():
        manifest = (lake := Lake(workspace)).manifest()
        lake.publish_tombstones(manifest)  # The lake may have been copied in from elsewhere.
        inbox, cursor = Inbox(workspace), Cursor.of(manifest.cursor)
        if not (inbox.database.exists() or ServedLog(workspace).database.exists()):
            return stage(workspace, events, items, users)
        expired = wall_clock() - int(workspace.settings.serving.keep_days * DAY)
        done = {"events": cursor.settled, "signals": cursor.signals, "items": cursor.items}
        inbox.trim(done, expired)
        ServedLog(workspace).trim({"lists": cursor.lists}, expired)
        live_events, moved = pending_events(workspace, cursor)
        return stage(
            workspace,
            events,
            items,
            users,
            live_events=live_events,
            live_items=inbox.items(cursor.items, moved.items).drop(RECEIVED),
            cursor=asdict(moved),
        )


def all_events(workspace: Workspace) -> pl.DataFrame:
    """The lake's events and the inbox's, merged: all the feedback that is known so far."""
    lake = Lake(workspace)
    # The cursor comes first, so that an ingest meanwhile makes repeats, which merge, and no gap.
    live, _ = pending_events(workspace, Cursor.of(lake.cursor()))
    if live.is_empty():
        return lake.events()
    rows = pl.concat([lake.events(), live], how="diagonal")
    if c.CLICK in rows and c.CLICK not in workspace.settings.objectives:
        rows = rows.with_columns(pl.col(c.CLICK).fill_null(pl.col(c.ITEM).is_not_null()))
    return merge_events(rows, feedback_in(rows.columns))


def pending_events(workspace: Workspace, cursor: Cursor) -> tuple[pl.DataFrame, Cursor]:
    """Rows for the lake, and the cursor that is right once it has them.

    Feedback goes in at once. The zeros that make an impression a miss follow when it has waited
    long enough, by the wall clock or by the time of the other events.
    """
    settings, inbox, now = workspace.settings, Inbox(workspace), wall_clock()
    ends, own = inbox.ends(), [*settings.features.context_columns.values()]
    rows = inbox.events(cursor.settled, ends.events)
    rows = rows.with_columns(
        pl.lit(None, event_type(name)).alias(name)
        for name in (c.REQUEST, c.EVENT, c.POSITION, FOLLOWS, *PLACEMENT, *own)
        if name not in rows
    )
    since = (rows[RECEIVED][0] if len(rows) else now) - MATCH_WINDOW
    requests = rows[c.REQUEST].drop_nulls().unique().to_list()
    lists = ServedLog(workspace).lists(cursor.lists, since, requests)

    wait = int(settings.serving.feedback_wait_minutes * 60 * SECOND)
    clock = watermark(np.sort(micros(rows[c.TIME])))
    due = (pl.col(RECEIVED) + wait <= now) | (pl.col(c.TIME).dt.epoch("us") + wait <= clock)
    unsettled = pl.col(SEQ) > cursor.lists
    lists = lists.with_columns((unsettled & (due | ~unsettled).cum_min()).alias(_DUE))
    # A list's feedback is read again for as long as the list waits: it tells what was shown.
    waiting = lists.filter(unsettled & ~pl.col(_DUE))[RECEIVED].min() or now + 1
    rows = rows.with_columns((due & (pl.col(RECEIVED) < waiting)).cum_min().alias(_DUE))

    shown = _shown(lists, now, own)
    rows = _with_requests(rows, shown)
    parts = [rows.filter(pl.col(SEQ) > cursor.events), *_impressions(rows, shown, settings)]
    found = pl.concat(parts, how="diagonal").drop(SEQ, RECEIVED, _DUE)
    # Rows with no request may belong to an impression that only the lake has.
    named, loose = found.drop_nulls(c.REQUEST), found.filter(pl.col(c.REQUEST).is_null())
    found = pl.concat([merge_events(named, feedback_in(named.columns)), loose], how="diagonal")
    lake = Lake(workspace)
    # In a log of watches alone, a click column must not appear until there is a miss.
    clickless = c.CLICK not in (*settings.objectives, *lake.columns(lake.batches()))
    if clickless and (found[c.CLICK] > 0).all():
        found = found.drop(c.CLICK, c.happened_at(c.CLICK))
    moved = replace(
        cursor,
        **{n: max(getattr(ends, n), getattr(cursor, n)) for n in ("events", "signals", "items")},
        settled=max([cursor.settled, *rows.filter(_DUE)[SEQ].top_k(1)]),
        lists=max([cursor.lists, *lists.filter(_DUE)[SEQ].top_k(1)]),
    )
    needed = (c.USER, c.ITEM, c.TIME)
    return found.select(part.name for part in found if part.name in needed or part.count()), moved


def _shown(lists: pl.DataFrame, now: int, own: list[str]) -> pl.DataFrame:
    """A row for each video of each list. A list for a time to come was only a preview."""
    real = pl.col(c.USER).is_not_null() & (pl.col(c.TIME).dt.epoch("us") <= now)
    positions = pl.int_ranges(1, pl.col("items").list.len() + 1, dtype=pl.Int32)
    context = pl.col("context").str.json_decode(pl.Struct({n: pl.List(event_type(n)) for n in own}))
    values = {name: context.struct.field(name) for name in own}
    return (
        lists.filter(real, pl.col("items").list.len() > 0)
        .with_columns(positions.alias(c.POSITION))
        .explode("items", c.POSITION)
        .rename({"items": c.ITEM})
        .with_columns(
            given.list.get(pl.min_horizontal(c.POSITION, given.list.len()) - 1).alias(name)
            for name, given in values.items()
        )
    )


def _with_requests(rows: pl.DataFrame, shown: pl.DataFrame) -> pl.DataFrame:
    offers = shown.select(c.USER, c.ITEM, c.TIME, offer__=c.REQUEST, offered__=RECEIVED)
    matched = rows.sort(c.TIME).join_asof(
        offers.sort(c.TIME),
        on=c.TIME,
        by=[c.USER, c.ITEM],
        tolerance=timedelta(microseconds=MATCH_WINDOW),
        check_sortedness=False,
    )
    recent = (pl.col(RECEIVED) - pl.col("offered__")).is_between(0, MATCH_WINDOW)
    request = pl.coalesce(c.REQUEST, pl.when(recent).then("offer__"))
    return matched.with_columns(request).select(rows.columns)


def _impressions(rows: pl.DataFrame, shown: pl.DataFrame, settings: Settings) -> list[pl.DataFrame]:
    """Rows that give feedback the time and place of its list, and rows that settle it."""
    clicks, mode = c.CLICK in settings.objectives, settings.serving.impressions
    rows = rows.filter(pl.col(c.ITEM).is_not_null())
    # What the app says of a video's place is truer than what it was sent.
    place = (c.POSITION, *PLACEMENT, *settings.features.context_columns.values())
    answers = rows.group_by(KEY).agg(pl.col(c.CLICK).max(), pl.col(place).min())
    answered = shown.join(answers, on=KEY, suffix="__").with_columns(
        pl.coalesce(f"{name}__", name).alias(name) for name in place
    )
    columns = [*KEY, c.TIME, *place]
    # Any click is in the feedback's own row, which holds the time at which it came.
    click = pl.col(c.CLICK) * 0 if clicks else pl.col(c.CLICK)
    parts = [answered.select(*columns, click)]
    zeros = [pl.lit(0, pl.Float32).alias(name) for name in _implied(rows, settings)]
    reported = rows.filter(_DUE).select(*KEY, c.TIME, c.EVENT, c.CLICK, FOLLOWS)
    # What is ranked is only the app's candidates, of which it may have shown few.
    unanswered = shown.filter(_DUE, pl.col("call") != "rank").join(answers, on=KEY, how="anti")
    if mode != "served":
        guess = mode == "auto" and clicks
        unanswered = _click_only(unanswered, rows, shown) if guess else unanswered.clear()
    missed = unanswered.select(*columns, pl.lit(0, pl.Float32).alias(c.CLICK))
    settled = [reported, missed] if zeros else [missed]
    return parts + [part.with_columns(zeros) for part in settled]


def _implied(rows: pl.DataFrame, settings: Settings) -> list[str]:
    """The flags that the app sends only when they are set, so that silence means no."""
    flags = [name for name, objective in settings.logged.items() if objective.kind == "binary"]
    implied = [n for n in flags if n in rows and rows[n].count() and (rows[n] > 0).all()]
    return [name for name in flags if name in (c.CLICK, *implied)]


def _click_only(unanswered: pl.DataFrame, rows: pl.DataFrame, shown: pl.DataFrame) -> pl.DataFrame:
    """The videos served to clients that report no impressions, and so are taken to have been seen.

    A client is a user on a device. One that has said nothing is taken to act as most do on that
    device. Where none has said anything, feedback must reach the lake some other way.
    """
    given = [pl.col(name).fill_null(0) > 0 for name in feedback_in(rows.columns)]
    client = [c.USER, c.DEVICE]
    clients = (
        rows.select(*KEY, reports=~pl.any_horizontal(given))
        .join(shown.select(*KEY, c.DEVICE), on=KEY)
        .group_by(client)
        .agg(pl.col("reports").any())
    )
    devices = clients.group_by(c.DEVICE).agg(usually=pl.col("reports").mean() >= 0.5)
    return (
        unanswered.join(clients, on=client, how="left", nulls_equal=True)
        .join(devices, on=c.DEVICE, how="left", nulls_equal=True)
        .filter(~pl.coalesce("reports", "usually", True))
    )
