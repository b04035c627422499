"""Feast's rows for a log too long to hold, from partitions that each become a `Log`.

Ids and times are cut into ranges of about equal numbers of events, and rows pass between the
steps as files. Only the click rates of slots and the clock need the whole log: one pass over a few
columns, in time order, gives both.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import polars as pl

from watchnext.components.cluster.spread import spread
from watchnext.components.data.lake import Lake
from watchnext.core import columns as c
from watchnext.core.files import is_local, remove
from watchnext.core.progress import track
from watchnext.features import signals as s
from watchnext.features.clock import FOREVER, LAG, clock_at, micros
from watchnext.features.exposure import SLOT, Exposure, slots_in
from watchnext.features.ids import Array, Ids
from watchnext.features.log import TIE, Log, impressions
from watchnext.features.rows import Layout, item_rows, user_rows

T = TypeVar("T")
SAMPLES_A_PARTITION = 1_000
_TICK = "tick"
_NO_ITEM_FEATURE = pl.selectors.by_name(
    c.REQUEST, c.REGION, c.CONTEXT_ITEM, c.QUERY, require_all=False
)


def stored_rows(lake: Lake) -> int:
    return int(lake.stored().select(pl.len()).collect().item())


@contextmanager
def partitioned_rows(
    lake: Lake, size: int
) -> Iterator[tuple[list[pl.LazyFrame], pl.DataFrame, Layout]]:
    """The users' rows, in files that last until the end of the block, and the items' rows."""
    rows = lake.workspace.settings.compute.partition_rows
    folder = lake.workspace.scratch / "features"
    with lake.changing():
        remove(folder)
        try:
            yield _build(_Job(lake, folder, rows, -(-size // rows), {}))
        finally:
            remove(folder)


def _build(job: "_Job") -> tuple[list[pl.LazyFrame], pl.DataFrame, Layout]:
    count, items, users = job.count, job.lake.items(), job.lake.users()
    sample = pl.concat(
        [*job.each(job.sample, "Sampling"), users.select(c.USER).gather_every(job.stride)],
        how="diagonal",
    )
    job = replace(job, cuts={column.name: _cuts(column, count) for column in sample})
    job.deal("users", 0, users, c.USER)
    job.deal("items", 0, items, c.ITEM)
    job.put("channels", 0, 0, items.select(_among(c.ITEM, c.VALID_FROM, c.CHANNEL)))
    job.each(job.by_user, "Partitioning")
    slots, shown, first = pl.DataFrame(), pl.Series([], dtype=pl.String), FOREVER
    for seen in job.each(job.merge, "Merging"):
        slots, first = pl.concat([slots, seen.slots], how="diagonal"), min(first, seen.first)
        shown = pl.concat([shown, seen.items]).unique()
    videos = Ids.distinct(shown)
    windows = job.windows(videos, first if first < FOREVER else 0)
    if c.CLICK in job.lake.columns(job.lake.batches()):
        job = replace(job, exposure=Exposure.fit(slots_in(slots), len(videos), windows))
    for _ in windows:  # With no clicks to fit, the clock still needs the pass.
        pass
    end = max(job.each(job.users, "Building users"))
    parts, layouts = zip(*job.each(job.items, "Building items"), strict=True)
    layout = replace(layouts[0], clock=max(each.clock for each in layouts), end=end)
    scans = [pl.scan_ipc(str(job.file("rows", 0, part)), glob=False) for part in range(count)]
    return scans, pl.concat(parts, rechunk=True), layout


def _cuts(sample: pl.Series, count: int) -> pl.Series:
    """Where each range but the first begins."""
    values = sample.drop_nulls().sort()
    return values.gather(np.arange(1, count) * len(values) // count) if len(values) else values


def _among(*names: str) -> pl.Expr:
    return pl.selectors.by_name(names, require_all=False)


class _Seen(NamedTuple):
    slots: pl.DataFrame
    items: pl.Series
    first: int


@dataclass(frozen=True)
class _Job:
    """Each step reads only the lake and earlier steps' files, and is safe to repeat."""

    lake: Lake
    folder: Path
    rows: int
    count: int
    cuts: dict[str, pl.Series]
    exposure: Exposure | None = None

    @property
    def stride(self) -> int:
        return max(self.rows // SAMPLES_A_PARTITION, 1)

    def each(self, step: Callable[[int], T], description: str) -> list[T]:
        return spread(self.lake.workspace.settings.compute, step, range(self.count), description)

    def sample(self, part: int) -> pl.DataFrame:
        rows = self._stored(part).select(c.USER, c.ITEM, c.TIME)
        return rows.collect().gather_every(self.stride)

    def by_user(self, part: int) -> None:
        self.deal("stored", part, self._stored(part).collect(), c.USER)

    def merge(self, part: int) -> _Seen:
        """Rows merge only with others of their user."""
        events = self.lake.merged(self.gather("stored", part))
        self.put("events", 0, part, events)
        items = Ids.distinct(events[c.ITEM])
        rows = impressions(events, Ids.distinct(events[c.USER]), items)
        self.deal("by_item", part, rows.select(events.columns).drop(_NO_ITEM_FEATURE), c.ITEM)
        clicks = (c.CLICK, c.happened_at(c.CLICK), *SLOT)
        self.deal("by_time", part, rows.select(_among(c.TIME, TIE, c.ITEM, *clicks)), c.TIME)
        watches = rows.select(c.ITEM, s.watched_at(rows.columns).alias(c.TIME)).drop_nulls()
        self.deal("watches", part, watches, c.TIME)
        named = events.get_column(c.CONTEXT_ITEM, default=items.series.clear())
        self.deal("named", part, named.drop_nulls().unique().to_frame(c.ITEM), c.ITEM)
        return _Seen(slots_in(rows), items.series, micros(rows[c.TIME]).min(initial=FOREVER))

    def windows(self, videos: Ids, first: int) -> Iterator[tuple[pl.DataFrame, Array]]:
        """The log in time order. On the way, it reads the clock at each watch."""
        times = np.array([first])
        for part in track(range(self.count), "Reading the clock"):
            rows = self.gather("by_time", part).sort(c.TIME, TIE, maintain_order=True)
            times = np.append(times[-LAG:], micros(rows[c.TIME]))
            watches = self.gather("watches", part).sort(c.TIME)
            ticks = pl.Series(_TICK, clock_at(times, micros(watches[c.TIME])))
            self.deal("ticks", part, watches.with_columns(ticks), c.ITEM)
            yield rows, videos.index(rows[c.ITEM])
        self.put("watermark", 0, 0, pl.DataFrame({_TICK: clock_at(times, np.array([FOREVER]))}))

    def users(self, part: int) -> int:
        events = self.get("events", 0, part)
        channels = self.get("channels", 0, 0).join(events, on=c.ITEM, how="semi")
        settings = self.lake.workspace.settings
        log = Log(events, channels, self.get("users", 0, part), settings, None, self.exposure)
        self.put("rows", 0, part, user_rows(log))
        return log.end

    def items(self, part: int) -> tuple[pl.DataFrame, Layout]:
        known = self.gather("ticks", part)
        times = np.append(micros(known[c.TIME]), FOREVER)
        ticks = np.append(known[_TICK], self.get("watermark", 0, 0)[_TICK])
        log = Log(
            self.gather("by_item", part),
            self.get("items", 0, part),
            self.get("users", 0, part).clear(),
            self.lake.workspace.settings,
            self.gather("named", part),
            self.exposure,
            lambda asked: ticks[np.searchsorted(times, asked)],
        )
        return item_rows(log)

    def deal(self, name: str, source: int, rows: pl.DataFrame, key: str) -> None:
        """Splits rows by the range of `key`, keeping their order."""
        target = self.cuts[key].search_sorted(rows[key], side="right").to_numpy()
        order = np.argsort(target.astype(np.min_scalar_type(self.count)), kind="stable")
        ends = np.cumsum(np.bincount(target, minlength=self.count))
        rows = rows.rechunk()
        for part, positions in enumerate(np.split(order, ends[:-1])):
            self.put(name, source, part, rows[positions])

    def gather(self, name: str, part: int) -> pl.DataFrame:
        """In the order of the sources, which is how the lake orders the users of one moment."""
        return pl.concat((self.get(name, n, part) for n in range(self.count)), rechunk=True)

    def put(self, name: str, source: int, part: int, rows: pl.DataFrame) -> None:
        file = self.file(name, source, part)
        if is_local(file):
            file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(rows.write_ipc(None, compression="lz4").getvalue())

    def get(self, name: str, source: int, part: int) -> pl.DataFrame:
        return pl.read_ipc(self.file(name, source, part).read_bytes())

    def file(self, name: str, source: int, part: int) -> Path:
        return self.folder / name / str(part) / f"{source}.arrow"

    def _stored(self, part: int) -> pl.LazyFrame:
        return self.lake.stored().slice(part * self.rows, self.rows)
