"""The default layout: packed tokens `[1, tokens]`, fused attention, and a cache written in place."""

import torch
from torch import Tensor

from tokenmill.exporter.load.checkpoint import Checkpoint
from tokenmill.exporter.passes.attention import lower_attention
from tokenmill.exporter.passes.editor import OPSET, Graphs
from tokenmill.exporter.passes.experts import lower_experts
from tokenmill.exporter.passes.fusions import clean_up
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
        inputs = [layer.query, layer.key, layer.value]
        return placeholder("Attention", inputs, attributes, (1, tokens, heads, head_size))


def build(checkpoint: Checkpoint, options: ExportOptions, context: int) -> Graphs:
    dynamic = torch.export.Dim.DYNAMIC
    signature = Signature(
        example=(torch.zeros(1, 7, dtype=torch.int64), torch.arange(7)[None], torch.tensor([2, 5, 6])),
        dynamic_shapes=({1: dynamic}, {1: dynamic}, {0: dynamic}),
        inputs=["input_ids", "position_ids", "logit_indices"],
        outputs=["logits"],
    )
    model = trace(checkpoint, _Step(checkpoint.model), signature, context, OPSET)
    clean_up(model)
    lower_experts(model)
    return Graphs({GRAPH: model}, lower_attention(model, context, options.precision))
