"""The one thread that steps every model. Other threads reach it only through its inbox."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

from tokenmill.engine.events import Event
from tokenmill.engine.generation import Generation
from tokenmill.engine.worker import Worker

log = logging.getLogger(__name__)

HUNG_AFTER = 120.0  # Seconds in one step.


class Engine:
    def __init__(self, deliver: Callable[[list[Event]], None], died: Callable[[], None]) -> None:
        """Both are called on the engine's thread: `deliver` once a step, `died` if a bug ends the loop."""
        self._deliver, self._died = deliver, died
        self._workers: list[Worker] = []
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._step_began = math.inf
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and time.monotonic() - self._step_began < HUNG_AFTER

    def attach(self, worker: Worker) -> None:
        self._inbox.put(partial(self._workers.append, worker))

    def detach(self, worker: Worker) -> Future[None]:
        """For a worker with no requests left. Its cached rows go back to the budget."""
        done: Future[None] = Future()
        self._inbox.put(partial(self._workers.remove, worker))
        self._inbox.put(worker.clear_cache)
        self._inbox.put(partial(done.set_result, None))
        return done

    def submit(self, worker: Worker, generation: Generation) -> None:
        self._inbox.put(partial(worker.add, generation))

    def cancel(self, worker: Worker, sequence: int) -> None:
        self._inbox.put(partial(worker.cancel, sequence))

    def stop(self) -> None:
        self._inbox.put(None)
        if self.alive:
            self._thread.join(HUNG_AFTER)

    def _run(self) -> None:
        try:
            while self._read_inbox():
                self._step()
        except Exception:
            log.exception("The engine stopped")
            self._died()

    def _step(self) -> None:
        for worker in self._workers:
            self._step_began = time.monotonic()
            if worker.busy and (events := worker.step()):
                self._deliver(events)
        self._step_began = math.inf

    def _read_inbox(self) -> bool:
        """Sleeps until there is work. False means stop."""
        while not self._inbox.empty() or not any(worker.busy for worker in self._workers):
            if (command := self._inbox.get()) is None:
                return False
            command()
        return True
