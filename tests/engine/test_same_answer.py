"""Any schedule gives the tokens and the logprob bits that a run alone gives."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.engine.fakes import FakePages, FakeRecurrent, FakeRows
from tests.engine.harness import Bench, alone, cache_for, tokenizer
from tokenmill.cache.budget import CacheBudget
from tokenmill.engine.generation import Reporting, Stopping, Task
from tokenmill.engine.grammars.constraint import Constraint
from tokenmill.engine.grammars.grammar import Grammar
from tokenmill.engine.sampling.sampler import Sampling


def random_tasks(rng, count, longest):
    stems = [rng.choices(range(40, 48), k=longest) for _ in range(2)]
    grammar = Grammar.compile(Constraint("", "regex", "(the window of [a-z]{2} ){3}"), tokenizer().byte_level)
    tasks = []
    for _ in range(count):
        prompt = rng.choice(stems)[: rng.randint(1, longest)] + rng.choices(
            range(3, 300), k=rng.choice([0, 0, 5])
        )
        sampling = Sampling(
            seed=rng.getrandbits(64),
            temperature=rng.choice([0, 0, 0.1, 0.8]),
            top_k=rng.choice([0, 20]),
            top_p=rng.choice([1, 0.9]),
            repetition_penalty=rng.choice([1, 1, 1.02]),
            frequency_penalty=rng.choice([0, 0, 0.01]),
        )
        constrained = rng.random() < 0.15
        strings = () if constrained else rng.choice([(), ("KLG", "e t")])
        reporting = Reporting(logprobs=2, score_prompt=rng.random() < 0.15)
        stopping = Stopping(rng.randint(0, 40), 0, frozenset({2}), strings)
        repeated = tasks and rng.random() < 0.2
        tasks.append(
            rng.choice(tasks)
            if repeated
            else Task(prompt, sampling, stopping, reporting, grammar if constrained else None)
        )
    return tasks


def check_random_schedule(rng, runner, draft, solo, longest):
    tasks = random_tasks(rng, rng.randint(3, 10), longest)
    draft = draft if rng.random() < 0.4 else None
    sizes = [cache_for(each, CacheBudget(0)).bytes_for for each in (runner, draft) if each]
    length = rng.randint(longest // 2, longest)
    tight = rng.choice([1, 2, 3, 50]) * sum(size(length) for size in sizes)
    budget = CacheBudget(max(sum(size(longest + 45) for size in sizes), tight))
    chunk = max(rng.choice([1, 7, 33, 256]), longest // 40)
    bench = Bench(runner, budget, chunk, rng.random() < 0.8, rng.random() < 0.8, draft)
    sequences, cancelled = [], set()
    for task in tasks:
        client = rng.choice([None, None, "other"])
        sequences.append(bench.add(task, scope=client, client=client, request=(client, rng.randrange(3))))
        for _ in range(rng.choice([0, 0, 1, 5, 30])):
            bench.step()
            held = sum(sequence.held_bytes for sequence in bench.scheduler.running)
            assert draft or held == budget.capacity - budget.available
            assert getattr(runner, "resident", 0) <= budget.used
        if rng.random() < 0.15:
            cancelled.add(victim := rng.choice(sequences))
            bench.worker.cancel(victim)
    bench.drain()

    for sequence, task in zip(sequences, tasks, strict=True):
        found, expected = bench.output(sequence), alone(task, solo)
        assert found == (expected[: len(found)] if sequence in cancelled else expected)
    assert not draft or bench.worker._speculator._draft_model, "The draft model failed."
    assert budget.available == budget.capacity
    bench.worker.clear_cache()
    assert (budget.used, budget.reserved, budget.idle(), budget.claims, budget.holders) == (0, 0, [], {}, {})
    return bench


def random_pages(rng, *limits):
    windows = rng.choice([(0,), (0,), (0, 5), (12,), (2, 0, 17)])
    return FakePages(
        *limits, page_tokens=rng.choice([1, 4, 8, 64]), windows=windows, mixed_spans=rng.random() < 0.8
    )


KINDS = {
    "rows": lambda rng, *limits: FakeRows(*limits),
    "pages": random_pages,
    "recurrent": lambda rng, *limits: FakeRecurrent(*limits, max_rewind=rng.choice([0, 3])),
}
LIMITS = [(1, 3, 1), (1, 1, 1), (2, 8, 1), (3, 32, 4), (8, 64, 16)]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=120)
@given(st.integers(0, 2**32), st.sampled_from(LIMITS), st.sampled_from(list(KINDS)))
def test_on_each_kind_of_cache_with_tight_limits(kind, seed, limits, draft_kind):
    rng = random.Random(seed)
    runner, draft = KINDS[kind](rng, *limits), KINDS[draft_kind](rng, limits[0], 32, 16)
    check_random_schedule(rng, runner, draft, FakeRows(), longest=60)
    assert runner.resident == draft.resident == 0


@pytest.mark.parametrize(("schedules", "longest"), [(40, 70), (6, 1100)])
def test_on_the_real_graph(exported, schedules, longest):
    runner, draft, solo = (tiny.open_folder(exported()) for _ in range(3))
    benches = [
        check_random_schedule(random.Random(seed), runner, draft, solo, longest) for seed in range(schedules)
    ]
    totals = [bench.worker.totals for bench in benches]
    assert sum(total.cached_tokens for total in totals) > 0
    assert 0 < sum(total.accepted_tokens for total in totals) < sum(total.draft_tokens for total in totals)
    assert longest > 1000 or sum(bench.scheduler.preemptions for bench in benches) > 0
