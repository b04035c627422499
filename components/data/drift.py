"""Sums a batch up in a few numbers, and gives the range that recent batches allow for each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

import polars as pl

from watchnext.components.data.lake import Lake
from watchnext.components.data.schema import FOLLOWS, feedback_in
from watchnext.core import columns as c

Profile = dict[str, float]

RECENT_BATCHES: Final = 14
RECENT_FILES: Final = 30
ODDS_FACTOR: Final = 4
VOLUME_FACTOR: Final = 10
UNIT_FACTOR: Final = 20
"""Under the 60 between seconds and minutes."""
SCALE_FACTOR: Final = 1.6
"""Under the 2 between five stars and ten."""
SHARE_JUMP: Final = 0.5
UNIT_ROWS: Final = 20


@dataclass(frozen=True)
class Bound:
    name: str
    value: float
    low: float | None
    high: float | None
    meaning: str
    blocks: bool = True


def profile(
    lake: Lake, events: pl.DataFrame, catalogue: pl.DataFrame, items: list[pl.DataFrame]
) -> Profile:
    """`events` are the batch's new rows in order of time, and `items` its item files."""
    numbers: dict[str, object] = {}
    if durations := [frame[c.DURATION] for frame in items if c.DURATION in frame]:
        numbers |= _amount(pl.concat(durations))
    if events.height:
        daily = events[c.TIME].dt.date().rle().struct.field("len")
        days = (events[c.TIME][-1] - events[c.TIME][0]).total_seconds() / 86400
        numbers |= {"rows": events.height, "busiest_day": daily.max(), "days": days}
        shown = events.filter(pl.col(c.ITEM).is_not_null())
        for column in shown.drop(c.USER, c.ITEM, c.TIME, c.QUERY, FOLLOWS, strict=False):
            if column.count():
                numbers[f"{column.name}.count"] = column.count()
                numbers[f"{column.name}.empty"] = column.null_count() / len(column)
        for name in feedback_in(events.columns):
            values = shown[name].drop_nulls()
            if name in (c.WATCH_SECONDS, c.RATING) or not values.is_in([0.0, 1.0]).all():
                numbers |= _amount(values)
            else:
                numbers[f"{name}.rate"] = values.mean()
        if c.POSITION in shown:
            numbers["top"] = shown[c.POSITION].min()
        if catalogue.height:
            numbers["uncatalogued"] = (~shown[c.ITEM].is_in(catalogue[c.ITEM].implode())).mean()
        recent = lake.partitions(lake.batches())[-RECENT_FILES:]
        for name in (c.USER, c.ITEM):
            numbers |= _ids(shown[name], lake.scan(recent, [name]) if recent else None)
    return {name: float(v) for name, v in numbers.items() if isinstance(v, int | float)}


def _amount(values: pl.Series) -> dict[str, object]:
    positive = values.filter(values > 0)
    return {
        f"{values.name}.positive": len(positive),
        f"{values.name}.median": positive.median(),
        f"{values.name}.mean": positive.mean(),
    }


def _ids(ids: pl.Series, recent: pl.LazyFrame | None) -> dict[str, object]:
    # Hashes are several times quicker to compare than text.
    ids, cut = ids.hash(), len(ids) * 3 // 4
    earlier, later = ids[:cut].unique(), ids[cut:].unique()
    distinct = pl.concat([earlier, later]).unique()
    numbers: dict[str, object] = {
        f"{ids.name}.distinct": len(distinct),
        f"{ids.name}.returning": later.is_in(earlier.implode()).mean(),
    }
    if recent is not None and len(distinct):
        hashes = recent.select(pl.col(ids.name).hash())
        seen = hashes.filter(pl.col(ids.name).is_in(distinct.implode())).unique().collect()
        numbers[f"{ids.name}.known"] = seen.height / len(distinct)
    return numbers


