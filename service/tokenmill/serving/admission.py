"""How many requests a model takes at once, running or waiting."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tokenmill.errors import OverloadedError
from tokenmill.serving.model import Model


class Admission:
    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self._requests: Counter[Model] = Counter()

    @property
    def idle(self) -> bool:
        return not self._requests

    def places(self, model: Model) -> int:
        return model.limits.rows + self._max_queue

    def in_flight(self, model: Model) -> int:
        return self._requests[model]

    def full(self, model: Model) -> bool:
        return self.in_flight(model) >= self.places(model)

    def refusal(self) -> OverloadedError:
        return OverloadedError(f"The queue is full, at {self._max_queue} requests. Try again soon.")

    @contextmanager
    def admit(self, model: Model) -> Iterator[None]:
        if self.full(model):
            raise self.refusal()
        self._requests += Counter([model])
        try:
            yield
        finally:
            self._requests -= Counter([model])
