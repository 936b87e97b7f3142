from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.engine.sampling.logprobs import Distribution
from tokenmill.engine.sampling.sampler import Sampler, Sampling, candidates
from tokenmill.engine.speculation.ngram import NgramProposer


def random_logits(seed, size=3000):
    return 3 * np.random.default_rng(seed).standard_normal(size, np.float32)


@given(
    st.integers(0, 1000),
    st.sampled_from([0.01, 0.7, 1.0, 3.0]),
    st.sampled_from([0, 1, 40, 700, 5000]),
    st.sampled_from([0.0, 0.3, 0.9, 1.0]),
    st.sampled_from([0.0, 0.05]),
)
def test_probabilities_equal_those_of_transformers(seed, temperature, top_k, top_p, min_p):
    logits = random_logits(seed)
    processors = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    expected = transformers.LogitsProcessorList(processors)(
        None, torch.tensor(logits[None]).double()
    ).softmax(-1)
    options = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    kept = candidates(logits, float(logits.max()), options)
    found = np.zeros_like(logits)
    found[kept.ids] = kept.weights / kept.weights.sum()
    np.testing.assert_allclose(found, expected[0], atol=1e-5)


def test_draws_follow_the_probabilities_and_never_a_forbidden_token():
    logits = np.full(3000, -np.inf, np.float32)
    chances = {3: 0.1, 600: 0.2, 1700: 0.3, 2999: 0.4}
    logits[list(chances)] = np.log(list(chances.values()))
    sampler = Sampler(Sampling(seed=1), [0])
    counts = Counter(sampler.sample(logits.copy()) for _ in range(8000))
    assert {token: count / 8000 for token, count in counts.items()} == pytest.approx(chances, abs=0.02)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"repetition_penalty": 2}, [1, 2, 0, 0]),
        ({"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ({"frequency_penalty": 0.8}, [0, 1, 0, 2]),
        ({"logit_bias": {2: 5}}, [2, 2, 2, 2]),
    ],
)
def test_each_position_is_penalised_by_its_own_history(options, expected):
    sampler = Sampler(Sampling(temperature=0, **options), prompt=[0])
    assert [sampler.sample(np.array([4, 3.25, 2.46], np.float32)) for _ in expected] == expected


def test_logprobs_are_the_log_softmax():
    logits = random_logits(0)
    expected = torch.tensor(logits).log_softmax(-1)
    token = Distribution(logits, vocabulary=2900).score(7, "", alternatives=5)
    assert token.logprob == pytest.approx(expected[7].item(), abs=1e-5)
    assert [candidate.id for candidate in token.top] == expected[:2900].topk(5).indices.tolist()


@given(st.lists(st.integers(0, 200_000), min_size=1, max_size=9, unique=True), st.integers(0, 8))
def test_an_ngram_draft_continues_a_cycle_past_the_end_of_the_text(cycle, extra):
    text = cycle * 40
    known = 3 * len(cycle) + extra
    assert NgramProposer(text[: known - 1]).propose(text[:known], 12, threshold=0) == text[known : known + 12]
