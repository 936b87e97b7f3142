"""Exports a tiny random model of every causal LM type in transformers, and writes docs/architectures.md.

python -m tests.sweep_architectures
"""

import multiprocessing
import os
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
from tokenmill.runtime.session import use_threads

SMALL = tiny.SIZES | {
    "max_position_embeddings": 96,
    "sliding_window": 24,
    "head_dim": 16,
    "rotary_dim": 8,
    "ffn_dim": 96,
    "init_std": 0.2,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(
        ["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 32
    ),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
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


def shrunk(config):
    settings = config.to_dict()
    for name, value in SMALL.items():
        key = config.attribute_map.get(name, name)
        if key in settings and (settings[key] is not None or name == "num_key_value_heads"):
            settings[key] = value
    for name, value in settings.items():
        if name in config.sub_configs and value:
            settings[name] = shrunk(getattr(config, name)).to_dict()
        elif (
            "layer" in name
            and isinstance(value, list)
            and len(value) == getattr(config, "num_hidden_layers", 0)
        ):
            settings[name] = [value[0], next((other for other in value if other != value[0]), value[0])]
    return type(config).from_dict(settings)


def result_of(kind):
    with tempfile.TemporaryDirectory() as folder, patch("tempfile.tempdir", folder):
        try:
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(
                shrunk(transformers.AutoConfig.for_model(kind)), dtype=torch.float32
            )
            model.eval()(torch.ones(1, 4, dtype=torch.int64), use_cache=False)
            checkpoint = tiny.save_checkpoint(Path(folder, "in"), model)
        except Exception:
            return UNTRIED
        try:
            tiny.export_here(checkpoint, Path(folder, "out"), precision="fp32")
        except TokenmillError as error:
            return "Refused: " + reason_in(str(error).replace(repr(kind), "").replace("A  model", "it"))
        except Exception as error:
            return f"Refused: the exporter stops with {type(error).__name__}"
    return "Verified"


def reason_in(message):
    if "torch's report" in message:
        return "torch cannot trace it"
    general = message.startswith(("The export does not match", "ONNX Runtime cannot load"))
    return (message.partition(" (")[0].partition(" /")[0] if general else message.rpartition(": ")[2]).rstrip(
        "."
    )[:120]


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
