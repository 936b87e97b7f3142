"""A cache of fixed capacity. Each batch row is scattered into the cache row and offset that it names."""

import torch
from torch import Tensor

from tokenmill.exporter.layouts.portable import attend, cache_dtype, causal_bias, survey
from tokenmill.exporter.load.checkpoint import Checkpoint
from tokenmill.exporter.passes.editor import Graphs
from tokenmill.exporter.passes.experts import lower_experts
from tokenmill.exporter.trace.forward import Attending, Signature, Step, trace
from tokenmill.store.manifest import GRAPH
from tokenmill.store.options import ExportOptions


class _Step(Step):
    def forward(
        self, input_ids: Tensor, write_offsets: Tensor, row_indices: Tensor, cache: list[Tensor]
    ) -> list[Tensor]:
        _, heads, capacity, _ = cache[0].shape
        positions = write_offsets[:, None] + torch.arange(input_ids.shape[1])
        axes = (row_indices[:, None, None], torch.arange(heads)[None, :, None], positions[:, None, :])
        targets = torch.stack(torch.broadcast_tensors(*axes), dim=-1)  # `[batch, head, token, 3]`
        biases: dict[int, Tensor] = {}
        updated: list[Tensor] = []

        def attention(layer: Attending) -> Tensor:
            for new in (layer.key, layer.value):
                old = cache[len(updated)]
                inputs = (old, targets, new.to(old.dtype))
                updated.append(torch.onnx.ops.symbolic("ScatterND", inputs, dtype=old.dtype, shape=old.shape))
            if layer.window not in biases:
                biases[layer.window] = causal_bias(positions, torch.arange(capacity)[None], layer.window)
            keys, values = (tensor.index_select(0, row_indices) for tensor in updated[-2:])
            return attend(layer, keys, values, biases[layer.window])

        with self.attending(attention):
            return [self.model(input_ids, position_ids=positions, use_cache=False).logits, *updated]


def build(checkpoint: Checkpoint, options: ExportOptions, context: int) -> Graphs:
    geometry = survey(checkpoint, options, context)
    shape = (3, geometry.kv_heads, context, geometry.head_size)
    cache = [torch.empty(shape, dtype=cache_dtype(geometry)) for _ in range(2 * geometry.layers)]
    batch = {0: "batch"}
    signature = Signature(
        example=(torch.zeros(2, 5, dtype=torch.int64), torch.tensor([0, 3]), torch.tensor([2, 0]), cache),
        dynamic_shapes=({0: "batch", 1: "tokens"}, batch, batch, [{0: "rows"}] * len(cache)),
        inputs=["input_ids", "write_offsets", "row_indices", *geometry.shape.cache_names("cache")],
        outputs=["logits", *geometry.shape.cache_names("updated")],
    )
    model = trace(checkpoint, _Step(checkpoint.model), signature, context, options.opset)
    lower_experts(model)
    return Graphs({GRAPH: model}, geometry)
