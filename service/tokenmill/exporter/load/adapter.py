"""Merges a LoRA adapter into its base model."""

from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from tokenmill.errors import CheckpointError


def merge_adapter(model: Any, folder: Path) -> Any:
    config = PeftConfig.from_pretrained(str(folder))
    if not isinstance(config, LoraConfig) or config.megatron_config:  # The latter names a module to import.
        raise CheckpointError("Only plain LoRA adapters can be merged.")
    # Other ways to start an adapter change the base's weights, which would have to be repeated here.
    if config.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
        raise CheckpointError(f"Convert this {config.init_lora_weights} adapter to plain LoRA, with peft.")
    adapted = PeftModel.from_pretrained(model, str(folder), config=config)
    for module in adapted.modules():
        if isinstance(module, BaseTunerLayer):
            # In bf16 a small change would round away. The copy also frees a tied matrix from its twin.
            base: Any = module.get_base_layer()
            base.weight = nn.Parameter(base.weight.float().clone())
    return adapted.merge_and_unload()
