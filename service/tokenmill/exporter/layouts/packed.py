"""The default layout: packed tokens `[1, tokens]`, with our own operators or, in fp16, CUDA's."""

import torch
from torch import Tensor

from tokenmill.exporter.load.checkpoint import Checkpoint
from tokenmill.exporter.passes.editor import OPSET, Graphs
from tokenmill.exporter.passes.experts import lower_experts
from tokenmill.exporter.passes.fusions import clean_up, fix_shapes
from tokenmill.exporter.passes.kernels.attention import lower_paged_attention
from tokenmill.exporter.passes.kernels.experts import lower_mixes
from tokenmill.exporter.passes.lanes import lower_to_lanes
from tokenmill.exporter.trace.experts import grouped_experts
from tokenmill.exporter.trace.forward import Attending, Signature, Step, trace
from tokenmill.exporter.trace.placeholders import placeholder
from tokenmill.store.manifest import GRAPH
from tokenmill.store.options import ExportOptions


class _Step(Step):
    def forward(self, input_ids: Tensor, position_ids: Tensor, logit_indices: Tensor) -> Tensor:
        output = self.model(
            input_ids, position_ids=position_ids, logits_to_keep=logit_indices, use_cache=False
        )
        logits: Tensor = output.logits
        return logits

    def attend(self, layer: Attending) -> Tensor:
        _, heads, tokens, head_size = layer.query.shape
        sizes = {"heads": heads, "kv_heads": layer.key.shape[1], "head_size": head_size}
        attributes = {**sizes, "scale": layer.scale, "window": layer.window, "softcap": layer.softcap}
        inputs = [layer.query, layer.key, layer.value, *([] if layer.sinks is None else [layer.sinks])]
        return placeholder("Attention", inputs, attributes, (1, tokens, heads, head_size))


class _PagedStep(_Step):
    takes_sinks = True
    experts = staticmethod(grouped_experts)


def build(checkpoint: Checkpoint, options: ExportOptions, context: int) -> Graphs:
    dynamic = torch.export.Dim.DYNAMIC
    signature = Signature(
        example=(torch.zeros(1, 7, dtype=torch.int64), torch.arange(7)[None], torch.tensor([2, 5, 6])),
        dynamic_shapes=({1: dynamic}, {1: dynamic}, {0: dynamic}),
        inputs=["input_ids", "position_ids", "logit_indices"],
        outputs=["logits"],
    )
    paged = options.precision != "fp16"
    model = trace(checkpoint, (_PagedStep if paged else _Step)(checkpoint.model), signature, context, OPSET)
    clean_up(model, partial_rotary=paged)
    if not paged:
        lower_experts(model)
        return Graphs({GRAPH: model}, lower_to_lanes(model, context))
    lower_mixes(model)
    lower_paged_attention(model, context)
    fix_shapes(model)
    return Graphs({GRAPH: model}, None)
