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

HUNG_AFTER = 120.0  # Seconds in one step or command.
_IDLE_SECONDS = 0.001  # The sleep while every sequence waits, as for a mask. Well under one step.


class Engine:
    def __init__(self, deliver: Callable[[list[Event]], None], died: Callable[[], None]) -> None:
        """Both are called on the engine's thread: `deliver` once a step, `died` if a bug ends the loop."""
        self._deliver, self._died = deliver, died
        self._workers: list[Worker] = []
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._busy_since = math.inf
        self.stopped = False  # For good. Nothing reads the inbox any more.
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def stuck_seconds(self) -> float:
        """How long the present step or command has taken."""
        return max(0, time.monotonic() - self._busy_since)

    @property
    def alive(self) -> bool:
        return not self.stopped and self.stuck_seconds < HUNG_AFTER

    def attach(self, worker: Worker) -> None:
        self._inbox.put(partial(self._workers.append, worker))

    def detach(self, worker: Worker) -> Future[None]:
        """For a worker with no requests left. Its cache goes back to the budget."""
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
            self._thread.join(HUNG_AFTER - self.stuck_seconds)

    def _run(self) -> None:
        try:
            while self._read_inbox():
                if not self._step():
                    time.sleep(_IDLE_SECONDS)
            self.stopped = True
        except BaseException:  # A panic in a Rust library is no Exception.
            self.stopped = True
            log.exception("The engine stopped")
            self._died()

    def _step(self) -> bool:
        """False if no worker could do anything."""
        progressed = False
        for worker in self._workers:
            if worker.busy:
                self._busy_since, steps = time.monotonic(), worker.totals.steps
                if events := worker.step():
                    self._deliver(events)
                progressed |= bool(events) or worker.totals.steps > steps
        self._busy_since = math.inf
        return progressed

    def _read_inbox(self) -> bool:
        """Sleeps until there is work. False means stop."""
        while not self._inbox.empty() or not any(worker.busy for worker in self._workers):
            if (command := self._inbox.get()) is None:
                return False
            self._busy_since = time.monotonic()
            command()
            self._busy_since = math.inf
        return True
