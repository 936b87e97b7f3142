"""Small graphs of fixed shapes, for NPU compilers: an embedding, two graphs for each layer, and a head.

The whole model is traced twice, for a prompt and for a few tokens after a history, with a marker where
each layer starts. The graphs are cut out at the markers.
"""

from contextlib import ExitStack
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from tokenmill.errors import ExportError
from tokenmill.exporter.layouts.portable import attend, cache_dtype, causal_bias, survey
from tokenmill.exporter.layouts.sampling_head import sample
from tokenmill.exporter.load.checkpoint import Checkpoint
from tokenmill.exporter.passes.editor import Editor, Graphs, operand, operands
from tokenmill.exporter.trace.experts import is_experts
from tokenmill.exporter.trace.forward import Attending, Signature, Step, trace
from tokenmill.exporter.trace.placeholders import placeholder
from tokenmill.store.manifest import Geometry
from tokenmill.store.options import ExportOptions

_SAMPLING = ("seen_tokens", "repetition_penalty", "temperature", "top_p")


class _Step(Step):
    def __init__(self, model: Any, layers: nn.ModuleList, dtype: torch.dtype) -> None:
        super().__init__(model)
        self._layers, self._dtype = list(layers), dtype

    def forward(
        self, ids: Tensor, positions: Tensor, mask: Tensor, sampling: list[Tensor], history: list[Tensor]
    ) -> list[Tensor]:
        news: list[Tensor] = []

        def attention(layer: Attending) -> Tensor:
            fresh = [tensor.transpose(1, 2).to(self._dtype) for tensor in (layer.key, layer.value)]
            olds = history[len(news) : len(news) + 2]
            news.extend(fresh)
            whole = [torch.cat(pair, dim=1) for pair in zip(olds, fresh, strict=True)] if history else fresh
            bias = mask
            if layer.window:  # The caller's one mask serves all layers, so a window is added here.
                places = (
                    torch.cat([torch.arange(history[0].shape[1])[None], positions], dim=1)
                    if history
                    else positions
                )
                bias = mask + causal_bias(positions, places, layer.window)
            return attend(layer, whole[0].transpose(1, 2), whole[1].transpose(1, 2), bias)

        with ExitStack() as stack:
            stack.enter_context(self.attending(attention))
            for layer in self._layers:
                stack.enter_context(
                    layer.register_forward_pre_hook(lambda _, given: (_mark(given[0]), *given[1:]))
                )
            stack.enter_context(self._layers[-1].register_forward_hook(lambda _, __, result: _mark(result)))
            logits = self.model(ids, position_ids=positions, use_cache=False).logits
        return [logits, *sample(logits[0], *sampling), *news]


def build(checkpoint: Checkpoint, options: ExportOptions, context: int) -> Graphs:
    geometry, guesses = survey(checkpoint, options, context), options.guess_length
    assert guesses
    modules = list(checkpoint.model.modules())
    layers = next((m for m in modules if isinstance(m, nn.ModuleList) and len(m) == geometry.layers), None)
    if layers is None or any(map(is_experts, modules)):
        raise ExportError("The blocks layout needs a plain stack of layers of fixed shapes, with no experts.")
    step = _Step(checkpoint.model, layers, cache_dtype(geometry))
    files = {}
    for prefix, tokens, past in (("block", context, 0), ("block_cache", guesses, context)):
        model = trace(checkpoint, step, _signature(geometry, tokens, past), context, options.opset)
        states = _unmark(model)
        ids, positions, mask, *rest = model.graph.inputs
        history, news = rest[len(_SAMPLING) :], list(model.graph.outputs)[3:]
        for layer in range(geometry.layers):
            pair = slice(2 * layer, 2 * layer + 2)
            inputs = {"input_states": states[layer], "position_ids": positions, "attention_mask": mask}
            inputs |= zip(("history_k", "history_v"), history[pair], strict=False)
            outputs = dict(
                zip(("hidden_states", "past_k", "past_v"), (states[layer + 1], *news[pair]), strict=True)
            )
            files[f"{prefix}_{layer}.onnx"] = _cut(model, inputs, outputs)
    files["embedding.onnx"] = _cut(
        model, {"input_ids": ids, "position_ids": positions}, {"hidden_states": states[0]}
    )
    inputs = {"hidden_states": states[-1], **dict(zip(_SAMPLING, rest, strict=False))}
    outputs = dict(zip(("logits", "candidates", "probabilities"), model.graph.outputs, strict=False))
    files["lm_head.onnx"] = _cut(model, inputs, outputs)
    return Graphs(files, geometry)


def _signature(geometry: Geometry, tokens: int, past: int) -> Signature:
    shape = (1, past, geometry.kv_heads, geometry.head_size)
    history = [
        torch.zeros(shape, dtype=cache_dtype(geometry)) for _ in range(2 * geometry.layers if past else 0)
    ]
    sampling = [torch.zeros(tokens, geometry.context, dtype=torch.int64), *(torch.ones(1) for _ in range(3))]
    ids, positions = torch.zeros(1, tokens, dtype=torch.int64), torch.arange(tokens)[None]
    return Signature(
        (ids, positions, torch.zeros(1, 1, tokens, past + tokens), sampling, history), None, [], []
    )


def _mark(states: Any) -> Any:
    if isinstance(states, tuple):
        return (_mark(states[0]), *states[1:])
    return placeholder("Boundary", [states], {}, states.shape)


def _unmark(model: ir.Model) -> list[ir.Value]:
    """The hidden states that enter each layer, and then those that leave the last."""
    editor = Editor(model)
    states = []
    for node in editor.placeholders("Boundary"):
        states.append(operand(node))
        editor.replace(node.outputs[0], states[-1])
    editor.finish()
    return states


def _cut(model: ir.Model, inputs: dict[str, ir.Value], outputs: dict[str, ir.Value]) -> ir.Model:
    nodes: set[ir.Node] = set()
    constants: dict[ir.Value, None] = {}
    unvisited = list(outputs.values())
    while unvisited:
        value = unvisited.pop()
        if value.is_initializer():
            constants[value] = None
        elif value not in inputs.values() and (node := value.producer()) not in nodes:
            if node is None:
                raise ExportError(
                    "The blocks layout needs layers that hand on nothing but their hidden states."
                )
            nodes.add(node)
            unvisited += operands(node)
    graph = ir.GraphView(
        list(inputs.values()),
        list(outputs.values()),
        nodes=[node for node in model.graph if node in nodes],
        initializers=list(constants),
        opset_imports=dict(model.opset_imports),
        name="block",
    ).clone()
    for value, name in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = name
    return ir.Model(graph, ir_version=model.ir_version)
