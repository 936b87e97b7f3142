"""Describes a folder that another tool exported, from the Hugging Face files beside its graph."""

import json
from collections import Counter
from pathlib import Path

from tokenmill.errors import ModelFolderError
from tokenmill.json_types import Json
from tokenmill.store.manifest import CHAT_TEMPLATE, TOKENIZER, GenerationDefaults
from tokenmill.store.options import Precision
from tokenmill.store.spec import ModelSpec
from tokenmill.store.state import LayerState, ModelShape

_BY_BITS: dict[int, Precision] = {4: "int4", 8: "int8", 16: "fp16", 32: "fp32"}


def is_foreign_folder(folder: Path) -> bool:
    """One that also holds a checkpoint is taken for the checkpoint, which can be verified."""
    return bool(_graphs(folder)) and not any(folder.glob("model*.safetensors"))


def foreign_spec(folder: Path, graph: str | None) -> ModelSpec:
    path = _pick(folder, graph)
    if not (folder / TOKENIZER).is_file():
        raise ModelFolderError(f"{folder} has no {TOKENIZER}. Save the model's tokenizer there.")
    genai = _read(folder / "genai_config.json").get("model", {})  # onnxruntime-genai writes no config.json.
    config = _read(folder / "config.json")
    config = {**genai, **genai.get("decoder", {}), **config, **config.get("text_config", {})}
    tokenizer = _read(folder / "special_tokens_map.json") | _read(folder / "tokenizer_config.json")
    special = {name: token for name, token in tokenizer.items() if name.endswith("_token")}
    special = {name: t["content"] if isinstance(t, dict) else t for name, t in special.items()}
    special = {name: token for name, token in special.items() if isinstance(token, str)}
    return ModelSpec(
        folder=folder,
        graph=path,
        layout="foreign",
        precision=_precision(folder, path),
        shape=_shape(folder, config),
        generation=_generation(folder, config, special.get("eos_token")),
        special_tokens=special,
        chat_template=_chat_template(folder, tokenizer),
        response_template=tokenizer.get("response_template"),
        size=sum(file.stat().st_size for file in path.parent.glob(f"{path.stem}*")),
        created=int(path.stat().st_mtime),
    )


def _graphs(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])


def _pick(folder: Path, graph: str | None) -> Path:
    graphs = _graphs(folder)
    matches = [path for path in graphs if graph is None or path in (folder / graph, folder / "onnx" / graph)]
    if len(matches) != 1:
        names = ", ".join(str(path.relative_to(folder)) for path in graphs) or "none"
        raise ModelFolderError(f"Pick one of the graphs in {folder} with --onnx-file. These are: {names}.")
    return matches[0]


def _precision(folder: Path, path: Path) -> Precision:
    """Of most of the weights. Also makes sure that they are all in the folder."""
    import onnx_ir as ir  # Slow to import, and Tokenmill's own folders do not need it.

    try:
        model = ir.load(path)
    except Exception as error:  # protobuf's own, or an OSError.
        raise ModelFolderError(f"{path} is not an ONNX graph: {error}") from None
    sizes: Counter[Precision] = Counter()
    four_bits = any(node.attributes.get_int("bits") == 4 for node in model.graph.all_nodes())
    for tensor in (value.const_value for graph in model.graphs() for value in graph.initializers.values()):
        if isinstance(tensor, ir.ExternalTensor) and (
            Path(tensor.location).is_absolute() or ".." in Path(tensor.location).parts
        ):
            raise ModelFolderError(f"{path} takes weights from {tensor.location}, which is outside {folder}.")
        is_number = tensor and (tensor.dtype.is_floating_point() or tensor.dtype.is_integer())
        if tensor and is_number and tensor.dtype.bitwidth in _BY_BITS:
            sizes[_BY_BITS[tensor.dtype.bitwidth]] += tensor.size
    return "int4" if four_bits else max(sizes, key=sizes.__getitem__, default="fp32")


def _shape(folder: Path, config: Json) -> ModelShape:
    def number(*names: str) -> int:
        if found := next((config[name] for name in names if config.get(name)), None):
            return int(found)
        raise ModelFolderError(f"{folder} needs the model's config.json, for its {names[0]}.")

    heads = number("num_attention_heads", "n_head")
    size = config.get("head_dim") or config.get("head_size") or number("hidden_size", "n_embd") // heads
    kv_heads = config.get("num_key_value_heads") or heads
    layer = LayerState(heads=heads, kv_heads=kv_heads, key_size=size, value_size=size)
    return ModelShape(
        layers=(layer,) * number("num_hidden_layers", "n_layer"),
        vocabulary=number("vocab_size"),
        context=number("max_position_embeddings", "n_positions", "context_length"),
    )


def _generation(folder: Path, config: Json, end_token: str | None) -> GenerationDefaults:
    options = _read(folder / "generation_config.json")
    added = _read(folder / TOKENIZER).get("added_tokens", [])
    ends = [options.get("eos_token_id", config.get("eos_token_id"))]
    return GenerationDefaults.of(
        options, ends + [token["id"] for token in added if token["content"] == end_token]
    )


def _chat_template(folder: Path, tokenizer: Json) -> str | None:
    if (folder / CHAT_TEMPLATE).is_file():
        return (folder / CHAT_TEMPLATE).read_text(encoding="utf-8-sig")
    template: str | list[dict[str, str]] | None = tokenizer.get("chat_template")
    if isinstance(template, list):
        return next((named["template"] for named in template if named["name"] == "default"), None)
    return template


def _read(path: Path) -> Json:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise ModelFolderError(f"Cannot read {path}: {error}") from None
