"""Expected clicks: how likely an average video is to be clicked in each impression's slot."""

from collections.abc import Iterable
from dataclasses import dataclass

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
_CODE, _POSITION = "slot__", pl.selectors.by_name(c.POSITION, require_all=False)


@dataclass(frozen=True)
class Exposure:
    """Each slot's click rate in each period, from earlier clicks alone."""

    slots: pl.DataFrame
    starts: Array
    rates: Array  # [starts + 1, slots]

    @classmethod
    def fit(
        cls, slots: pl.DataFrame, videos: int, log: Iterable[tuple[pl.DataFrame, Array]]
    ) -> "Exposure":
        """`log` gives time-sorted rows and their items' indices, in parts that split no moment."""
        parent, appeal = _codes(slots, slots_in(slots.select(_POSITION))), np.ones(videos)
        starts, rates = [], [np.full(len(slots), FIRST_RATE)]
        held, dropped, count = [np.empty(0, np.int64)] * 4, 0, FIRST_ROWS
        for rows, items in log:
            clicked = (rows[c.CLICK] > 0).fill_null(False).to_numpy()
            clicks = np.where(clicked, micros(rows[c.happened_at(c.CLICK)]), FOREVER)
            new = (micros(rows[c.TIME]), clicks, _codes(rows, slots), items)
            dropped += max(len(held[0]) - FIT_ROWS, 0)
            held = [np.append(old[-FIT_ROWS:], part) for old, part in zip(held, new, strict=True)]
            time, clicked_at, slot, item = held
            while count - dropped < len(time):
                starts.append(time[count - dropped])
                first = int(np.searchsorted(time, starts[-1]))
                past = slice(max(first - FIT_ROWS, 0), first)
                click = clicked_at[past] < starts[-1]
                rate, appeal = _refit(click, slot[past], item[past], parent, appeal)
                rates.append(rate)
                count = int(count * GROWTH)
        return cls(slots, np.array(starts, np.int64), np.array(rates, np.float32))

    def expected_clicks(self, rows: pl.DataFrame) -> Array:
        period = np.searchsorted(self.starts, micros(rows[c.TIME]), side="right")
        expected: Array = self.rates[period, _codes(rows, self.slots)]
        return expected


def slots_in(rows: pl.DataFrame) -> pl.DataFrame:
    """The distinct slots. A log that names none has one."""
    if not (present := [name for name in SLOT if name in rows.columns]):
        return pl.DataFrame({_CODE: [0]})
    return rows.select(present).unique().sort(present).with_row_index(_CODE)


def _codes(rows: pl.DataFrame, slots: pl.DataFrame) -> Array:
    if not (present := slots.drop(_CODE).columns):
        return np.zeros(len(rows), np.int64)
    found = rows.select(present).join(
        slots, present, "left", nulls_equal=True, maintain_order="left"
    )
    return found[_CODE].cast(pl.Int64).to_numpy()


def _refit(
    click: Array, slot: Array, item: Array, parent: Array, appeal: Array
) -> tuple[Array, Array]:
    """Each slot's rate and each video's appeal.

    A slot's plain click rate also reflects which videos were put there, so slots and videos are
    fitted together, as factors of the click rate.
    """
    mean = (click.sum() + FIRST_RATE) / (len(click) + 1)
    by_slot, by_video = np.bincount(slot, click, len(parent)), np.bincount(item, click, len(appeal))
    for _ in range(ROUNDS):
        offered = np.bincount(slot, appeal[item], len(parent))
        offered = offered * (len(click) / max(offered.sum(), 1e-9))
        general = (np.bincount(parent, by_slot) + 1) / (np.bincount(parent, offered) + 1 / mean)
        rate = (by_slot + SLOT_PRIOR) / (offered + SLOT_PRIOR / general[parent])
        appeal = (by_video + VIDEO_PRIOR) / (
            np.bincount(item, rate[slot], len(appeal)) + VIDEO_PRIOR
        )
    return rate, appeal
