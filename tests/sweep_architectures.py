"""Exports a tiny random model of every causal LM type in transformers, and writes docs/architectures.md.

python -m tests.sweep_architectures
"""

import multiprocessing
import os
import re
import resource
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests import tiny
from tokenmill.errors import TokenmillError
from tokenmill.exporter.load.config import decoder_config
from tokenmill.exporter.load.context import reach_of
from tokenmill.runtime.session import use_threads

SMALL = tiny.SIZES | {
    "max_position_embeddings": 96,
    "sliding_window": 24,
    "head_dim": 16,
    "rotary_dim": 8,
    "ffn_dim": 96,
    "init_std": 0.2,
    "vocab_size_per_layer_input": 512,
    "num_kv_shared_layers": 0,
    "decoder_attention_heads": 4,
    "decoder_layers": 2,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(
        ["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 32
    ),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
}
MORE_HEADS = SMALL | {"num_key_value_heads": 4, "n_shared_experts": 1}
# Tried in turn. Latent attention, for one, wants a cache head for each query head.
RECIPES = [
    SMALL,
    MORE_HEADS | {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_chunk_size": 8},
    {name: value for name, value in MORE_HEADS.items() if name != "head_dim"},
]
# What some configs need besides, to agree with themselves.
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
PARTICULAR = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE}},
    "blt": {"encoder_hash_byte_group_vocab": 100, "hidden_size_global": 64},
    "dory": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"],
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 0,
    },
    "hrm_text": {"H_cycles": 1, "L_cycles": 1, "num_layers_per_stack": 1},
    "kolibri1_1": {"index_layers": [1], "index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},  # As in its published checkpoints.
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
}
UNTRIED = "Not tried: no tiny model of this type could be built and run"
HEADER = """# Architectures

Each causal language model type in transformers {version}, exported in fp32 from a random two-layer model.
A verified type matched transformers' logits to 0.001. Every real export is checked again, so a type or a
setting that is not listed as verified is either right or refused.

`python -m tests.sweep_architectures` writes this page.

| Result | Types |
|---|---|
"""


def shrunk(config, sizes):
    settings, layers = config.to_dict(), getattr(config, "num_hidden_layers", None)
    for name, value in settings.items():
        if name in config.sub_configs and value:
            settings[name] = shrunk(getattr(config, name), sizes).to_dict()
        elif name == "per_layer_config" and value:
            settings[name] = {1: next(iter(value.values()))}
        elif isinstance(value, list) and len(value) == layers:
            settings[name] = [value[0], next((other for other in value if other != value[0]), value[0])]
    if "attn_config" in settings:  # dbrx reads these from its parts, which have no defaults for them.
        settings["attn_config"] |= {"rope_theta": 10000.0, "clip_qkv": 8.0}
    for name, value in sizes.items():
        key = config.attribute_map.get(name, name)
        wanted = "expert" in name or "head" in name or name not in SMALL
        if settings.get(key) is not None or (wanted and key in settings):
            settings[key] = value
    return type(config).from_dict(settings)


def tiny_model(kind):
    for sizes in RECIPES:
        with suppress(Exception):
            torch.manual_seed(0)
            config = shrunk(transformers.AutoConfig.for_model(kind), sizes | PARTICULAR.get(kind, {}))
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
            model(torch.ones(1, 4, dtype=torch.int64), use_cache=False)
            return model
    return None


def check_config(kind, folder):
    """Some types are refused by their config alone."""
    try:
        transformers.AutoConfig.for_model(kind).save_pretrained(folder)
    except Exception:  # It has no defaults.
        return
    reach_of(decoder_config(folder, {}).get_text_config(decoder=True), None)


def result_of(kind):
    with tempfile.TemporaryDirectory() as folder, patch("tempfile.tempdir", folder):
        try:
            check_config(kind, Path(folder, "config"))
            if (model := tiny_model(kind)) is None:
                return UNTRIED
            checkpoint = tiny.save_checkpoint(Path(folder, "in"), model)
            tiny.export_here(checkpoint, Path(folder, "out"), precision="fp32")
        except TokenmillError as error:
            return "Refused: " + reason_in(re.sub(r"A '\S+' model", "it", str(error)))
        except Exception as error:
            return f"Refused: the exporter stops with {type(error).__name__}"
    return "Verified"


def reason_in(message):
    if "torch's report" in message:
        return "torch cannot trace it"
    general = message.startswith(("The export does not match", "ONNX Runtime cannot load"))
    reason = message.partition(" (")[0].partition(" /")[0] if general else message.rpartition(": ")[2]
    return reason[0].lower() + reason[1:120].rstrip(".")


def isolated(kind):
    """Some types stay huge however they are shrunk."""
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    torch.set_num_threads(1)
    use_threads(1)
    return result_of(kind)


def main():
    kinds, results = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), defaultdict(list)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["tests.tiny", "torch.onnx._internal.exporter._compat", "transformers.modeling_utils"]
    )
    with context.Pool(maxtasksperchild=40) as pool:
        for kind, pending in [(kind, pool.apply_async(isolated, [kind])) for kind in kinds]:
            result = "Not tried: it took over two minutes"
            with suppress(multiprocessing.TimeoutError):
                result = pending.get(120)
            results[result].append(kind)
            print(kind, result, flush=True)
    ordered = sorted(
        results, key=lambda result: (result != "Verified", result.startswith("Not"), -len(results[result]))
    )
    rows = "".join(
        f"| {result} ({len(results[result])}) | {', '.join(results[result])} |\n" for result in ordered
    )
    (Path(__file__).parents[1] / "docs/architectures.md").write_text(
        HEADER.format(version=transformers.__version__) + rows
    )


if __name__ == "__main__":
    main()
