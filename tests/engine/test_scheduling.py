import numpy as np
import pytest

from tests.engine.fakes import FakePages, FakeRecurrent, FakeRows
from tests.engine.harness import Bench, alone, task
from tokenmill.cache.budget import CacheBudget
from tokenmill.engine.events import Failure
from tokenmill.engine.generation import Stopping, Task
from tokenmill.engine.sampling.sampler import Sampling

STEM = list(range(100, 200))


@pytest.fixture(params=[FakeRows, FakePages])
def kind(request):
    return request.param


def test_the_next_turn_of_a_chat_reuses_the_last(kind):
    bench = Bench(kind())
    reply = [token.id for token in bench.output(bench.run(task(STEM)))]
    assert bench.finish(bench.run(task(STEM + reply + [7, 8]))).cached_tokens == 103
    assert bench.finish(bench.run(task(STEM))).cached_tokens == 99


@pytest.mark.parametrize("prompt", [STEM, STEM[:4]])
def test_requests_that_arrive_together_compute_their_prefix_once(kind, prompt):
    bench = Bench(runner := kind(), speculation=False)
    for _ in range(4):
        bench.add(task(prompt, tokens=1))
    bench.drain()
    assert runner.tokens_run == len(prompt) + 3


def test_scopes_share_nothing(kind):
    bench = Bench(kind())
    bench.run(task(STEM), scope="one key")
    assert bench.finish(bench.run(task(STEM), scope="another")).cached_tokens == 0


def test_the_least_recently_used_prefix_is_evicted(kind):
    bench = Bench(kind(rows=8), CacheBudget(2 * 112))
    first, second, third = ([start, *STEM[1:]] for start in (5, 6, 7))
    for prompt in (first, second, first, third):
        bench.run(task(prompt))
    assert bench.finish(bench.run(task(first))).cached_tokens == 99
    assert bench.finish(bench.run(task(second))).cached_tokens <= 8


def test_a_stream_gets_a_token_in_every_step_of_a_long_prefill(kind):
    bench = Bench(kind(), speculation=False)
    stream = bench.add(task([5], tokens=50))
    long = bench.add(task(STEM * 3))
    for steps in range(1, 9):
        bench.step()
        assert len(bench.output(stream)) == steps
    assert not bench.output(long)


def test_a_short_prompt_overtakes_a_huge_one(kind):
    bench = Bench(kind())
    huge, short = bench.add(task(STEM * 3)), bench.add(task(STEM[50:70]))
    for _ in range(2):
        bench.step()
    assert bench.output(short)
    assert not bench.output(huge)


def test_two_models_take_turns_at_a_budget_that_fits_one_request(kind):
    budget = CacheBudget(130)
    busy, other = Bench(kind(), budget), Bench(kind(), budget)
    busy.add(task(STEM))
    waiting = other.add(task(STEM))
    for _ in range(30):
        busy.add(task(STEM))
        busy.step()
        other.step()
    assert other.output(waiting) == alone(task(STEM))


def test_scoring_a_prompt_holds_few_logits_at_once_and_ignores_the_cache(kind):
    bench = Bench(runner := kind(span=512))
    bench.run(task(STEM * 3))
    scored = bench.output(bench.run(task(STEM * 3, tokens=0, logprobs=1, score_prompt=True)))
    assert [token.id for token in scored] == STEM * 3
    assert [token.logprob is None for token in scored] == [True] + [False] * 299
    assert runner.most_logits == 64


@pytest.mark.parametrize("draft_kind", [FakeRows, FakePages, FakeRecurrent])
def test_a_perfect_draft_model_saves_most_steps(kind, draft_kind):
    draft = draft_kind(span=512, max_decode_span=16)
    bench = Bench(kind(max_decode_span=16), speculation=False, draft=draft)
    assert bench.output(bench.run(task(STEM, 200))) == alone(task(STEM, 200))
    assert bench.worker.totals.steps < 80


def test_text_that_never_repeats_gets_next_to_no_drafts(kind):
    bench = Bench(kind())
    bench.run(Task(STEM, Sampling(temperature=5), Stopping(290)))
    assert bench.worker.totals.draft_tokens < 10


def test_a_failed_step_fails_its_requests_and_the_next_one_is_served(kind):
    bench = Bench(runner := kind())
    sequences = [bench.add(task([start], 9)) for start in (5, 6)]
    bench.step()
    runner.run = lambda spans: 1 / 0
    bench.step()
    assert all("division by zero" in str(bench.events[sequence][-1].error) for sequence in sequences)
    assert bench.budget.available == bench.budget.capacity
    del runner.run
    assert bench.output(bench.run(task(STEM))) == alone(task(STEM))


def test_logits_that_are_not_finite_fail_only_their_own_request(kind):
    bench = Bench(runner := kind())
    honest = runner.logits
    runner.logits = lambda entry, token: honest(entry, token) * (np.nan if token == 5 else 1)
    spoiled, healthy = bench.add(task([5], 9)), bench.add(task([6], 9))
    bench.drain()
    assert isinstance(failure := bench.events[spoiled][-1], Failure)
    assert "not finite" in str(failure.error)
    assert bench.output(healthy) == alone(task([6], 9))


@pytest.mark.parametrize(("mixed_spans", "steps"), [(False, 6), (True, 1)])
def test_several_prompts_share_a_step_where_the_runner_allows_it(mixed_spans, steps):
    bench = Bench(FakePages(rows=8, span=256, mixed_spans=mixed_spans))
    for first in range(6):
        bench.add(task([first + 3, *STEM[:39]], tokens=1))
    bench.drain()
    assert bench.worker.totals.steps == steps


def test_a_cache_that_cannot_rewind_gets_no_drafts():
    bench = Bench(FakeRecurrent(max_rewind=0))
    assert bench.output(bench.run(task(STEM, 100))) == alone(task(STEM, 100))
    assert bench.worker.totals.draft_tokens == 0


def test_a_request_that_waits_past_its_deadline_fails_and_a_later_one_does_not(kind):
    bench = Bench(kind(rows=1))
    bench.add(task([5], 9))
    patient, late = bench.add(task([6])), bench.add(task([7]), deadline=0)
    bench.drain()
    assert "waited too long" in str(bench.events[late][-1].error)
    assert bench.finish(patient)
