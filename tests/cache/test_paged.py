"""What the paged cache promises beyond right answers, which tests/engine/test_same_answer.py checks."""

import random

import numpy as np
import pytest

from tests import tiny
from tests.engine.fakes import FakePages, FakeRows
from tests.engine.harness import Bench, alone, lines_run, task
from tokenmill.cache.budget import CacheBudget
from tokenmill.cache.driver import Driver
from tokenmill.runtime.runner import NO_PAGE, Span


def text(seed, length):
    return random.Random(seed).choices(range(50, tiny.TOKENS), k=length)


def cached(bench, prompt):
    sequence = bench.run(task(prompt))
    assert bench.output(sequence) == alone(task(prompt))
    return bench.finish(sequence).cached_tokens


@pytest.mark.parametrize("windows", [(0,), (0, 24), (24,)])
def test_forty_conversations_on_four_rows_find_all_of_their_last_turn(windows):
    bench = Bench(FakePages(rows=4, windows=windows, page_tokens=16), speculation=False)
    chats = [text(chat, 100) for chat in range(40)]
    for turn in range(3):
        sequences = [bench.add(task(chat)) for chat in chats]
        bench.drain()
        for chat, sequence in zip(chats, sequences, strict=True):
            assert not turn or bench.finish(sequence).cached_tokens == len(chat) - 6
            chat += [token.id for token in bench.output(sequence)] + text(turn, 5)


@pytest.mark.parametrize("common", [0, 1, 7, 8, 9, 43, 99])
def test_a_hit_is_exact_to_the_token_and_copies_at_most_one_page(common):
    bench = Bench(runner := FakePages())
    for other in range(1, 6):
        bench.run(task(text(other, 30)))
    bench.run(task(text(0, 100)))
    assert cached(bench, [*text(0, common), 7, 8]) == common
    assert runner.copies == (common % 8 > 0)


def test_running_requests_hold_one_copy_of_their_prefix():
    bench = Bench(runner := FakePages(rows=4), speculation=False)
    for last in range(4):
        bench.add(task([*text(0, 160), last + 3], tokens=20))
    bench.step(8)
    table = runner.groups[0].table
    assert (table[:, :20] == table[0, :20]).all() and NO_PAGE not in table[:, :21]
    assert len(set(table[:, 20])) == 4
    assert bench.budget.capacity - bench.budget.available == (20 + 4) * 8


def test_eviction_takes_the_end_of_the_least_recent_prompt_of_any_model():
    budget = CacheBudget(28 * 8)
    one, other = Bench(FakePages(), budget), Bench(FakePages(), budget)
    one.run(task(text(0, 81), tokens=0))
    other.run(task(text(1, 81), tokens=0))
    other.run(task(text(2, 81), tokens=0))
    assert one.runner.releases == 5 and other.runner.releases == 0
    assert one.runner.resident + other.runner.resident == budget.capacity
    assert cached(one, text(0, 81)) == 48


@pytest.mark.parametrize("kind", [FakePages, FakeRows])
@pytest.mark.parametrize("capacity", [128, 190])
def test_admission_spares_the_least_recent_prefix_if_it_is_about_to_use_it(kind, capacity):
    bench = Bench(kind(), CacheBudget(capacity))
    bench.run(task(text(0, 60), tokens=0))
    bench.run(task(text(1, 50), tokens=0))
    assert cached(bench, text(0, 43) + text(2, 67)) == 43


def test_a_windowed_model_runs_a_long_text_in_a_window_of_memory():
    bench = Bench(
        runner := FakePages(context=2000, windows=(24,)), budget := CacheBudget(80), speculation=False
    )
    sequence = bench.add(job := task(text(0, 1000), tokens=300))
    bench.step(100)
    assert (runner.groups[0].table != NO_PAGE).sum() <= 4
    bench.drain()
    assert bench.output(sequence) == alone(job)
    assert bench.scheduler.preemptions == 0 and budget.available == budget.capacity


@pytest.mark.parametrize(("capacity", "hits"), [(2**20, [0, 101, 101, 101]), (520, [0, 8, 101, 101])])
def test_a_system_prompt_hits_although_it_has_left_the_window(capacity, hits):
    """With no memory to keep every page behind the window, one miss shows the cache where prompts branch."""
    bench = Bench(FakePages(windows=(0, 24)), CacheBudget(capacity))
    assert [cached(bench, text(0, 101) + text(user, 200)) for user in range(1, 5)] == hits


def test_a_turn_whose_reply_the_template_rewrote_hits_although_it_has_left_the_window():
    bench = Bench(FakePages(windows=(0, 24)), CacheBudget(440))
    bench.run(task(text(0, 100), tokens=200))
    assert cached(bench, text(0, 97) + text(1, 20)) == 97


def test_freed_pages_are_used_again_before_new_ones_and_stay_resident():
    bench = Bench(runner := FakePages(), keep=False, speculation=False)
    for seed in range(10):
        bench.run(task(text(seed, 76)))
    assert (runner.highest_page, runner.releases) == (9, 0)


@pytest.mark.parametrize("waiting", [False, True])
def test_a_step_costs_the_same_whatever_the_context_and_the_cache_hold(waiting):
    def lines(context, others):
        budget = CacheBudget(context + 32 * others + 300)
        bench = Bench(FakePages(span=256, context=9000), budget, speculation=False)
        bench.runner.append, bench.runner.copy_page = lambda span: span.tokens, lambda *pages: None
        for seed in range(others):
            bench.run(task(text(seed + 1, 24)))
        bench.add(task(text(0, context), tokens=200))
        if waiting:  # For memory, with most of its prompt cached.
            bench.add(task(text(0, context) + text(1, budget.capacity - context - 16)))
        while bench.worker.totals.generation_tokens < 4 * others + 8:
            bench.step()
        assert len(bench.scheduler.waiting) == waiting
        return lines_run(lambda: bench.step(64))

    assert lines(context=4096, others=100) < 1.05 * lines(context=256, others=1)


@pytest.mark.parametrize("kind", [FakePages, FakeRows])
def test_the_driver_goes_on_repeats_a_span_and_starts_a_row_again(kind):
    driver, tokens = Driver(kind(span=64)), text(0, 50)
    expected = driver.run([Span(0, 0, tokens, 50)])
    driver.run([Span(2, 0, text(1, 30), 0)])
    driver.run([Span(2, 0, tokens[:20], 0)])
    driver.run([Span(2, 20, text(2, 9), 0)])
    np.testing.assert_array_equal(driver.run([Span(2, 20, tokens[20:], 30)]), expected[20:])
    with pytest.raises(ValueError, match="position 19"):
        driver.run([Span(2, 19, tokens[19:], 0)])
