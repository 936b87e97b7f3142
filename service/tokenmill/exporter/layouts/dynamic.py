"""The ecosystem's usual graph: a padded batch, and a cache that comes back longer from every call."""

import torch
from torch import Tensor

from tokenmill.exporter.layouts.portable import HIDDEN, attend, cache_dtype, causal_bias, survey
from tokenmill.exporter.load.checkpoint import Checkpoint
from tokenmill.exporter.passes.editor import Graphs
from tokenmill.exporter.passes.experts import lower_experts
from tokenmill.exporter.trace.forward import Attending, Signature, Step, trace
from tokenmill.store.manifest import GRAPH, Geometry
from tokenmill.store.options import ExportOptions

Inputs = tuple[Tensor, Tensor, Tensor, list[Tensor]]


class _Step(Step):
    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, past: list[Tensor]
    ) -> list[Tensor]:
        places = torch.arange(attention_mask.shape[1])[None]
        new_places = torch.arange(input_ids.shape[1])[None] + past[0].shape[2]
        padding = (1 - attention_mask[:, None, None, :].float()) * HIDDEN
        biases: dict[int, Tensor] = {}
        presents: list[Tensor] = []

        def attention(layer: Attending) -> Tensor:
            for new in (layer.key, layer.value):
                old = past[len(presents)]
                presents.append(torch.cat([old, new.to(old.dtype)], dim=2))
            if layer.window not in biases:
                biases[layer.window] = causal_bias(new_places, places, layer.window) + padding
            return attend(layer, presents[-2], presents[-1], biases[layer.window])

        with self.attending(attention):
            return [self.model(input_ids, position_ids=position_ids, use_cache=False).logits, *presents]


def build(checkpoint: Checkpoint, options: ExportOptions, context: int) -> Graphs:
    geometry = survey(checkpoint, options, context)
    step, example = _Step(checkpoint.model), _example(geometry, batch=2, tokens=3, past=5)
    sizes = torch.export.AdditionalInputs()  # Whatever differs between the examples becomes dynamic.
    sizes.add(example)
    sizes.add(_example(geometry, batch=3, tokens=7, past=4))
    signature = Signature(
        example,
        sizes.dynamic_shapes(step, example),
        inputs=[
            "input_ids",
            "attention_mask",
            "position_ids",
            *geometry.shape.cache_names("past_key_values"),
        ],
        outputs=["logits", *geometry.shape.cache_names("present")],
    )
    model = trace(checkpoint, step, signature, context, options.opset)
    lower_experts(model)
    return Graphs({GRAPH: model}, geometry)


def _example(geometry: Geometry, batch: int, tokens: int, past: int) -> Inputs:
    shape = (batch, geometry.kv_heads, past, geometry.head_size)
    ids, mask, positions = (
        torch.ones(batch, size, dtype=torch.int64) for size in (tokens, past + tokens, tokens)
    )
    return (
        ids,
        mask,
        positions,
        [torch.zeros(shape, dtype=cache_dtype(geometry)) for _ in range(2 * geometry.layers)],
    )
