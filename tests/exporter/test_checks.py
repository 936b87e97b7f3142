"""The check catches wrong graphs, and unsafe checkpoints are refused."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import peft
import pytest
import torch

from tests import tiny
from tests.exporter.test_architectures import ARCHITECTURES, TOKENS, kl, run_in_pieces
from tokenmill.errors import CheckpointError, ExportError, InvalidRequestError
from tokenmill.exporter.layouts import packed
from tokenmill.exporter.load.config import set_nested
from tokenmill.exporter.trace import forward as trace
from tokenmill.store.manifest import Manifest
from tokenmill.store.spec import own_spec


def changed_copy(checkpoint, tmp_path, file="config.json", **changes):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("fault", "precision"), [("position", "fp32"), ("window", "fp32"), ("scale", "fp32"), ("window", "int8")]
)
def test_a_wrong_graph_fails_the_check(fault, precision, tmp_path, monkeypatch):
    checkpoint = tiny.save_checkpoint(tmp_path / "in", tiny.make_model("mistral", sliding_window=24))
    attend, tabulate = packed._Step.attend, trace._tabulate
    if fault == "position":

        def last_position_wrong(rotary, context):
            look_up = tabulate(rotary, context)
            return lambda x, position_ids: look_up(x, position_ids.clamp_max(context - 2))

        monkeypatch.setattr(trace, "_tabulate", last_position_wrong)
    else:
        change = {"window": 25} if fault == "window" else {"scale": 0.251}
        monkeypatch.setattr(
            packed._Step, "attend", lambda self, layer: attend(self, replace(layer, **change))
        )
    with pytest.raises(ExportError, match="does not match transformers"):
        tiny.export_here(checkpoint, tmp_path / "out", precision=precision)
    assert not (tmp_path / "out/tokenmill.json").exists()


def test_the_context_is_capped_where_longrope_switches(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = tiny.make_model("phi3", rope_parameters=rope, original_max_position_embeddings=100)
    folder = tiny.export_here(
        tiny.save_checkpoint(tmp_path / "in", model), tmp_path / "out", precision="fp32"
    )
    assert Manifest.read(folder).shape.context == 100


def test_the_cache_has_16_bits_only_where_8_would_hurt(exported, tmp_path):
    model = tiny.make_model("qwen2", max_position_embeddings=2**17)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data[7::16] = 150  # As in Qwen2.5, on a pair that hardly turns.
    folder = tiny.export_here(tiny.save_checkpoint(tmp_path / "checkpoint", model), tmp_path / "out")
    manifest = Manifest.read(folder)
    assert (manifest.shape.layers[0].cache_type, manifest.verification.repeatable) == ("int16", True)
    assert manifest.verification.parts["long context"].positions == 256
    assert kl(tiny.logits_of(model, TOKENS), run_in_pieces(folder)) < 0.02
    assert Manifest.read(exported()).shape.layers[0].cache_type == "int8"


def test_a_softcap_is_checked_in_a_long_context_too(tmp_path):
    model = tiny.make_model("gemma2", **ARCHITECTURES["gemma2"], max_position_embeddings=1200)
    folder = tiny.export_here(tiny.save_checkpoint(tmp_path / "checkpoint", model), tmp_path / "out")
    assert Manifest.read(folder).verification.parts["long context"].mean_kl < 0.005


def test_a_fault_that_shows_only_in_a_long_context_fails_the_check(checkpoint, tmp_path, monkeypatch):
    attend = packed._Step.attend
    monkeypatch.setattr(packed._Step, "attend", lambda self, layer: attend(self, replace(layer, window=1400)))
    with pytest.raises(ExportError, match="does not match transformers"):
        tiny.export_here(checkpoint, tmp_path / "out")


def test_int4_is_smaller_and_passes_its_gate(tmp_path):
    model = tiny.make_model(
        tie_word_embeddings=True,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=3,
        initializer_range=0.07,
    )
    checkpoint = tiny.save_checkpoint(tmp_path / "in", model)
    small, usual = (
        tiny.export_here(checkpoint, tmp_path / name, precision=name) for name in ("int4", "int8")
    )
    assert kl(tiny.logits_of(model, TOKENS), run_in_pieces(small)) < 0.05
    assert Manifest.read(small).verification.same_on_any_cpu
    assert Manifest.read(small).size < 0.6 * Manifest.read(usual).size


def test_a_sharded_bf16_trainer_checkpoint_with_tied_embeddings(tmp_path):
    model = tiny.make_model(tie_word_embeddings=True).bfloat16()
    checkpoint = tiny.save_checkpoint(tmp_path / "in", model, max_shard_size="60KB")
    for name in ("optimizer.pt", "training_args.bin"):
        (checkpoint / name).write_text("Not for reading")
    folder = tiny.export_here(checkpoint, tmp_path / "out", precision="fp32")
    reloaded = type(model).from_pretrained(checkpoint, dtype=torch.float32)
    assert np.abs(run_in_pieces(folder) - tiny.logits_of(reloaded, TOKENS)).max() < 1e-3
    sizes = [np.prod(weight.dims) for weight in onnx.load(folder / "model.onnx").graph.initializer]
    assert sizes.count(512 * 64) == 1


def test_a_lora_adapter_is_merged_into_its_base(checkpoint, model, tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(type(model).from_pretrained(checkpoint), config)
    adapted.save_pretrained(tmp_path / "adapter")
    found = run_in_pieces(tiny.export_here(tmp_path / "adapter", tmp_path / "out", precision="fp32"))
    assert np.abs(found - tiny.logits_of(adapted, TOKENS)).max() < 1e-3
    assert np.abs(found - tiny.logits_of(model, TOKENS)).max() > 0.1


def test_random_weights_and_overrides_need_only_a_config(tmp_path):
    tiny.make_model("qwen3", head_dim=16).config.save_pretrained(tmp_path / "in")
    overrides = {"num_hidden_layers": 1, "rope_scaling.rope_type": "linear", "rope_scaling.factor": 2.0}
    folder = tiny.export_here(
        tmp_path / "in", tmp_path / "out", random_weights=True, config_overrides=overrides
    )
    assert len(Manifest.read(folder).shape.layers) == 1


def test_a_nested_override_creates_a_null_parent():
    settings = {"a": None, "b": {"kept": 1}}
    set_nested(settings, "a.x.y", 2)
    set_nested(settings, "b", {"new": 3})
    assert settings == {"a": {"x": {"y": 2}}, "b": {"kept": 1, "new": 3}}


def test_another_tokenizer_and_template_and_every_end_token(checkpoint, tmp_path):
    folder = changed_copy(
        checkpoint, tmp_path, "generation_config.json", eos_token_id=[7, 8], do_sample=True, top_k=5
    )
    (folder / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match="--tokenizer"):
        tiny.export_here(folder, tmp_path / "none")
    template = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    spec = own_spec(tiny.export_here(folder, tmp_path / "out", str(checkpoint), template, precision="fp32"))
    assert (spec.chat_template, spec.generation.stop_token_ids, spec.generation.top_k) == (
        template,
        [0, 2, 7, 8],
        5,
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "needs its own code"),
        ({"model_type": "bert"}, "not a decoder"),
        ({"model_type": "qwen3_next"}, "recurrent"),
        ({"num_hidden_layers": 3}, "lacks 9"),
        ({"intermediate_size": 32}, "shape"),
    ],
)
def test_checkpoints_that_are_refused(checkpoint, tmp_path, changes, words):
    with pytest.raises(CheckpointError, match=words):
        tiny.export_here(changed_copy(checkpoint, tmp_path, **changes), tmp_path / "out")


def test_pickled_weights_are_refused(checkpoint, tmp_path):
    folder = changed_copy(checkpoint, tmp_path)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="pickled"):
        tiny.export_here(folder, tmp_path / "out")


@pytest.mark.parametrize(
    "overrides", [{"auto_map.AutoModel": "x"}, {"text_config": {"_attn_implementation": "a/b"}}]
)
def test_overrides_cannot_bring_in_code(checkpoint, tmp_path, overrides):
    with pytest.raises(InvalidRequestError, match="can load code"):
        tiny.export_here(checkpoint, tmp_path / "out", config_overrides=overrides)


def test_a_failed_trace_leaves_torchs_report(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(packed._Step, "attend", lambda self, layer: layer.query.numpy())
    with pytest.raises(ExportError, match=f"report is in {tmp_path}"):
        tiny.export_here(checkpoint, tmp_path / "out")
    assert list(tmp_path.glob("tokenmill-report-*/*.md"))
