import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.harness import Node, normal, normed, relative_error, same_everywhere
from tokenmill.errors import ModelFolderError
from tokenmill.exporter.quantize.panels import in_panel_order, to_panels
from tokenmill.exporter.quantize.rotation import rotate
from tokenmill.kernels.formats import INT4_LEVELS
from tokenmill.kernels.operators import EMBEDDING, LINEAR, NORM
from tokenmill.runtime.native.api import OrtError

SEEDS = st.integers(0, 2**32)
WIDTHS = st.sampled_from([3, 64, 72, 128, 200, 576, 1100])
ACTIVATIONS = [
    lambda y: y,
    lambda y: y * (1 + np.tanh(y / 2)) / 2,
    lambda y: y * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))) / 2,
]


def stored(weights, bits, gated=False):
    panels = [to_panels(in_panel_order(torch.tensor(weight), gated), bits) for weight in weights]
    fields = {"panels": "words", "scales": "scales", "offsets": "offsets"}
    return {name: np.stack([getattr(p, field).numpy() for p in panels]) for name, field in fields.items()}


def representable(rng, bits, shape):
    """Weights that lose nothing in 4 bits, so that the test sees the kernel's error alone."""
    if bits != 4:
        return normal(rng, *shape) / shape[-1] ** 0.5
    codes = np.searchsorted(np.convolve(INT4_LEVELS, [0.5, 0.5], "valid"), normal(rng, *shape) * 46.4)
    return rotate(torch.tensor(np.float32(INT4_LEVELS)[codes])).numpy() / 46.4 / shape[-1] ** 0.5


@settings(max_examples=120)
@given(
    SEEDS,
    st.sampled_from([4, 8, 32]),
    WIDTHS,
    st.integers(1, 200),
    st.sampled_from([1, 2, 3, 4, 5, 6, 8, 17, 61]),
)
def test_linear_matches_numpy(seed, bits, width, outputs, tokens):
    rng = np.random.default_rng(seed)
    norm, activation, gated, routed = (int(rng.integers(n)) for n in (3, 3, 2, 2))
    width = width + -width % 64 if bits == 4 else width
    weights = representable(rng, bits, (3 if routed else 1, outputs * (1 + gated), width))
    leading = (tokens, 2) if routed else (1, tokens)
    x = normal(rng, *((tokens, 1) if routed and rng.random() < 0.5 else leading), width) * 3 + 1
    extras = {
        "gain": normal(rng, width),
        "shift": normal(rng, width),
        "residual": normal(rng, *leading, outputs),
        "positions": rng.integers(0, 3, tokens),
        "bias": normal(rng, *weights.shape[:2]),
    }
    extras = {name: value for name, value in extras.items() if rng.random() < 0.5}
    experts = rng.integers(0, 3, leading) if routed else np.zeros(leading, np.int64)

    inputs = normed(x, norm, 1e-5, extras.get("gain"), extras.get("shift"))
    y = (weights[experts] @ inputs[..., None])[..., 0] + extras.get("bias", np.zeros((3, 1)))[experts]
    expected = ACTIVATIONS[activation](y[..., :outputs]) * (y[..., outputs:] if gated else 1)

    feed = {"x": x, **stored(weights, bits, gated), **extras} | ({"experts": experts} if routed else {})
    if "bias" in feed:
        feed["bias"] = np.stack([in_panel_order(torch.tensor(bias), gated) for bias in extras["bias"]])
    attributes = {
        "bits": bits,
        "output_size": outputs,
        "norm": norm,
        "activation": activation,
        "gated": gated,
    }
    found = same_everywhere(
        lambda machine: Node(LINEAR, feed, machine, epsilon=1e-5, **attributes).run(expected.shape, **feed)
    )
    # Rounding errs in proportion to the size of the inputs, whatever the size of one output.
    size = np.sqrt((inputs**2).mean(axis=-1, keepdims=True)) * (1 + gated * np.abs(y).max())
    error = np.abs(found - extras.get("residual", 0) - expected) / (size + 0.1)
    assert error.max() < {4: 0.35, 8: 0.06, 32: 1e-5}[bits]
    assert error.mean() < {4: 0.06, 8: 0.02, 32: 1e-6}[bits]


