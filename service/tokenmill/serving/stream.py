"""A request's events, as its reader gets them."""

import asyncio
from collections.abc import AsyncIterator, Callable

from tokenmill.engine.events import Delta, Event, Failure
from tokenmill.errors import GenerationError


class Stream:
    """Events wait here and are merged for a slow reader, so the engine never waits. Close it when done."""

    def __init__(self, model: str, close: Callable[[], None]) -> None:
        self.model, self.close = model, close
        self._events: list[Event] = []
        self._arrived = asyncio.Event()

    def put(self, event: Event) -> None:
        self._events.append(event)
        self._arrived.set()

    async def __aiter__(self) -> AsyncIterator[Delta]:
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            events, self._events = self._events, []
            if deltas := [event for event in events if isinstance(event, Delta)]:
                yield merged(deltas)
            last = events[-1]
            if isinstance(last, Failure):
                raise GenerationError(last.message)
            if last.finish:
                return

    async def whole(self) -> Delta:
        return merged([delta async for delta in self])


def merged(deltas: list[Delta]) -> Delta:
    last = deltas[-1]
    return (
        last
        if len(deltas) == 1
        else Delta(last.sequence, "".join(delta.text for delta in deltas), last.finish)
    )
