"""Simulated users at a running service, doing what an app's backend would."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import polars as pl

from watchnext.components.simulation.files import load_world, save_world
from watchnext.components.simulation.world import Log, World
from watchnext.core import columns as c
from watchnext.core.errors import WatchnextError

Body = dict[str, Any]

KEY_VARIABLE = "WATCHNEXT_API_KEY"
CONNECTIONS = 48
TIMEOUT = aiohttp.ClientTimeout(60)
BATCH_ROWS = 1000
TRIES = 6
ISO_8601 = "%Y-%m-%dT%H:%M:%S%.6fZ"


def drive(folder: Path, url: str, days: float) -> Counter[str]:
    """Carries a saved world on as traffic, and counts its requests by the arm that answered."""
    traffic = Traffic(load_world(folder), url)
    for _ in traffic.steps(days):
        save_world(traffic.world, folder)
    return traffic.arms


class Traffic:
    def __init__(self, world: World, url: str) -> None:
        self.world, self.url = world, url.rstrip("/")
        self.arms: Counter[str] = Counter()
        """Requests so far, by the arm that answered."""
        self._request_ids: dict[str, str | None] = {}

    def steps(self, days: float, hours: int = 3) -> Iterator[Log]:
        """Asks for lists, and every `hours` of the world's time posts uploads and feedback."""
        known = len(self.world.items())
        for log in self.world.steps(days, self._lists, hours):
            served = pl.col(c.REQUEST).replace_strict(
                self._request_ids, default=None, return_dtype=pl.String
            )
            tables = {"items": log.items[known:], "events": log.events.with_columns(served)}
            for name, rows in tables.items():
                batches = [{name: _rows(batch)} for batch in rows.iter_slices(BATCH_ROWS)]
                asyncio.run(self._post_all(name, batches, connections=1))
            known, self._request_ids = len(log.items), {}
            yield log

    def _lists(self, pages: pl.DataFrame) -> list[list[str] | None]:
        bodies = _rows(pages.drop(c.REQUEST).with_columns(k=self.world.settings.page_size))
        replies = asyncio.run(self._post_all("recommend", bodies, CONNECTIONS))
        self.arms.update(reply["arm"] for reply in replies)
        self._request_ids.update(
            zip(pages[c.REQUEST], (r[c.REQUEST] for r in replies), strict=True)
        )
        return [
            None if reply["arm"] == "external" else [item[c.ITEM] for item in reply["items"]]
            for reply in replies
        ]

    async def _post_all(self, call: str, bodies: list[Body], connections: int) -> list[Body]:
        key = os.environ.get(KEY_VARIABLE, "").strip()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        replies: list[Body] = [{}] * len(bodies)
        unsent = enumerate(bodies)

        async def send() -> None:
            for place, body in unsent:
                replies[place] = await _post(session, f"{self.url}/{call}", body)

        async with aiohttp.ClientSession(headers=headers, timeout=TIMEOUT) as session:
            try:
                async with asyncio.TaskGroup() as senders:
                    for _ in range(connections):
                        senders.create_task(send())
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return replies


async def _post(session: aiohttp.ClientSession, url: str, body: Body) -> Any:
    for attempt in range(TRIES):
        try:
            async with session.post(url, json=body, allow_redirects=False) as reply:
                if reply.status == 200:
                    return await reply.json()
                problem = f"{url} answered {reply.status}: {(await reply.text())[:500]}"
        except (aiohttp.ClientError, TimeoutError) as error:
            raise WatchnextError(
                f"No answer from {url} ({str(error) or 'timed out'}). Give --url the address that "
                "`watchnext serve` prints."
            ) from None
        if reply.status not in (429, 503):
            break
        await asyncio.sleep(0.1 * 2**attempt)
    raise WatchnextError(problem)


def _rows(frame: pl.DataFrame) -> list[Body]:
    rows = frame.with_columns(pl.col(pl.Datetime).dt.strftime(ISO_8601)).iter_rows(named=True)
    return [{name: value for name, value in row.items() if value is not None} for row in rows]
