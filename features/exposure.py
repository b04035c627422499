"""Expected clicks: how likely an average video is to be clicked in each impression's slot."""

import numpy as np
import polars as pl

from watchnext.core import columns as c
from watchnext.features.clock import FOREVER, micros
from watchnext.features.ids import Array

SLOT = (c.SURFACE, c.DEVICE, c.POSITION)
# Rates are refitted each time the log has grown by this factor, on its latest rows.
GROWTH, FIRST_ROWS, FIT_ROWS, ROUNDS = 1.25, 200, 500_000, 8
FIRST_RATE = 0.2
# In clicks: the pull of a slot towards its position's rate, and of a video towards the average.
SLOT_PRIOR, VIDEO_PRIOR = 10.0, 0.5


def expected_clicks(rows: pl.DataFrame, item: Array) -> Array:
    """For time-sorted rows, each from earlier clicks alone.

    A slot's plain click rate also reflects which videos were put there, so slots and videos are
    fitted together, as factors of the click rate.
    """
    time, expected = micros(rows[c.TIME]), np.full(len(rows), FIRST_RATE, np.float32)
    clicked = (rows[c.CLICK] > 0).fill_null(False).to_numpy()
    clicked_at = np.where(clicked, micros(rows[c.happened_at(c.CLICK)]), FOREVER)
    slot, position = _codes(rows, SLOT), _codes(rows, (c.POSITION,))
    parent = np.zeros(slot.max(initial=0) + 1, np.int64)
    parent[slot] = position
    appeal, count = np.ones(item.max(initial=0) + 1), FIRST_ROWS
    while count < len(rows):
        first = int(np.searchsorted(time, time[count]))
        past = slice(max(first - FIT_ROWS, 0), first)
        click, where, what = clicked_at[past] < time[count], slot[past], item[past]
        mean = (click.sum() + FIRST_RATE) / (len(click) + 1)
        by_slot, by_video = (
            np.bincount(where, click, len(parent)),
            np.bincount(what, click, len(appeal)),
        )
        for _ in range(ROUNDS):
            offered = np.bincount(where, appeal[what], len(parent))
            offered = offered * (len(click) / max(offered.sum(), 1e-9))
            general = (np.bincount(parent, by_slot) + 1) / (np.bincount(parent, offered) + 1 / mean)
            rate = (by_slot + SLOT_PRIOR) / (offered + SLOT_PRIOR / general[parent])
            appeal = (by_video + VIDEO_PRIOR) / (
                np.bincount(what, rate[where], len(appeal)) + VIDEO_PRIOR
            )
        count = int(count * GROWTH)
        until = int(np.searchsorted(time, time[count])) if count < len(rows) else len(rows)
        expected[first:until] = rate[slot[first:until]]
    return expected


def _codes(rows: pl.DataFrame, names: tuple[str, ...]) -> Array:
    if not (present := [name for name in names if name in rows.columns]):
        return np.zeros(len(rows), np.int64)
    return rows.select(pl.struct(present).rank("dense").cast(pl.Int64) - 1).to_series().to_numpy()
