"""Calls that arrive together are done together, and past a limit they are turned away at once."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from starlette.exceptions import HTTPException

Job = TypeVar("Job")
Result = TypeVar("Result")
QUIET_TURNS = 8


class Batcher(Generic[Job, Result]):
    """A lone job waits for nothing: a batch is whatever queued up during the one before."""

    def __init__(
        self,
        work: Callable[[list[Job]], Awaitable[Sequence[Result | Exception]]],
        size: int,
        max_waiting: int,
    ) -> None:
        self._work, self._size, self._max_waiting = work, size, max_waiting
        self._waiting: deque[tuple[Job, asyncio.Future[Result]]] = deque()
        self._task: asyncio.Task[None] | None = None
        self._arrivals = 0

    async def submit(self, job: Job) -> Result:
        self._arrivals += 1
        if len(self._waiting) >= self._max_waiting:
            raise HTTPException(503, "The service is overloaded. Try again.", {"Retry-After": "1"})
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((job, future))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        return await future

    async def _drain(self) -> None:
        while self._waiting:
            taken = [self._waiting.popleft() for _ in range(min(self._size, len(self._waiting)))]
            try:
                results = await self._work([job for job, _ in taken])
            except Exception as error:
                results = [error] * len(taken)
            for (_, future), result in zip(taken, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
            await self._let_in()

    async def _let_in(self) -> None:
        """Sends the replies, and takes in what waits at the socket, where it cannot be refused.

        The event loop accepts one connection a turn, and takes a few more to read from it.
        """
        enough, quiet = self._arrivals + 2 * self._max_waiting, 0
        while quiet < QUIET_TURNS and self._arrivals < enough:
            before = self._arrivals
            await asyncio.sleep(0)
            quiet = quiet + 1 if self._arrivals == before else 0
