import asyncio
import threading
from collections import Counter
from functools import partial
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from tokenmill.errors import OverloadedError
from tokenmill.serving.admission import Admission
from tokenmill.serving.fair_pool import FairPool


class Model:
    limits = SimpleNamespace(rows=2)


class Queue:
    """Twelve places, for requests that never end."""

    def __init__(self):
        self.admission, self.model, self.held, self.tasks = Admission(max_queue=10), Model(), Counter(), []

    async def arrive(self, client, begins=False):
        self.tasks.append(asyncio.create_task(self.request(client, begins)))
        for _ in range(4):
            await asyncio.sleep(0)

    async def request(self, client, begins):
        try:
            with self.admission.admit(self.model, client) as place:
                self.held[client] += 1
                try:
                    async with place.waiting():
                        begins or await asyncio.Future()
                    await asyncio.Future()
                finally:
                    self.held[client] -= 1
        except OverloadedError:
            pass


@given(st.lists(st.sampled_from("abc"), max_size=40))
def test_the_queue_keeps_its_size_and_each_client_can_get_its_share(clients):
    async def run():
        queue = Queue()
        for count, client in enumerate(clients, 1):
            await queue.arrive(client)
            assert queue.held.total() == min(count, 12)
        for client in "a" * 12 + "b" * 12 + "c" * 12:
            await queue.arrive(client)
        assert queue.held == {"a": 4, "b": 4, "c": 4}
        return queue

    assert asyncio.run(run()).admission.idle


def test_replies_that_have_begun_are_kept_and_shut_nobody_out():
    async def run():
        queue = Queue()
        for client in "a" * 20 + "b" * 20:
            await queue.arrive(client, begins=True)
        assert queue.held == {"a": 12, "b": 6}

    asyncio.run(run())


def test_a_backlog_of_one_client_does_not_delay_another():
    pool, order, gate = FairPool(1, "test"), [], threading.Event()

    def work(client):
        gate.wait()
        order.append(client)

    async def run():
        jobs = asyncio.gather(*(pool.run(client, partial(work, client)) for client in "aaaaab"))
        await asyncio.sleep(0)
        gate.set()
        await jobs

    asyncio.run(run())
    pool.close()
    assert "".join(order) == "abaaaa"
