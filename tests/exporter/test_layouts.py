import numpy as np
import onnx
import pytest
import torch
import transformers

from tests import tiny
from tests.exporter.test_architectures import ARCHITECTURES, TOKENS, kl, run_in_pieces
from tokenmill.runtime.runner import Span
from tokenmill.runtime.session import open_session

CASES = [
    ("dynamic", "gemma2", "fp32", 23),
    ("dynamic", "gpt2", "fp16", None),
    ("dynamic", "mixtral", "fp32", None),
    ("static", "mistral", "fp32", 20),
    ("static", "gpt2", "fp16", None),
    ("blocks", "gemma3_text", "fp32", 15),
    ("blocks", "gpt2", "fp16", 15),
    ("packed", "qwen2", "fp16", None),
]


@pytest.mark.parametrize(("layout", "kind", "precision", "opset"), CASES)
def test_layout_matches_transformers(layout, kind, precision, opset, tmp_path):
    model = tiny.make_model(kind, **ARCHITECTURES[kind])
    checkpoint = tiny.save_checkpoint(tmp_path / "checkpoint", model)
    folder = tiny.export_here(checkpoint, tmp_path / "out", layout=layout, precision=precision, opset=opset)
    expected, found = tiny.logits_of(model, TOKENS), run_in_pieces(folder)
    assert np.abs(found - expected).max() < 1e-3 if precision == "fp32" else kl(expected, found) < 1e-3

    for path in folder.glob("*.onnx") if layout != "packed" else ():
        onnx.checker.check_model(path, full_check=True)
        graph = onnx.load(path)
        assert {(entry.domain, entry.version) for entry in graph.opset_import} == {("", opset or 18)}
        sizes = [size for value in graph.graph.input for size in value.type.tensor_type.shape.dim]
        assert all(size.dim_value for size in sizes) == (layout == "blocks")


@pytest.mark.parametrize("layout", ["dynamic", "static", "blocks"])
def test_rows_of_different_lengths_share_a_step_and_a_prefix(layout, exported, model):
    runner, expected = (
        tiny.open_folder(exported(precision="fp32", layout=layout)),
        tiny.logits_of(model, TOKENS),
    )
    runner.run([Span(3, 0, TOKENS[:40], 0)])
    runner.run([Span(0, 0, [9] * 30, 0)])
    runner.truncate(0, 0)
    runner.copy(3, 0, 0, 7)
    runner.copy(3, 1, 0, 22)
    for step in range(2):
        places = {3: 40 + step, 0: 7 + step, 1: 22 + step}
        found = runner.run([Span(row, at, [TOKENS[at]], 1) for row, at in places.items()])
        assert np.abs(found - expected[list(places.values())]).max() < 1e-3


def test_the_dynamic_layout_is_found_to_take_left_padding(exported):
    assert tiny.open_folder(exported(precision="fp32", layout="dynamic")).batching == "left"


@pytest.mark.parametrize(
    ("penalty", "temperature", "top_p"), [(1.0, 1.0, 1.0), (1.7, 0.6, 0.8), (0.5, 2.0, 0.01)]
)
def test_the_sampling_head_matches_transformers_processors(exported, penalty, temperature, top_p):
    head = open_session(exported(precision="fp32", layout="blocks") / "lm_head.onnx")
    rng = np.random.default_rng(0)
    inputs = {
        "hidden_states": rng.standard_normal((1, 5, 64), np.float32),
        "seen_tokens": rng.integers(0, tiny.TOKENS, (5, 256)),
        **{
            name: np.array([value], np.float32)
            for name, value in {
                "repetition_penalty": penalty,
                "temperature": temperature,
                "top_p": top_p,
            }.items()
        },
    }
    logits, candidates, probabilities = head.run(None, inputs)

    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TopKLogitsWarper(50),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopPLogitsWarper(top_p, min_tokens_to_keep=5),
        ]
    )
    expected = processors(torch.tensor(inputs["seen_tokens"]), torch.tensor(logits[0])).softmax(dim=-1)
    found = torch.zeros_like(expected).scatter(1, torch.tensor(candidates), torch.tensor(probabilities))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
