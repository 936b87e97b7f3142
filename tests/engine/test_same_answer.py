"""Any schedule gives the tokens and the logprob bits that a run alone gives."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny
from tests.engine.harness import Bench, FakeDecoder, alone, tokenizer
from tokenmill.cache.budget import CacheBudget
from tokenmill.engine.generation import Reporting, Stopping, Task
from tokenmill.engine.grammars.grammar import Constraint, Grammar
from tokenmill.engine.sampling.sampler import Sampling
from tokenmill.engine.speculation.draft_model import DraftModel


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


def check_random_schedule(rng, decoder, draft, solo, longest):
    tasks = random_tasks(rng, rng.randint(3, 10), longest)
    drafter = DraftModel(decoder, draft, 0.01, tiny.TOKENS) if rng.random() < 0.4 else None
    limits = (drafter or decoder).limits
    rows_that_fit = rng.choice([1, 2, 3, 50])
    tight = rows_that_fit * limits.row_bytes(rng.randint(longest // 2, longest))
    budget = CacheBudget(max(limits.row_bytes(longest + 45), tight))
    chunk = rng.choice([1, 7, 33, 256])
    bench = Bench(
        drafter or decoder, budget, max(chunk, longest // 40), rng.random() < 0.8, rng.random() < 0.8, drafter
    )
    sequences, cancelled = [], set()
    for task in tasks:
        sequences.append(bench.add(task, scope=rng.choice([None, None, "other"])))
        for _ in range(rng.choice([0, 0, 1, 5, 30])):
            bench.step()
        if rng.random() < 0.15:
            cancelled.add(victim := rng.choice(sequences))
            bench.worker.cancel(victim)
    bench.drain()

    for sequence, task in zip(sequences, tasks, strict=True):
        found, expected = bench.output(sequence), alone(solo, task)
        assert found == (expected[: len(found)] if sequence in cancelled else expected)
    assert budget.used == budget.evictable
    bench.scheduler.rows.evict_all()
    assert (budget.used, budget.idle, budget.starved) == (0, {}, {})
    return bench


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.sampled_from([(1, 3, 0), (1, 1, 1), (2, 8, 1), (3, 32, 4), (8, 64, 16)]))
def test_on_decoders_with_tight_limits(seed, limits):
    decoder, draft = FakeDecoder(*limits), FakeDecoder(limits[0], 512, 16)
    check_random_schedule(random.Random(seed), decoder, draft, FakeDecoder(), longest=60)
    assert not any(decoder.rows + draft.rows)


@pytest.mark.parametrize(("schedules", "longest"), [(40, 70), (6, 1100)])
def test_on_the_real_graph(exported, schedules, longest):
    decoder, draft, solo = (tiny.decoder_of(exported()) for _ in range(3))
    benches = [
        check_random_schedule(random.Random(seed), decoder, draft, solo, longest) for seed in range(schedules)
    ]
    totals = [bench.worker.totals for bench in benches]
    assert sum(total.cached_tokens for total in totals) > 0
    assert 0 < sum(total.accepted_tokens for total in totals) < sum(total.draft_tokens for total in totals)
    assert longest > 1000 or sum(bench.scheduler.preemptions for bench in benches) > 0
