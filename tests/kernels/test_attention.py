from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.harness import Node, normal, normed, relative_error, same_everywhere
from tokenmill.kernels.formats import plane_of
from tokenmill.kernels.operators import PAGED_ATTENTION
from tokenmill.runtime.native.api import OrtError


class Layer:
    """Random settings, and two sequences on shuffled pages that start out full of garbage."""

    def __init__(self, seed, bits, size, length):
        self.rng = rng = np.random.default_rng(seed)
        self.kv_heads, self.size, self.length = int(rng.integers(1, 3)), size, length
        self.heads = self.kv_heads * int(rng.choice([1, 3, 7]))
        self.attributes = {
            "bits": bits,
            "heads": self.heads,
            "kv_heads": self.kv_heads,
            "head_size": size,
            "scale": 1.5 * size**-0.5,
            "first_word": 128,
            "window": int(rng.choice([0, 0, 1, 24, 530])),
            "softcap": float(rng.choice([0, 0, 3])),
            "epsilon": 1e-6,
            "key_column": self.heads * size,
            "value_column": (self.heads + self.kv_heads) * size,
        }
        angles = rng.uniform(0, 7, (length, size // int(rng.choice([2, 4])))).astype(np.float32)
        options = [
            {"cosines": np.cos(angles), "sines": np.sin(angles)},
            {"query_gain": normal(rng, size) / 4 + 1, "key_gain": normal(rng, size) / 4 + 1},
            {"sinks": normal(rng, self.heads) * 3},
        ]
        self.extras = {name: v for option in options if rng.random() < 0.6 for name, v in option.items()}
        self.vectors = normal(rng, 2, length, self.heads + 2 * self.kv_heads, size)
        self.vectors[:, :, -self.kv_heads :] *= np.exp(normal(rng, 2, length, 1, 1) / 2)

    def feed(self):
        pages, plane = -(-self.length // 64), plane_of(self.size, self.attributes["bits"])
        cache = self.rng.integers(-(2**31), 2**31, (2 * pages, 128 + self.kv_heads * plane.words), np.int32)
        table = self.rng.permutation(2 * pages).astype(np.int32).reshape(2, pages)
        return {"table": table, "cache": cache, **self.extras}

    def step(self, node, feed, spans, /, **changes):
        packed = np.concatenate([self.vectors[row, start : start + count] for row, start, count in spans])
        packed = packed.reshape(len(packed), -1)
        inputs = dict.fromkeys(("queries", "keys", "values"), packed) | {"spans": np.int32(spans)}
        return node.run((len(packed), self.heads * self.size), **inputs | feed | changes)

    def node(self, machine=(None, 1)):
        return Node(PAGED_ATTENTION, [*PAGED_ATTENTION.required, *self.extras], machine, **self.attributes)

    def run(self, machine):
        """Each call cuts the sequences into other steps."""
        node, feed, found = self.node(machine), self.feed(), [[], []]
        ends = [self.rng.integers(1, self.length + 1, 3) for _ in range(2)]
        cuts = [[0, *np.sort([*end, *(end + 1).clip(0, self.length)]), self.length] for end in ends]
        for pieces in zip(*map(pairwise, cuts), strict=True):
            if spans := [(row, start, end - start) for row, (start, end) in enumerate(pieces) if end > start]:
                y = self.step(node, feed, spans)
                for (row, _, _), part in zip(spans, np.split(y, [spans[0][2]]), strict=False):
                    found[row].append(part)
        return np.stack([np.concatenate(parts) for parts in found])

    def expected(self):
        given, extras = self.attributes, self.extras
        q, k, v = np.split(self.vectors.swapaxes(1, 2), [self.heads, self.heads + self.kv_heads], axis=1)
        q, k = (self._turned(x, extras.get(gain)) for x, gain in ((q, "query_gain"), (k, "key_gain")))
        k, v = (x.repeat(self.heads // self.kv_heads, axis=1) for x in (k, v))
        scores = q @ k.swapaxes(2, 3) * given["scale"]
        scores = np.tanh(scores / given["softcap"]) * given["softcap"] if given["softcap"] else scores
        distance = np.arange(self.length)[:, None] - np.arange(self.length)
        weights = np.exp(scores) * ((distance >= 0) & (distance < (given["window"] or self.length)))
        sinks = np.exp(extras["sinks"])[:, None, None] if "sinks" in extras else 0
        return (
            (weights @ v / (weights.sum(axis=3, keepdims=True) + sinks))
            .swapaxes(1, 2)
            .reshape(2, self.length, -1)
        )

    def _turned(self, x, gain):
        x = normed(x, gain is not None, 1e-6, gain)
        if "cosines" not in self.extras:
            return x
        cosines, sines = self.extras["cosines"], self.extras["sines"]
        a, b, rest = np.split(x, [cosines.shape[1], 2 * cosines.shape[1]], axis=-1)
        return np.concatenate([a * cosines - b * sines, b * cosines + a * sines, rest], axis=-1)


def check(layer):
    error = relative_error(same_everywhere(layer.run), layer.expected())
    assert error < {8: 0.08, 16: 0.003, 32: 1e-5}[layer.attributes["bits"]]


@settings(max_examples=45)
@given(
    st.integers(0, 2**32),
    st.sampled_from([8, 16, 32]),
    st.sampled_from([12, 64, 80, 128]),
    st.integers(1, 140),
)
def test_any_steps_on_any_cpu_give_the_same_bits_and_match_numpy(seed, bits, size, length):
    check(Layer(seed, bits, size, length))


@pytest.mark.parametrize(("seed", "bits"), list(enumerate([8, 8, 8, 8, 16, 32])))
def test_over_several_segments(seed, bits):
    check(Layer(seed, bits, 64, 1100))


def test_pages_behind_the_window_are_not_needed():
    layer = Layer(0, 8, 64, 200)
    layer.attributes["window"] = 72
    node, feed = layer.node(), layer.feed()
    expected = layer.step(node, feed, [(0, 0, 200)])[-1:]
    feed["table"][0, :2] = -1
    assert layer.step(node, feed, [(0, 199, 1)]).tobytes() == expected.tobytes()
    with pytest.raises(OrtError, match="page id"):
        layer.step(node, feed, [(0, 198, 1)])


def test_bad_inputs_are_errors_that_leave_the_cache_alone():
    layer = next(layer for seed in range(99) if len((layer := Layer(seed, 8, 64, 100)).extras) == 5)
    node, feed = layer.node(), layer.feed()
    before = feed["cache"].copy()
    mistakes = [
        {"spans": np.int32([span])} for span in ([2, 0, 9], [-1, 0, 9], [0, -1, 9], [0, 92, 9], [0, 0, 8])
    ]
    mistakes += [{"spans": np.int32([[0, 0, 10], [1, 0, -1]])}, {"spans": np.int32([0, 0])}]
    mistakes += [{"table": feed["table"] + 4}, {"table": feed["table"].ravel()}, {"cache": before[:, :-1]}]
    mistakes += [{name: value[:-1]} for name, value in layer.extras.items()]
    mistakes += [{name: np.ones((9, 63), np.float32)} for name in ("keys", "values")]
    for mistake in mistakes:
        with pytest.raises(OrtError, match=r"span|page|fit"):
            layer.step(node, feed, [(0, 0, 9)], **mistake)
    assert (feed["cache"] == before).all()
