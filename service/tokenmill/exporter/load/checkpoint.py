"""Opens a checkpoint without running its code, unpickling it, or holding its weights in fp32."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.initialization import no_init_weights
from transformers.pytorch_utils import Conv1D

from tokenmill.errors import CheckpointError
from tokenmill.exporter.load.config import decoder_config
from tokenmill.exporter.load.tokenizer import CheckpointTokenizer, open_tokenizer
from tokenmill.exporter.trace.experts import expert_weights
from tokenmill.store.pinning import PinnedExport

_PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager", "trust_remote_code": False}


@dataclass(frozen=True)
class Projection:
    """A linear layer. Its weight is `[outputs, inputs]`, in the checkpoint's own type."""

    module: nn.Module | None  # None for one expert's, which is a slice of a larger tensor.
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Checkpoint:
    """transformers' own model, computing in fp32 on weights that stay memory-mapped."""

    model: Any
    tokenizer: CheckpointTokenizer | None  # None with random weights.
    generation: GenerationConfig
    projections: dict[str, Projection]

    @property
    def config(self) -> Any:
        return self.model.config.get_text_config(decoder=True)

    @property
    def modules(self) -> dict[str, nn.Module]:
        """The projections that are modules."""
        return {name: part.module for name, part in self.projections.items() if part.module}


def open_checkpoint(pinned: PinnedExport) -> Checkpoint:
    source, options = pinned.checkpoint, pinned.options
    # The config and the tokenizer come first, so that a bad one is refused before the weights are downloaded.
    config = decoder_config(source.fetch("config.json"), options.config_overrides)
    tokenizer = open_tokenizer(pinned.tokenizer.fetch(), pinned.chat_template) if pinned.tokenizer else None
    if options.random_weights:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **_PLAIN)
    else:
        model = _with_weights(config, source.fetch(), pinned.adapter.fetch() if pinned.adapter else None)
    model.eval().requires_grad_(False)
    projections = _projections(model)
    _upcast_on_use(model)
    return Checkpoint(model, tokenizer, model.generation_config, projections)


def _with_weights(config: Any, folder: Path, adapter: Path | None) -> Any:
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=_stored_dtype(folder),
        use_safetensors=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # So that the error below can name the weight.
        **_PLAIN,
    )
    stored, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(
            f"The checkpoint lacks {len(missing)} of its model's weights, such as {missing[0]}."
        )
    if mismatched := sorted(report["mismatched_keys"]):
        raise CheckpointError(
            f"The weight {mismatched[0][0]} does not have the shape that the config gives it."
        )
    if adapter:
        from tokenmill.exporter.load.adapter import merge_adapter  # peft takes seconds to import.

        stored = merge_adapter(stored, adapter)
    # A second, empty model is built in fp32 so that computed buffers are not rounded to the stored type.
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(stored.config, dtype=torch.float32, **_PLAIN)
    model.load_state_dict(stored.state_dict(keep_vars=True), assign=True)
    model.generation_config = stored.generation_config
    return model


def _stored_dtype(folder: Path) -> torch.dtype:
    """Taken from the files, because a config may name a type that would round the weights."""
    found = set()
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            found |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    floats = frozenset(found & {"BF16", "F16", "F32"})
    narrow = {frozenset({"BF16"}): torch.bfloat16, frozenset({"F16"}): torch.float16}
    return narrow.get(floats, torch.float32)


def _projections(model: nn.Module) -> dict[str, Projection]:
    # Exact types only: a subclass may compute something else, and is traced like any other code.
    found = {}
    for name, module in model.named_modules():
        if type(module) is nn.Linear:
            found[name] = Projection(module, module.weight, module.bias)
        elif type(module) is Conv1D:
            found[name] = Projection(module, module.weight.T, module.bias)
        else:
            found |= {part: Projection(None, weight, None) for part, weight in expert_weights(name, module)}
    return found


class _Upcast(nn.Module):
    def forward(self, stored: Tensor) -> Tensor:
        return stored.float()


def _upcast_on_use(model: nn.Module) -> None:
    for module in list(model.modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.dtype in (torch.bfloat16, torch.float16):
                parametrize.register_parametrization(module, name, _Upcast(), unsafe=True)
