"""Threads for work that would hold up the event loop, at which clients take turns."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class FairPool:
    """A client hands in only a few jobs at a time, so its backlog is ahead of nobody else."""

    def __init__(self, threads: int, name: str, per_client: int = 1) -> None:
        self._executor = ThreadPoolExecutor(threads, name)
        self._turns: dict[Hashable, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(per_client))

    async def run(self, client: Hashable, work: Callable[[], T]) -> T:
        async with self._turns[client]:
            return await asyncio.wrap_future(self._executor.submit(work))

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
