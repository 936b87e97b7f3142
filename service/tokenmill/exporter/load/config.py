"""Reads a checkpoint's config, changed as the user asks, and refuses what is not a decoder."""

import re
from pathlib import Path
from typing import Any

import transformers

from tokenmill.errors import CheckpointError
from tokenmill.json_types import Json

# transformers reads these from old checkpoints, but they would replace the new form whole.
_OLD_NAMES = {"rope_scaling": "rope_parameters", "rope_theta": "rope_parameters.rope_theta"}
# Layers whose state is not keys and values.
_RECURRENT = re.compile("linear|conv|mamba|recurrent|hybrid")


def decoder_config(folder: Path, overrides: Json) -> Any:
    raw, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    kind = str(raw.get("model_type"))
    if kind not in transformers.CONFIG_MAPPING:
        cause = "needs its own code, which Tokenmill never runs" if "auto_map" in raw else "is unknown"
        raise CheckpointError(f"The model type {kind!r} is not in transformers and {cause}.")
    if "quantization_config" in raw:
        raise CheckpointError(
            "The checkpoint is already quantized. Export the float checkpoint it came from."
        )
    # A config can name an attention kernel on the hub, which transformers would download and run.
    config = transformers.CONFIG_MAPPING[kind].from_dict(_without_implementations(raw))
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not raw.get("is_decoder")
    if (
        config.is_encoder_decoder
        or is_encoder
        or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise CheckpointError(
            f"A {kind!r} model is not a decoder-only language model, so it cannot generate here."
        )
    config = _overridden(config, overrides) if overrides else config
    for layer in getattr(config.get_text_config(decoder=True), "layer_types", None) or ():
        if _RECURRENT.search(layer):
            raise CheckpointError(
                f"A {kind!r} model is not supported: it has recurrent or convolutional layers."
            )
    return config


def set_nested(settings: Json, key: str, value: Any) -> None:
    """A parent that is missing or null is created. An object is merged into the one that is there."""
    name, _, rest = key.partition(".")
    if not rest and not isinstance(value, dict):
        settings[name] = value
        return
    parent = settings[name] = {} if settings.get(name) is None else settings[name]
    if not isinstance(parent, dict):
        raise CheckpointError(f"The config's {name} is {parent!r}, so it has no parts to set.")
    for inner, inner_value in ({rest: value} if rest else value).items():
        set_nested(parent, inner, inner_value)


def _overridden(config: Any, overrides: Json) -> Any:
    settings, names = config.to_dict(), config.attribute_map | _OLD_NAMES
    for key, value in overrides.items():
        name, dot, rest = key.partition(".")
        if name not in settings and not (name in names and names[name].partition(".")[0] in settings):
            raise CheckpointError(f"A {config.model_type!r} config has no setting {name!r}.")
        set_nested(settings, names.get(name, name) + dot + rest, value)
    layers = settings.get(names.get("num_hidden_layers", "num_hidden_layers"))
    for name, value in settings.items():
        if "layer" in name and name not in overrides and isinstance(value, list) and isinstance(layers, int):
            settings[name] = value[:layers]  # One entry for each layer.
    try:
        return type(config).from_dict(settings)
    except Exception as error:  # Each config class checks itself in its own way.
        raise CheckpointError(f"The changed config is not valid: {' '.join(str(error).split())}") from error


def _without_implementations(raw: Any) -> Any:
    if not isinstance(raw, dict):
        return raw
    return {
        key: _without_implementations(value) for key, value in raw.items() if "_implementation" not in key
    }
