"""Graphs that other tools really made."""

import shutil
import subprocess
import sys
import warnings

import onnx
import pytest
import torch
from transformers import DynamicCache
from transformers.exporters import OnnxConfig, OnnxExporter

from tests import tiny
from tests.server import tokenmill
from tokenmill.errors import ModelFolderError
from tokenmill.local import LocalModel

PROMPTS = [[40, 41, 42], list(range(100, 140)), [7], list(range(200, 217))]


def beside(checkpoint, folder):
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    return folder


def assert_greedy_text_matches(folder, model, batching):
    with LocalModel(folder) as local:
        assert local._service.models[0].worker.runner.batching == batching
        reply = local.complete(PROMPTS, temperature=0, max_tokens=12)
    for prompt, choice in zip(PROMPTS, reply["choices"], strict=True):
        tokens = model.generate(
            torch.tensor([prompt]), max_new_tokens=12, suppress_tokens=list(range(tiny.TOKENS, 512))
        )
        expected = tiny.byte_level_tokenizer().decode(tokens[0, len(prompt) :], skip_special_tokens=True)
        assert choice["text"] == expected.rstrip("\ufffd")


@pytest.mark.parametrize(("with_positions", "batching"), [(True, "left"), (False, "equal")])
def test_transformers_exporter(checkpoint, model, tmp_path, with_positions, batching):
    fresh, cache = type(model).from_pretrained(checkpoint), DynamicCache(config=model.config)
    with torch.no_grad():
        fresh(torch.ones(2, 5, dtype=torch.int64), cache=cache)
    inputs = {
        "input_ids": torch.ones(2, 3, dtype=torch.int64),
        "attention_mask": torch.ones(2, 8, dtype=torch.int64),
        "cache": cache,
    }
    positions = {"position_ids": torch.arange(5, 8).repeat(2, 1)} if with_positions else {}
    with warnings.catch_warnings(action="ignore"):
        OnnxExporter().export(fresh, inputs | positions, OnnxConfig(dynamic=True)).save_pretrained(tmp_path)
    assert_greedy_text_matches(beside(checkpoint, tmp_path), model, batching)


def test_onnxruntime_genai_builder(checkpoint, model, tmp_path):
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
    folders = ["-i", checkpoint, "-o", tmp_path / "out", "-c", tmp_path / "cache"]
    subprocess.run([*builder, *folders, "--extra_options", "hf_token=false"], check=True)
    assert_greedy_text_matches(tmp_path / "out", model, "in place")
    assert (
        "No layer's cache is off"
        in tokenmill("verify", tmp_path / "out", "--against", checkpoint, check=True).stdout
    )


@pytest.fixture
def rewrite(exported, checkpoint, tmp_path):
    """Saves a changed copy of the dynamic layout's graph, as another tool's."""

    def save(change, name="model.onnx"):
        graph = onnx.load(exported(precision="fp32", layout="dynamic") / "model.onnx")
        change(graph.graph)
        onnx.save(graph, tmp_path / name)
        return beside(checkpoint, tmp_path)

    return save


def test_other_names_in_another_order_and_extra_inputs(rewrite, model):
    def change(graph):
        names = {
            f"past_key_values.{n}.{kind}": f"past_key_values_{kind}_{n}"
            for n in (0, 1)
            for kind in ("key", "value")
        }
        for node in graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
        for value in graph.input:
            value.name = names.get(value.name, value.name)
        graph.input.reverse()
        extras = [
            ("cache_position", 7, ["tokens"]),
            ("use_cache_branch", 9, [1]),
            ("num_logits_to_keep", 7, []),
        ]
        graph.input.extend(onnx.helper.make_tensor_value_info(*extra) for extra in extras)

    assert_greedy_text_matches(rewrite(change), model, "left")


def test_an_unknown_input_is_refused_by_name(rewrite):
    folder = rewrite(
        lambda graph: graph.input.append(onnx.helper.make_tensor_value_info("pixel_values", 1, [1]))
    )
    with pytest.raises(ModelFolderError, match="pixel_values"):
        LocalModel(folder)


def test_several_graphs_need_a_choice(rewrite):
    rewrite(lambda graph: None)
    with pytest.raises(ModelFolderError, match=r"--onnx-file.*model.onnx, other.onnx"):
        LocalModel(rewrite(lambda graph: None, "other.onnx"))


def test_weights_outside_the_folder_are_refused(rewrite):
    def change(graph):
        onnx.external_data_helper.set_external_data(
            weight := max(graph.initializer, key=lambda w: len(w.raw_data)), "../secret"
        )
        weight.ClearField("raw_data")

    with pytest.raises(ModelFolderError, match="outside"):
        LocalModel(rewrite(change))


def test_a_folder_of_symlinks_as_in_the_hub_cache(exported, model, tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "snapshot").mkdir()
    for index, file in enumerate(exported(precision="fp32", layout="dynamic").iterdir()):
        (tmp_path / "snapshot" / file.name).symlink_to(shutil.copy(file, tmp_path / "blobs" / str(index)))
    assert_greedy_text_matches(tmp_path / "snapshot", model, "left")


@pytest.mark.parametrize("layout", ["static", "blocks"])
def test_the_other_layouts_are_served_with_speculation(exported, layout):
    options = {"temperature": 0, "max_tokens": 30, "logit_bias": {40: 6, 41: 6}}
    with (
        LocalModel(exported(precision="fp32", layout=layout)) as local,
        LocalModel(exported(precision="fp32")) as usual,
    ):
        assert local.complete(PROMPTS, **options)["choices"] == usual.complete(PROMPTS, **options)["choices"]
        assert local._service.models[0].worker.totals.accepted_tokens > 0
