"""The queue before the model. A batch is whatever came while the last was computed, so none waits to fill."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Job(NamedTuple):
    item: Any
    share: float
    is_abandoned: Callable[[], Awaitable[bool]]
    result: asyncio.Future[Any]


class Batcher(Generic[Item, Result]):
    """`compute` gives a result for each item, also if it fails. It runs in a thread of its own."""

    def __init__(self, compute: Callable[[Sequence[Item]], Sequence[Result]]) -> None:
        self._compute, self._thread = compute, ThreadPoolExecutor(1)
        self._waiting = deque[_Job]()
        self._worker: asyncio.Task[None] | None = None
        self.unanswered = 0

    async def submit(
        self, item: Item, share: float, is_abandoned: Callable[[], Awaitable[bool]]
    ) -> Result | None:
        """The item fills this `share` of a batch. If it is abandoned before its turn, there is no result."""
        job = _Job(item, share, is_abandoned, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        self.unanswered += 1
        try:
            return await job.result
        finally:
            self.unanswered -= 1

    async def _work(self) -> None:
        loop = asyncio.get_running_loop()
        while jobs := await self._next_batch():
            results = await loop.run_in_executor(self._thread, self._compute, [job.item for job in jobs])
            for job, result in zip(jobs, results, strict=True):
                job.result.set_result(result)

    async def _next_batch(self) -> list[_Job]:
        """Under overload, clients give up and ask again. Their old requests would keep the queue full."""
        jobs, room = list[_Job](), 1.0
        while self._waiting and (self._waiting[0].share <= room or not jobs):
            if await (job := self._waiting.popleft()).is_abandoned():
                job.result.set_result(None)
            else:
                jobs.append(job)
                room -= job.share
        return jobs
