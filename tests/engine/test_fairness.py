"""Rows, memory and prefill turns are shared among keys, then among requests, when there is contention."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.fakes import FakePages, FakeRows
from tests.engine.harness import Bench, alone, task
from tokenmill.cache.budget import CacheBudget

pytestmark = pytest.mark.parametrize("kind", [FakeRows, FakePages])


def add_many(bench, count, length=2, tokens=100, first=50, **whose):
    return [bench.add(task([first + index] * length, tokens), **whose) for index in range(count)]


def running(bench, side):
    return Counter(getattr(sequence, side) for sequence in bench.scheduler.running)


def test_a_lone_request_takes_every_row_and_gives_way_to_keys_and_then_to_requests(kind):
    bench = Bench(kind(rows=8), speculation=False)
    first = add_many(bench, 12, client="a", request="a1")
    bench.step()
    assert running(bench, "request") == {"a1": 8}
    add_many(bench, 12, client="b", request="b1")
    bench.step()
    assert running(bench, "request") == {"a1": 4, "b1": 4}
    add_many(bench, 12, client="a", request="a2")
    bench.step(50)
    assert running(bench, "request") == {"a1": 2, "a2": 2, "b1": 4}
    assert bench.scheduler.preemptions == 6
    bench.drain()
    assert [bench.output(each) for each in first] == [alone(task([50 + n] * 2, 100)) for n in range(12)]


def test_plain_requests_of_one_key_run_in_order_and_never_preempt_each_other(kind):
    bench = Bench(kind(rows=3), speculation=False)
    sequences = add_many(bench, 10, tokens=5)
    bench.drain()
    assert list(bench.events) == sequences and bench.scheduler.preemptions == 0


def test_a_key_with_a_long_queue_does_not_hold_up_another(kind):
    bench = Bench(kind(rows=4), speculation=False)
    add_many(bench, 50, client="a")
    bench.step()
    late = bench.add(task([5]), client="b")
    bench.step()
    assert bench.output(late)


@pytest.mark.parametrize("client", ["a", "b"])
@pytest.mark.parametrize("same_model", [True, False])
def test_a_request_that_fills_the_cache_gives_way_at_once(kind, client, same_model):
    budget = CacheBudget(1000)
    big = Bench(kind(rows=32, span=256), budget, speculation=False)
    other = big if same_model else Bench(kind(span=256), budget)
    choices = add_many(big, 24, length=150, tokens=30, client="a", request="big")
    big.step(8)
    assert budget.available < 250
    late = other.add(task([5] * 250), client=client)
    for _ in range(6):
        other.step()
        big.step()
    assert other.output(late) and not any(big.events[each] and big.finish(each) for each in choices)
    other.drain()
    big.drain()
    assert 0 < big.scheduler.preemptions <= 4
    assert big.output(choices[4]) == alone(task([54] * 150, 30))


def test_when_memory_runs_out_the_key_that_holds_most_gives_way_although_it_came_first(kind):
    bench = Bench(kind(rows=8), CacheBudget(400), speculation=False)
    add_many(bench, 5, client="a")
    bench.step()
    late = bench.add(task([5], 100), client="b")
    bench.step(100)
    assert bench.scheduler.preemptions and bench.finish(late)


def test_keys_take_turns_at_prefill(kind):
    bench = Bench(kind(rows=16), speculation=False)
    add_many(bench, 12, length=64, tokens=1, client="a")
    late = bench.add(task([5] * 128, 1), client="b")
    bench.step(8)
    assert bench.output(late)


def test_a_request_with_many_prompts_does_not_hold_up_the_prefill_of_another(kind):
    bench = Bench(kind(rows=16), speculation=False)
    add_many(bench, 12, length=64, tokens=1, request="many")
    late = bench.add(task([5] * 128, 1))
    bench.step(10)
    assert bench.output(late)


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_under_endless_arrivals_none_starves_and_preemptions_stay_few(kind, seed):
    rng, budget = random.Random(seed), CacheBudget(random.Random(seed).choice([150, 300, 600]))
    benches = [Bench(kind(rows=rng.choice([1, 3, 8])), budget, speculation=False) for _ in range(2)]

    def request():
        bench, whose = rng.choice(benches), {"client": rng.choice("aabc"), "request": object()}
        sizes = rng.choice([1, 1, 6]), rng.randint(1, 100), rng.randint(1, 20), rng.randint(50, 400)
        return bench, add_many(bench, *sizes, **whose)

    def done(bench, sequences):
        return all(bench.events[sequence] and bench.finish(sequence) for sequence in sequences)

    live = [request() for _ in range(6)]
    watched, finished = list(live), 0
    for _ in range(3000):
        for bench in benches:
            bench.step()
        finished += sum(len(each[1]) for each in live if done(*each))
        live = [request() if done(*each) else each for each in live]
        if all(done(*each) for each in watched):
            break
    assert all(done(*each) for each in watched)
    assert sum(bench.scheduler.preemptions for bench in benches) <= finished
