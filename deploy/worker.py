"""What one worker process does, apart from HTTP: answers, logs, stores, and keeps up to date."""

import asyncio
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any, Final

from watchnext.components.data.inbox import Inbox, Row
from watchnext.components.data.served import Served, ServedLog, new_request_id, packed_context
from watchnext.components.recommender.answers import Answer, explained
from watchnext.components.recommender.api import Recommender
from watchnext.components.recommender.asks import Ask, ListAsk, RecommendAsk, SimilarAsk
from watchnext.components.recommender.exploration import Exploration
from watchnext.components.recommender.funnel import BATCH
from watchnext.core import columns as c
from watchnext.core.errors import DataError, StoreError, WatchnextError
from watchnext.deploy import metrics
from watchnext.deploy.batcher import Batcher
from watchnext.deploy.fleet import Fleet
from watchnext.deploy.home import WORKSPACE_VARIABLE, Home
from watchnext.features.clock import to_micros, wall_clock

POLL_SECONDS: Final = 0.25
# A chore rests at least this many times as long as it last worked, up to a limit.
REST, LONGEST_REST_SECONDS = 10, 2
MAX_UNLOGGED: Final = 20_000
POSTS_A_COMMIT: Final = 16
log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Job:
    ask: Ask
    model: Recommender
    arm: str


class Worker:
    def __init__(self, home: Home) -> None:
        self.home, self.fleet, serving = home, Fleet(home), home.settings.serving
        self.inbox = Inbox(home.workspace) if home.workspace else None
        self.served = ServedLog(home.workspace) if home.workspace else None
        self.lists = Batcher(self._answer, BATCH, serving.max_waiting)
        self.events = Batcher(self._store, POSTS_A_COMMIT, serving.max_waiting)
        self._exploration = Exploration(serving.swap_share, serving.fresh_share)
        self._unlogged: deque[Served] = deque()
        self._stopping = threading.Event()
        self._threads = [
            threading.Thread(target=self._repeat, args=(chore,), daemon=True)
            for chore in (self._flush, self.fleet.follow, self.fleet.refresh)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._threads[0].join()
        self._flush()

    async def reply(self, call: str, ask: Ask) -> dict[str, Any]:
        started, now, lineup = time.perf_counter(), wall_clock(), self.fleet.lineup
        assigned, model = lineup.route(ask.user_id)
        features = self.home.settings.features
        ask.settle_context(features.context)
        served = Served(
            now,
            new_request_id(now),
            call,
            ask.user_id,
            now if ask.timestamp is None else to_micros(ask.timestamp),
            ask.device,
            ask.surface,
            ask.region,
            ask.item_id if isinstance(ask, SimilarAsk) else ask.context_item_id,
            lineup.deployment.salt,
            assigned.group,
            assigned.arm,
        )
        try:
            if assigned.arm != "external":
                answer = await self.lists.submit(Job(ask, model, assigned.arm))
                served.items, served.detail = answer.item_ids, answer.detail
                served.model_version, served.degraded = model.version, answer.degraded
                if ask.context:
                    values = {features.context_columns[n]: v for n, v in ask.context.items()}
                    ranked = getattr(ask, "item_ids", ())
                    served.context = packed_context(values, ranked, served.items)
        except DataError:
            raise
        except Exception:
            served.failed = True
            self._log(served, started)
            raise
        self._log(served, started)
        return _reply(served, ask)

    async def add_events(self, rows: list[Row]) -> None:
        await self.events.submit(rows)

    async def add_items(self, rows: list[Row]) -> None:
        widths = {len(row[c.EMBEDDING]) for row in rows if c.EMBEDDING in row}
        known = self.fleet.lineup.default.binding.embedding_width
        if widths and len(widths := widths | {known} - {0}) > 1:
            raise DataError(f"items.embedding: all must have one length, not {sorted(widths)}.")
        await asyncio.to_thread(self._inbox().add_items, rows)

    def _inbox(self) -> Inbox:
        if self.inbox is None:
            raise StoreError(f"There is no workspace to keep this in. Set {WORKSPACE_VARIABLE}.")
        return self.inbox

    async def _store(self, posts: list[list[Row]]) -> list[None]:
        await asyncio.to_thread(self._inbox().add_events, list(chain.from_iterable(posts)))
        return [None] * len(posts)

    async def _answer(self, jobs: list[Job]) -> list[Answer | Exception]:
        """On the event loop itself: another thread would only contend for the interpreter."""
        groups: dict[Any, list[int]] = defaultdict(list)
        for place, job in enumerate(jobs):
            ask = job.ask
            alike = isinstance(ask, RecommendAsk) and not ask.filter
            groups[(job.model, job.arm, ask.k) if alike else place].append(place)  # type: ignore[attr-defined]
        found: dict[int, Answer | Exception] = {}
        for places in groups.values():
            found.update(zip(places, self._together([jobs[p] for p in places]), strict=True))
        return [found[place] for place in range(len(jobs))]

    def _together(self, jobs: list[Job]) -> Sequence[Answer | Exception]:
        asks, done = [job.ask for job in jobs], metrics.Stopwatch(jobs[0].arm)
        try:
            answers = jobs[0].model.answer(asks, wall_clock(), self._exploration, done)
        except Exception as error:
            # One bad call must not fail those that it happened to arrive with.
            return [self._together([job])[0] for job in jobs] if len(jobs) > 1 else [error]
        done("list")
        return answers

    def _log(self, served: Served, started: float) -> None:
        seconds = time.perf_counter() - started
        served.latency_ms = 1_000 * seconds
        if not served.failed:
            version, degraded = served.model_version or "", str(served.degraded).lower()
            metrics.LISTS.labels(served.call, served.arm, version, degraded).observe(seconds)
        if len(self._unlogged) >= MAX_UNLOGGED:
            metrics.UNLOGGED.inc()
        elif self.served:
            self._unlogged.append(served)

    def _flush(self) -> None:
        lists = [self._unlogged.popleft() for _ in range(len(self._unlogged))]
        try:
            if lists and self.served:
                self.served.append(lists)
        except StoreError:
            self._unlogged.extendleft(reversed(lists))
            raise

    def _repeat(self, chore: Callable[[], None]) -> None:
        rest, complaint = POLL_SECONDS, None
        while not self._stopping.wait(rest):
            started = time.thread_time()
            try:
                chore()
                complaint = None
            except Exception as error:  # The service goes on with what it has, and tries again.
                if complaint != (complaint := str(error)):
                    log.error("%s", error, exc_info=not isinstance(error, WatchnextError))
            worked = time.thread_time() - started
            rest = min(max(POLL_SECONDS, REST * worked), LONGEST_REST_SECONDS)


def _reply(served: Served, ask: Ask) -> dict[str, Any]:
    items: list[dict[str, Any]] = []
    if served.items and ask.explain:
        items = [asdict(video) for video in explained(served.items, served.detail)]
    elif served.items:
        pairs = zip(served.items, served.detail["score"].tolist(), strict=True)
        items = [{c.ITEM: item_id, c.SCORE: score} for item_id, score in pairs]
    reply = {
        c.REQUEST: served.request_id,
        "arm": served.arm,
        "model_version": served.model_version,
        "degraded": served.degraded,
        "items": items,
    }
    if isinstance(ask, ListAsk):
        reply["next_page_token"] = ask.next_page_token(list(served.items))
    return reply
