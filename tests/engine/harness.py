"""Drives a Worker without threads."""

import sys
from collections import defaultdict
from functools import cache
from tempfile import NamedTemporaryFile

import tokenmill
from tests import tiny
from tests.engine.fakes import FakeRecurrent, FakeRows, SnapshotCache
from tokenmill.cache.budget import CacheBudget
from tokenmill.cache.kinds import open_cache
from tokenmill.engine.events import Delta
from tokenmill.engine.generation import Generation, Reporting, Stopping, Task
from tokenmill.engine.sampling.sampler import Sampling
from tokenmill.engine.speculation.draft_model import DraftModel
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.engine.worker import Worker
from tokenmill.text.tokenizer import Tokenizer


@cache
def tokenizer():
    with NamedTemporaryFile() as file:
        tiny.byte_level_tokenizer().backend_tokenizer.save(file.name)
        return Tokenizer(file.name, [2])


def task(prompt, tokens=4, grammar=None, **reporting):
    return Task(prompt, Sampling(temperature=0), Stopping(tokens), Reporting(**reporting), grammar)


def cache_for(runner, budget, keep=True):
    return (
        SnapshotCache(runner, budget)
        if isinstance(runner, FakeRecurrent)
        else open_cache(runner, budget, keep)
    )


class Bench:
    def __init__(self, runner, budget=None, chunk=256, speculation=True, keep=True, draft=None):
        self.runner, self.budget = runner, budget or CacheBudget(2**40)
        self.cache = cache_for(runner, self.budget, keep)
        drafter = draft and DraftModel(
            draft, cache_for(draft, self.budget, keep), self.budget, 0.02, tiny.TOKENS
        )
        speculator = Speculator(runner.limits, self.cache.max_rewind, tiny.TOKENS, speculation, drafter)
        self.worker = Worker(runner, self.cache, self.budget, speculator, chunk)
        self.scheduler = self.worker.scheduler
        self.events = defaultdict(list)

    def add(self, task, **whose):
        generation = Generation(task, tokenizer())
        for name, value in whose.items():
            setattr(generation.sequence, name, value)
        self.worker.add(generation)
        return generation.sequence.id

    def step(self, times=1):
        for _ in range(times):
            for event in self.worker.step():
                self.events[event.sequence].append(event)
            assert 0 <= self.budget.evictable <= self.budget.used <= self.budget.capacity

    def drain(self):
        for _ in range(5000):
            if not self.worker.busy:
                return
            self.step()
        raise AssertionError("The requests never finish.")

    def run(self, task, **whose):
        sequence = self.add(task, **whose)
        self.drain()
        return sequence

    def output(self, sequence):
        """Every token with its text and logprobs, the scored prompt first."""
        assert all(isinstance(event, Delta) for event in self.events[sequence]), self.events[sequence]
        return [token for delta in self.events[sequence] for token in delta.prompt + delta.tokens]

    def finish(self, sequence):
        return self.events[sequence][-1].finish


def alone(task, runner=None):
    bench = Bench(runner or FakeRows(context=4000), speculation=False, keep=False)
    return bench.output(bench.run(task))


def lines_run(work):
    """How many lines of the product run: a measure of cost that no load disturbs."""
    count, folder, before = 0, tokenmill.__path__[0], sys.gettrace()

    def trace(frame, event, _):
        nonlocal count
        count += event == "line"
        return trace if frame.f_code.co_filename.startswith(folder) else None

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count
