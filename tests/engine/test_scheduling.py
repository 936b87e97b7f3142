import numpy as np
import pytest

from tests import tiny
from tests.engine.harness import Bench, FakeDecoder, alone
from tokenmill.cache.budget import CacheBudget
from tokenmill.engine.events import Failure
from tokenmill.engine.generation import Reporting, Stopping, Task
from tokenmill.engine.sampling.sampler import Sampling
from tokenmill.engine.speculation.draft_model import DraftModel

STEM = list(range(100, 200))


def task(prompt, tokens=4, **reporting):
    return Task(prompt, Sampling(temperature=0), Stopping(tokens), Reporting(**reporting))


def test_the_next_turn_of_a_chat_reuses_the_last():
    bench = Bench(FakeDecoder())
    reply = [token.id for token in bench.output(bench.run(task(STEM)))]
    assert bench.finish(bench.run(task(STEM + reply + [7, 8]))).cached_tokens == 103
    assert bench.finish(bench.run(task(STEM))).cached_tokens == 99


@pytest.mark.parametrize("prompt", [STEM, STEM[:4]])
def test_requests_that_arrive_together_compute_their_prefix_once(prompt):
    bench = Bench(decoder := FakeDecoder(), speculation=False)
    for _ in range(4):
        bench.add(task(prompt, tokens=1))
    bench.drain()
    assert decoder.tokens_run == len(prompt) + 3


def test_scopes_share_nothing():
    bench = Bench(FakeDecoder())
    bench.run(task(STEM), scope="one key")
    assert bench.finish(bench.run(task(STEM), scope="another")).cached_tokens == 0


def test_the_least_recently_used_row_is_evicted():
    bench = Bench(FakeDecoder(rows=8), CacheBudget(2 * 110))
    first, second, third = ([start, *STEM[1:]] for start in (5, 6, 7))
    for prompt in (first, second, first, third):
        bench.run(task(prompt))
    assert bench.finish(bench.run(task(first))).cached_tokens == 99
    assert bench.finish(bench.run(task(second))).cached_tokens == 0


def test_a_stream_gets_a_token_in_every_step_of_a_long_prefill():
    bench = Bench(FakeDecoder(), speculation=False)
    stream = bench.add(task([5], tokens=50))
    long = bench.add(task(STEM * 3))
    for steps in range(1, 9):
        bench.step()
        assert len(bench.output(stream)) == steps
    assert not bench.output(long)


def test_a_short_prompt_overtakes_a_huge_one():
    bench = Bench(FakeDecoder())
    huge, short = bench.add(task(STEM * 3)), bench.add(task(STEM[50:70]))
    for _ in range(2):
        bench.step()
    assert bench.output(short)
    assert not bench.output(huge)


def test_two_models_take_turns_at_a_budget_that_fits_one_request():
    budget = CacheBudget(130)
    busy, other = Bench(FakeDecoder(), budget), Bench(FakeDecoder(), budget)
    busy.add(task(STEM))
    waiting = other.add(task(STEM))
    for _ in range(30):
        busy.add(task(STEM))
        busy.step()
        other.step()
    assert other.output(waiting) == alone(FakeDecoder(), task(STEM))


def test_scoring_a_prompt_holds_few_logits_at_once_and_ignores_the_cache():
    bench = Bench(decoder := FakeDecoder(span=512))
    bench.run(task(STEM * 3))
    scored = bench.output(bench.run(task(STEM * 3, tokens=0, logprobs=1, score_prompt=True)))
    assert [token.id for token in scored] == STEM * 3
    assert [token.logprob is None for token in scored] == [True] + [False] * 299
    assert decoder.most_logits == 64


def test_a_perfect_draft_model_saves_most_steps():
    drafter = DraftModel(
        FakeDecoder(max_decode_span=16), FakeDecoder(span=512, max_decode_span=16), 0.05, tiny.TOKENS
    )
    bench = Bench(drafter, speculation=False, draft=drafter)
    assert bench.output(bench.run(task(STEM, 200))) == alone(FakeDecoder(), task(STEM, 200))
    assert bench.worker.totals.steps < 80


def test_text_that_never_repeats_gets_next_to_no_guesses():
    bench = Bench(FakeDecoder())
    bench.run(Task(STEM, Sampling(temperature=5), Stopping(290)))
    assert bench.worker.totals.draft_tokens < 10


def test_a_failed_step_fails_its_requests_and_the_next_one_is_served():
    bench = Bench(decoder := FakeDecoder())
    sequences = [bench.add(task([start], 9)) for start in (5, 6)]
    bench.step()
    decoder.run = lambda spans: 1 / 0
    bench.step()
    assert all("division by zero" in str(bench.events[sequence][-1].error) for sequence in sequences)
    assert bench.budget.used == 0
    del decoder.run
    assert bench.output(bench.run(task(STEM))) == alone(FakeDecoder(), task(STEM))


def test_logits_that_are_not_finite_fail_only_their_own_request():
    bench = Bench(decoder := FakeDecoder())
    honest = decoder._logits
    decoder._logits = lambda tokens: honest(tokens) * (np.nan if tokens[0] == 5 and len(tokens) > 2 else 1)
    spoiled, healthy = bench.add(task([5], 9)), bench.add(task([6], 9))
    bench.drain()
    assert isinstance(failure := bench.events[spoiled][-1], Failure)
    assert "not finite" in str(failure.error)
    assert bench.output(healthy) == alone(FakeDecoder(), task([6], 9))
