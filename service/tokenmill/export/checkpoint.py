"""Opens a checkpoint without running its code, unpickling it, or holding its weights in fp32."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.initialization import no_init_weights
from transformers.pytorch_utils import Conv1D

from tokenmill.errors import CheckpointError


@dataclass(frozen=True)
class Projection:
    """A linear layer. Its weight is `[outputs, inputs]`, in the checkpoint's own type."""

    module: nn.Module
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Checkpoint:
    """transformers' own model, computing in fp32 on weights that stay memory-mapped."""

    model: Any
    tokenizer: Any
    generation: GenerationConfig
    projections: dict[str, Projection]

    @property
    def config(self) -> Any:
        return self.model.config.get_text_config(decoder=True)


def open_checkpoint(folder: Path) -> Checkpoint:
    config = _decoder_config(folder)
    stored, report = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=_stored_dtype(folder),
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(
            f"The checkpoint lacks {len(missing)} of its model's weights, such as {missing[0]}."
        )

    # A second, empty model is built in fp32 so that computed buffers are not rounded to the stored type.
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
    model.load_state_dict(stored.state_dict(keep_vars=True), assign=True)
    model.eval().requires_grad_(False)
    projections = _projections(model)
    _upcast_on_use(model)
    return Checkpoint(model, _tokenizer(folder), stored.generation_config, projections)


def _decoder_config(folder: Path) -> Any:
    raw, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    kind = raw.get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        cause = "needs its own code, which Tokenmill never runs" if "auto_map" in raw else "is unknown"
        raise CheckpointError(f"The model type {kind!r} is not in transformers and {cause}.")
    if "quantization_config" in raw:
        raise CheckpointError(
            "The checkpoint is already quantized. Export the float checkpoint it came from."
        )
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not raw.get("is_decoder")
    if (
        config.is_encoder_decoder
        or is_encoder
        or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise CheckpointError(f"A {kind!r} model is not a decoder-only language model.")
    return config


def _stored_dtype(folder: Path) -> torch.dtype:
    """Taken from the files, because a config may name a type that would round the weights."""
    found = set()
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            found |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    floats = frozenset(found & {"BF16", "F16", "F32"})
    narrow = {frozenset({"BF16"}): torch.bfloat16, frozenset({"F16"}): torch.float16}
    return narrow.get(floats, torch.float32)


def _tokenizer(folder: Path) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # Without any tokenizer files, transformers builds an empty tokenizer and says nothing.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise CheckpointError(
            "The checkpoint has no tokenizer. Save one beside its weights (tokenizer.json)."
        )
    return tokenizer


def _projections(model: nn.Module) -> dict[str, Projection]:
    # Exact types only: a subclass may compute something else, and is traced like any other code.
    found = {}
    for name, module in model.named_modules():
        if type(module) is nn.Linear:
            found[name] = Projection(module, module.weight, module.bias)
        elif type(module) is Conv1D:
            found[name] = Projection(module, module.weight.T, module.bias)
    return found


class _Upcast(nn.Module):
    def forward(self, stored: Tensor) -> Tensor:
        return stored.float()


def _upcast_on_use(model: nn.Module) -> None:
    for module in list(model.modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.dtype in (torch.bfloat16, torch.float16):
                parametrize.register_parametrization(module, name, _Upcast(), unsafe=True)