def bounds(now: Profile, history: list[Profile], min_rows: int) -> Iterator[Bound]:
    """Each range spans all recent batches, so a level that was accepted once passes afterwards."""

    def earlier(name: str, size: str, least: float = min_rows) -> list[Profile]:
        """The recent profiles that can be compared with this one on `name`."""
        if now.get(size, 0) < least:
            return []
        return [p for p in history if name in p and p.get(size, 0) >= least][-RECENT_BATCHES:]

    for key in sorted(now):
        name, _, measure = key.partition(".")
        if measure == "rate" and (past := earlier(key, f"{name}.count")):
            low = min(_rate_limit(p[key], p[f"{name}.count"], -1) for p in past)
            high = max(_rate_limit(p[key], p[f"{name}.count"], 1) for p in past)
            count = now[f"{name}.count"]
            low, high = _by_chance(low, count, -1), _by_chance(high, count, 1)
            yield Bound(f"{name}_rate", now[key], low, high, f"The rate of {name}")
        scaled = measure == "mean" and name == c.RATING
        if scaled or measure == "median" and name != c.RATING:
            factor, least = (SCALE_FACTOR, min_rows) if scaled else (UNIT_FACTOR, UNIT_ROWS)
            if levels := [p[key] for p in earlier(key, f"{name}.positive", least)]:
                meaning = f"The {measure} of {name} (has its unit or scale changed?)"
                low, high = min(levels) / factor, max(levels) * factor
                yield Bound(f"{name}_{measure}", now[key], low, high, meaning)

    past = earlier("rows", "rows")
    for key in sorted({key for p in past for key in p if key.endswith(".empty")}):
        name, high = key.partition(".")[0], max(p.get(key, 1) for p in past) + SHARE_JUMP
        if high < 1:
            yield Bound(f"{name}_empty", now.get(key, 1), None, high, f"The share with no {name}")
    if tops := [p["top"] for p in earlier("top", f"{c.POSITION}.count")]:
        meaning = "The first position (does data.events.first_position still hold?)"
        yield Bound("first_position", now["top"], None, max(tops), meaning)
    if "uncatalogued" in now and now["rows"] >= min_rows:
        shares = [p["uncatalogued"] for p in past if "uncatalogued" in p]
        meaning = "The share of events whose item is not in the catalogue (do the ids match?)"
        high = max(shares) + SHARE_JUMP if shares else 1 - 0.5 / now["rows"]
        yield Bound("uncatalogued_items", now["uncatalogued"], None, high, meaning)
    for name in (c.USER, c.ITEM):
        peers = earlier(f"{name}.returning", f"{name}.distinct")
        usual = [p.get(f"{name}.known", p[f"{name}.returning"]) for p in peers]
        if f"{name}.known" in now and usual and min(usual) >= 0.2:
            meaning = f"The share of {name} values seen before (has their format changed?)"
            yield Bound(f"{name}_known", now[f"{name}.known"], 0.002, None, meaning)
    yield from _volume(now, history, min_rows)


def _volume(now: Profile, history: list[Profile], min_rows: int) -> Iterator[Bound]:
    past = [p for p in history if "rows" in p][-RECENT_BATCHES:]
    # Hourly batches say little about a day, so each is scaled up to one.
    busiest = [p["busiest_day"] / min(max(p["days"], 1 / 24), 1) for p in past]
    if "rows" not in now or max(busiest, default=0) < min_rows:
        return
    meaning = "The number of events on the busiest day"
    yield Bound("busiest_day", now["busiest_day"], None, max(busiest) * VOLUME_FACTOR, meaning)
    daily = [p["rows"] / p["days"] for p in past if p["days"] >= 0.5]
    if daily and now["days"] >= 0.5:
        # Missing rows harm nothing that a fuller export cannot mend, so this one only warns.
        low, meaning = min(daily) / VOLUME_FACTOR, "The number of events a day"
        yield Bound("daily_events", now["rows"] / now["days"], low, None, meaning, blocks=False)


def _by_chance(rate: float, count: float, side: int) -> float:
    """Four standard errors from a rate, on the arcsine scale, which holds for rare events too."""
    angle = math.asin(math.sqrt(rate)) + side * 2 / math.sqrt(count)
    return math.sin(min(max(angle, 0), math.pi / 2)) ** 2


def _rate_limit(rate: float, count: float, side: int) -> float:
    rate, factor = _by_chance(rate, count, side), float(ODDS_FACTOR**side)
    return rate * factor / (rate * factor + 1 - rate)
