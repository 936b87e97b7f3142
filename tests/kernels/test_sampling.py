import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.kernels.sampling import Candidates, best

SEEDS, SIZES = st.integers(0, 2**32), st.sampled_from([1, 2, 63, 64, 65, 700, 5000])


def logits_of(seed, size):
    """With ties, and forbidden tokens."""
    rng = np.random.default_rng(seed)
    logits = np.round(rng.standard_normal(size, np.float32) * rng.choice([0.01, 3, 50]), 2).astype(np.float32)
    logits[rng.random(size) < rng.choice([0, 0.5, 0.99])] = -np.inf
    logits[rng.integers(size)] = -1
    return logits


@given(SEEDS, SIZES, st.sampled_from([np.nan, np.inf]))
def test_best_is_argmax_unless_a_logit_is_spoiled(seed, size, spoiled):
    logits = logits_of(seed, size)
    assert best(logits) == logits.argmax()
    logits[seed % size] = spoiled
    assert best(logits) == best(np.full(size, -np.inf, np.float32)) == -1


@given(SEEDS, SIZES, st.sampled_from([1, 2, 40, 100, 699]))
def test_top_k_keeps_ties_and_no_forbidden_token(seed, size, k):
    logits = logits_of(seed, size + k)
    expected = np.flatnonzero((logits >= np.sort(logits)[-k]) & np.isfinite(logits))
    assert Candidates(logits, k).ids.tolist() == expected.tolist()


@given(SEEDS, SIZES, st.floats(0, 1, exclude_max=True))
def test_a_draw_inverts_the_running_total(seed, size, point):
    logits = logits_of(seed, size)
    found = Candidates(logits)
    whole = found.weigh(float(logits.max()), 0.8)
    weights = np.exp((logits.astype(np.float64) - logits.max()) / 0.8)
    np.testing.assert_allclose([*found.weights, whole], [*weights, weights.sum()], rtol=1e-4, atol=1e-30)
    token, running = found.draw(point), weights.cumsum() / weights.sum()
    assert weights[token] > 0
    assert running[token] - weights[token] / weights.sum() - 1e-5 <= point <= running[token] + 1e-5
