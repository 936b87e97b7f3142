"""A grammar that is slow, fails, or forces a token that the model lacks affects only its own request."""

from dataclasses import replace

import numpy as np
import pytest

from tests import tiny
from tests.engine.fakes import FakePages
from tests.engine.harness import Bench, alone, task, tokenizer
from tokenmill.engine.generation import Stopping
from tokenmill.errors import InvalidRequestError


class Spelling:
    """Allows one text. After each token, it says `delay` times that it is not ready."""

    slow = False

    def __init__(self, tokens, delay=0, forced=None):
        self._left, self._delay, self._forced, self._waits = list(tokens), delay, forced, 0

    def copy(self):
        return self

    @property
    def ready(self):
        self._waits -= 1
        return self._waits < 0

    @property
    def complete(self):
        assert self._waits < 0
        return not self._left

    def forced(self):
        assert self._waits < 0
        return self._forced or list(self._left)

    def mask(self, logits):
        assert self._waits < 0
        if isinstance(self._left[0], Exception):
            raise self._left[0]
        logits[np.arange(len(logits)) != self._left[0]] = -np.inf

    def advance(self, token):
        del self._left[0]
        self._waits = self._delay


@pytest.mark.parametrize(("most", "reason"), [(3, "length"), (4, "stop"), (9, "stop")])
@pytest.mark.parametrize("delay", [0, 1, 7])
def test_a_slow_grammar_gives_the_same_reply_and_holds_up_no_one(delay, most, reason):
    bench, tokens = Bench(FakePages(), speculation=False), [60, 61, 62, 63]
    whole = tokenizer().decode(tokens[:most])
    job = task([5, 6], most, Spelling(tokens, delay))
    slow = bench.add(replace(job, stopping=Stopping(most, strings=(whole[-1] + "never",))))
    stream = bench.add(task([7], 30))
    bench.step(30)
    assert bench.finish(stream)
    assert "".join(token.text for token in bench.output(slow)) == whole
    assert bench.finish(slow).reason == reason


def test_a_step_in_which_every_grammar_is_busy_runs_nothing():
    bench = Bench(FakePages())
    bench.add(task([5, 6], 9, Spelling([60, 61], delay=50)))
    bench.step(20)
    assert bench.worker.busy and bench.worker.totals.steps == 1


def test_the_error_of_a_grammar_reaches_its_request_as_it_is():
    bench, error = Bench(FakePages()), InvalidRequestError("grammar", "is too slow.")
    failing, healthy = bench.add(task([5], 9, Spelling([60, error], forced=[60]))), bench.add(task([6], 9))
    bench.drain()
    assert bench.events[failing][-1].error is error
    assert bench.output(healthy) == alone(task([6], 9))


def test_a_forced_token_outside_the_embedding_is_never_run():
    bench = Bench(FakePages())
    forcing = bench.add(task([5], 9, Spelling([60, 61, 62], forced=[60, tiny.TOKENS, 62])))
    healthy = bench.add(task([6], 9))
    bench.drain()
    assert [token.id for token in bench.output(forcing)] == [60, 61, 62]
    assert bench.output(healthy) == alone(task([6], 9))
