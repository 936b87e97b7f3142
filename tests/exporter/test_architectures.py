import random
from collections import Counter

import numpy as np
import onnx
import pytest
import torch

from tests import tiny
from tokenmill.exporter.layouts import packed
from tokenmill.runtime.runner import Span
from tokenmill.store.manifest import Manifest

WINDOW = {"sliding_window": 24}
HEAD = {"head_dim": 16}
EXPERTS = {"num_experts_per_tok": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ARCHITECTURES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "hidden_size": 72, **HEAD, "intermediate_size": 100},
    "llama llama3": {"rope_scaling": {**LLAMA3, "original_max_position_embeddings": 32}, "rope_theta": 5e5},
    "llama yarn": {
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    },
    "mistral": WINDOW,
    "ministral3": HEAD,  # Its queries are scaled after they turn, and its keys are not.
    "qwen2": {**WINDOW, "use_sliding_window": True, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "gemma": HEAD,
    "gemma2": {**WINDOW, **HEAD, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24},
    "gemma3_text": {**WINDOW, **HEAD, "layer_types": ["sliding_attention", "full_attention"]},
    "phi": {},
    "phi3": WINDOW,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "gpt_bigcode": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32, "init_std": 0.2},
    "olmo2": {},
    "granite": {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "smollm3": {"no_rope_layer_interval": 2},
    "starcoder2": WINDOW,
    "stablelm": {},
    "cohere": {"logit_scale": 0.5},
    "granite_swa": {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]},  # Attention sinks.
    "mixtral": {**WINDOW, **EXPERTS, "num_local_experts": 3},
    "qwen3_moe": {**EXPERTS, "num_experts": 3, "moe_intermediate_size": 32},
}
FULLY_FUSED = {"llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi", "phi3", "gpt2"}
TOKENS = random.Random(0).choices(range(tiny.TOKENS), k=90)


def run_in_pieces(folder):
    runner = tiny.runner_of(folder)
    cuts = [(0, 50), (50, 51), (51, 55), (55, 90)]
    return np.concatenate([runner.run([Span(1, a, TOKENS[a:b], b - a)]).copy() for a, b in cuts])


def kl(expected, found):
    expected, found = (torch.tensor(logits).log_softmax(dim=-1) for logits in (expected, found))
    return (expected.exp() * (expected - found)).sum(dim=-1).mean()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_match_transformers(name, tmp_path, monkeypatch):
    traces, build = [], packed.build

    def trace_once(*arguments):
        """Both precisions are lowered from the same trace, which is most of this test's time."""
        traces[:] = traces or [build(*arguments)]
        return traces[0]

    monkeypatch.setattr(packed, "build", trace_once)
    model = tiny.make_model(name.split()[0], **ARCHITECTURES[name])
    checkpoint = tiny.save_checkpoint(tmp_path / "checkpoint", model)
    expected = tiny.logits_of(model, TOKENS)

    exact = tiny.export_here(checkpoint, tmp_path / "fp32", precision="fp32")
    assert np.abs(run_in_pieces(exact) - expected).max() < 1e-3

    rounded = tiny.export_here(checkpoint, tmp_path / "int8")
    assert kl(expected, run_in_pieces(rounded)) < 0.02
    manifest = Manifest.read(rounded)
    assert manifest.size < Manifest.read(exact).size
    assert ("past the window" in manifest.verification.parts) == ("sliding_window" in ARCHITECTURES[name])
    assert manifest.verification.repeatable
    assert Manifest.read(exact).verification.repeatable

    nodes = Counter(node.op_type for node in onnx.load(rounded / "model.onnx").graph.node)
    assert nodes["PagedAttention"] == 2
    assert not nodes.keys() & {
        "MatMul",
        "Gemm",
        "NonZero",
        "LayerNormalization",
        "SimplifiedLayerNormalization",
    }
    if name in FULLY_FUSED:
        assert nodes["Linear"] == 2 * 4 + 1
        assert not nodes.keys() & {"Transpose", "Concat", "Slice", "Split"}
        assert manifest.verification.same_on_any_cpu
