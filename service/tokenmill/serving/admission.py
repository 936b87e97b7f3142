"""The places in each model's queue. A lone client may take them all, and gives way when others ask."""

import asyncio
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager

from tokenmill.errors import OverloadedError
from tokenmill.serving.model import Model

_DISPLACED = "The queue is full, and this key held more than its share of it. Try again soon."


class Place:
    """One request's, from its arrival to its end."""

    def __init__(self) -> None:
        self._wait: asyncio.Timeout | None = None

    @property
    def displaceable(self) -> bool:
        return self._wait is not None

    @asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        """Around the time before any output, in which the request may lose its place to another client."""
        self._wait = wait = asyncio.timeout(None)
        try:
            async with wait:
                yield
        except TimeoutError:
            if not wait.expired():
                raise
            raise OverloadedError(_DISPLACED) from None
        finally:
            self._wait = None

    def displace(self) -> None:
        assert self._wait
        self._wait.reschedule(0)
        self._wait = None


class Admission:
    """Only the event loop changes it. A client is an API key, or None where there are no keys."""

    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self._held: dict[Model, dict[Hashable, list[Place]]] = {}  # Oldest first. Nothing in it is empty.

    @property
    def idle(self) -> bool:
        return not self._held

    def places(self, model: Model) -> int:
        return model.limits.rows + self._max_queue

    def in_flight(self, model: Model) -> int:
        return sum(map(len, self._held.get(model, {}).values()))

    def refuses(self, model: Model, client: Hashable) -> bool:
        """A full queue still takes a client that holds less than an equal share of it."""
        if not self._full(model):
            return False
        held = self._held[model]
        share = self.places(model) // (len(held) + (client not in held))
        return len(held.get(client, ())) >= share or not self._max_queue

    def refusal(self) -> OverloadedError:
        return OverloadedError(f"The queue is full, at {self._max_queue} requests. Try again soon.")

    @contextmanager
    def admit(self, model: Model, client: Hashable) -> Iterator[Place]:
        if self.refuses(model, client):
            raise self.refusal()
        if self._full(model):
            self._displace_one(model)
        held = self._held.setdefault(model, {})
        held.setdefault(client, []).append(place := Place())
        try:
            yield place
        finally:
            held[client].remove(place)
            if not held[client]:
                del held[client]
            if not held:
                del self._held[model]

    def _full(self, model: Model) -> bool:
        return self.in_flight(model) >= self.places(model)

    def _displace_one(self, model: Model) -> None:
        """The newest waiting request of the client that holds the most.

        A reply that has begun is never cut off. If all of that client's have, the queue runs over instead.
        """
        most = max(self._held[model].values(), key=len)
        if place := next((place for place in reversed(most) if place.displaceable), None):
            place.displace()