@pytest.mark.parametrize("bits", [4, 8])
def test_position_0_is_as_good_as_its_weights_and_no_token_changes_another(bits):
    rng = np.random.default_rng(0)
    feed = {"x": normal(rng, 9, 256), **stored(normal(rng, 1, 64, 256), bits), "positions": np.arange(9)}
    cells = feed["panels"][0, 0].T.copy().view(np.int8).reshape(64, -1, 4)
    if bits == 4:
        cells = np.int8(INT4_LEVELS)[np.concatenate([cells & 15, cells >> 4 & 15], axis=2)]
    exact = rotate(torch.tensor(feed["x"])).numpy() @ (cells.reshape(64, 256) * feed["scales"].T).T
    node = Node(LINEAR, feed, bits=bits, output_size=64)
    found = node.run((9, 64), **feed)
    assert relative_error(found[:1], exact[:1]) < 1e-4 < relative_error(found[1:], exact[1:]) < 0.012

    feed["x"][3, 7] = np.nan
    spoiled = node.run((9, 64), **feed)
    assert np.isnan(spoiled[3]).all()
    assert np.delete(spoiled, 3, 0).tobytes() == np.delete(found, 3, 0).tobytes()


@settings(max_examples=20)
@given(SEEDS, WIDTHS, st.integers(0, 40), st.sampled_from([1, 2]))
def test_norm_matches_numpy(seed, width, tokens, kind):
    rng = np.random.default_rng(seed)
    x, residual = normal(rng, 2, 1, tokens, width) + 2
    feed = {"x": x, "gain": normal(rng, width), "shift": normal(rng, width), "residual": residual}
    found = same_everywhere(
        lambda machine: Node(NORM, feed, machine, norm=kind, epsilon=0.01).run(x.shape, **feed)
    )
    np.testing.assert_allclose(
        found, normed(x, kind, 0.01, feed["gain"], feed["shift"]) + residual, atol=2e-5
    )


@settings(max_examples=20)
@given(SEEDS, WIDTHS, st.sampled_from([8, 32]))
def test_embedding_gives_a_matrix_back(seed, width, bits):
    rng = np.random.default_rng(seed)
    weight, ids = normal(rng, 150, width), rng.integers(0, 150, (1, 7))
    feed = {"ids": ids, **stored([weight], bits)}
    del feed["offsets"]
    run = lambda machine: Node(EMBEDDING, feed, machine, bits=bits, width=width).run((1, 7, width), **feed)  # noqa: E731
    assert relative_error(same_everywhere(run), weight[ids]) <= (0.02 if bits == 8 else 0)
    for id in (-1, 192):
        ids[0, 3] = id
        with pytest.raises(OrtError, match="token id"):
            run((None, 1))


@pytest.mark.parametrize("name", LINEAR.inputs)
def test_an_input_of_the_wrong_size_is_an_error(name):
    rng = np.random.default_rng(0)
    feed = {"x": normal(rng, 4, 128), **stored(normal(rng, 2, 64, 128), 8), "bias": normal(rng, 2, 64)}
    feed |= {"gain": normal(rng, 128), "shift": normal(rng, 128), "residual": normal(rng, 4, 2, 64)}
    feed |= {"positions": np.arange(4), "experts": np.ones((4, 2), np.int64)}
    node = Node(LINEAR, feed, bits=8, output_size=64, norm=1)
    assert np.isfinite(node.run((4, 2, 64), **feed)).all()
    with pytest.raises(OrtError, match="not fit"):
        node.run((4, 2, 64), **feed | {name: feed[name][:-1]})
    with pytest.raises(OrtError, match="expert that does not exist"):
        node.run((4, 2, 64), **feed | {"experts": feed["experts"] * 2})


@pytest.mark.parametrize(
    "attributes", [{"bits": 8}, {"bits": 7, "output_size": 1}, {"bits": 8, "output_size": -64}]
)
def test_a_node_with_bad_attributes_does_not_load(attributes):
    with pytest.raises(ModelFolderError, match="missing or out of range"):
        Node(LINEAR, LINEAR.required, **attributes)
