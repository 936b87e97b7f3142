"""Drives a Worker without threads, and a Decoder without weights."""

import hashlib
from collections import defaultdict
from functools import cache
from tempfile import NamedTemporaryFile

import numpy as np

from tests import tiny
from tokenmill.cache.budget import CacheBudget
from tokenmill.engine.events import Delta
from tokenmill.engine.generation import Generation
from tokenmill.engine.rows import Rows
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.engine.worker import Worker
from tokenmill.runtime.decoder import Limits
from tokenmill.text.tokenizer import Tokenizer


@cache
def tokenizer():
    with NamedTemporaryFile() as file:
        tiny.byte_level_tokenizer().backend_tokenizer.save(file.name)
        return Tokenizer(file.name, [2])


class FakeDecoder:
    """Logits are a hash of all that a row holds, so any wrong cache entry shows. It enforces its limits."""

    def __init__(self, rows=4, span=32, max_decode_span=4, context=400):
        self.limits = Limits(rows, context, span, max_decode_span, token_bytes=1, row_slack=max_decode_span)
        self.rows = [[] for _ in range(rows)]
        self.tokens_run = self.most_logits = 0

    def run(self, spans):
        lengths = sorted(len(span.tokens) for span in spans)
        assert 0 < lengths[0] <= lengths[-1] <= max(self.limits.max_prefill_span, self.limits.max_decode_span)
        assert all(length <= self.limits.max_decode_span for length in lengths[:-1])
        assert len({span.row for span in spans}) == len(spans)
        logits = []
        for span in spans:
            row = self.rows[span.row]
            assert span.start <= len(row)
            row[span.start :] = span.tokens
            assert len(row) <= self.limits.context
            logits += [self._logits(row[: len(row) - back]) for back in reversed(range(span.logits))]
        self.tokens_run += sum(lengths)
        self.most_logits = max(self.most_logits, len(logits))
        return np.array(logits, np.float32).reshape(len(logits), tiny.TOKENS)

    def copy(self, source, target, start, end):
        assert len(self.rows[source]) >= end > start
        self.rows[target][start:] = self.rows[source][start:end]

    def truncate(self, row, length):
        del self.rows[row][length:]

    def _logits(self, tokens):
        noise = np.frombuffer(hashlib.shake_128(str(tokens).encode()).digest(tiny.TOKENS), np.uint8)
        logits = noise / 64
        logits[40 + (tokens[-1] + 1) % 5] += 3.9  # A habit, so that some guesses are right.
        return logits


class Bench:
    def __init__(self, decoder, budget=None, chunk=256, speculation=True, keep=True, draft=None):
        self.budget = budget or CacheBudget(2**40)
        self.scheduler = Scheduler(decoder.limits, Rows(decoder, self.budget, keep), chunk)
        self.worker = Worker(decoder, self.scheduler, Speculator(decoder.limits, speculation, draft))
        self.events = defaultdict(list)

    def add(self, task, scope=None):
        generation = Generation(task, tokenizer())
        generation.sequence.scope = scope
        self.worker.add(generation)
        return generation.sequence.id

    def step(self):
        for event in self.worker.step():
            self.events[event.sequence].append(event)
        assert 0 <= self.budget.evictable <= self.budget.used <= self.budget.capacity

    def drain(self):
        for _ in range(5000):
            if not self.worker.busy:
                return
            self.step()
        raise AssertionError("The requests never finish.")

    def run(self, task, scope=None):
        sequence = self.add(task, scope)
        self.drain()
        return sequence

    def output(self, sequence):
        """Every token with its text and logprobs, the scored prompt first."""
        assert all(isinstance(event, Delta) for event in self.events[sequence]), self.events[sequence]
        return [token for delta in self.events[sequence] for token in delta.prompt + delta.tokens]

    def finish(self, sequence):
        return self.events[sequence][-1].finish


def alone(decoder, task):
    bench = Bench(decoder, speculation=False, keep=False)
    return bench.output(bench.run(task))
