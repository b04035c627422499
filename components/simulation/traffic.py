"""Simulated users at a running service, doing what an app's backend would."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import polars as pl

from watchnext.components.simulation.files import load_world, save_world
from watchnext.components.simulation.world import Log, World
from watchnext.core import columns as c
from watchnext.core.errors import WatchnextError

KEY_VARIABLE = "WATCHNEXT_API_KEY"
CONNECTIONS = 4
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
        key = os.environ.get(KEY_VARIABLE)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        with httpx.Client(headers=headers, timeout=30) as client:
            known = len(self.world.items())
            for log in self.world.steps(days, lambda pages: self._lists(client, pages), hours):
                served = pl.col(c.REQUEST).replace_strict(
                    self._request_ids, default=None, return_dtype=pl.String
                )
                self._send(client, "items", log.items[known:])
                self._send(client, "events", log.events.with_columns(served))
                known, self._request_ids = len(log.items), {}
                yield log

    def _lists(self, client: httpx.Client, pages: pl.DataFrame) -> list[list[str] | None]:
        bodies = _rows(pages.drop(c.REQUEST).with_columns(k=self.world.settings.page_size))
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            replies = list(pool.map(lambda body: self._post(client, "recommend", body), bodies))
        self.arms.update(reply["arm"] for reply in replies)
        self._request_ids.update(
            zip(pages[c.REQUEST], (r[c.REQUEST] for r in replies), strict=True)
        )
        return [
            None if reply["arm"] == "external" else [item[c.ITEM] for item in reply["items"]]
            for reply in replies
        ]

    def _send(self, client: httpx.Client, table: str, rows: pl.DataFrame) -> None:
        for batch in rows.iter_slices(BATCH_ROWS):
            self._post(client, table, {table: _rows(batch)})

    def _post(self, client: httpx.Client, call: str, body: dict[str, Any]) -> Any:
        for attempt in range(TRIES):
            try:
                reply = client.post(f"{self.url}/{call}", json=body)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                raise WatchnextError(
                    f"Cannot reach {self.url}: {error}. Start the service with `watchnext serve`."
                ) from None
            if reply.is_success:
                return reply.json()
            if reply.status_code not in (429, 503):
                break
            time.sleep(0.1 * 2**attempt)
        raise WatchnextError(f"{self.url}/{call} answered {reply.status_code}: {reply.text[:500]}")


def _rows(frame: pl.DataFrame) -> list[dict[str, Any]]:
    rows = frame.with_columns(pl.col(pl.Datetime).dt.strftime(ISO_8601)).iter_rows(named=True)
    return [{name: value for name, value in row.items() if value is not None} for row in rows]
