"""What the layouts of standard operators share: attention, written out in plain torch."""

from typing import Any

import torch
from torch import Tensor

from tokenmill.errors import ExportError
from tokenmill.exporter.load.checkpoint import Checkpoint
from tokenmill.exporter.trace.forward import Attending, Step, swapped
from tokenmill.store.manifest import Geometry
from tokenmill.store.options import ExportOptions

HIDDEN = -1e30  # Added to the score of a key that a query may not see.


def cache_dtype(geometry: Geometry) -> torch.dtype:
    return torch.float16 if geometry.cache_type == "float16" else torch.float32


def causal_bias(query_places: Tensor, key_places: Tensor, window: int) -> Tensor:
    """`[batch, 1, queries, keys]`, from `[batch, queries]` and `[batch, keys]`."""
    distance = query_places[:, None, :, None] - key_places[:, None, None, :]
    hidden = (distance < 0) | (distance >= window) if window else distance < 0
    return hidden.float() * HIDDEN


def attend(layer: Attending, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """Query heads that share a cache head go in as extra queries, so the cache is never repeated."""
    batch, heads, tokens, size = layer.query.shape
    grouped = layer.query.reshape(batch, keys.shape[1], -1, size)
    scores = ((grouped * layer.scale) @ keys.float().transpose(2, 3)).reshape(batch, heads, tokens, -1)
    if layer.softcap:
        scores = (scores / layer.softcap).tanh() * layer.softcap
    weights = (scores + bias).softmax(dim=-1).reshape(batch, keys.shape[1], -1, keys.shape[2])
    return (weights @ values.float()).reshape(batch, heads, tokens, size).transpose(1, 2).contiguous()


class _Survey(Step):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.layers: list[Attending] = []

    def attend(self, layer: Attending) -> Tensor:
        self.layers.append(layer)
        return layer.query.transpose(1, 2).contiguous()


def survey(checkpoint: Checkpoint, options: ExportOptions, context: int) -> Geometry:
    """The cache's shape, seen in a dry run, since the example inputs must have it."""
    step = _Survey(checkpoint.model)
    with swapped(checkpoint, step, context), torch.no_grad():
        logits = checkpoint.model(torch.zeros(1, 2, dtype=torch.int64), use_cache=False).logits
    sizes = {(layer.query.shape[1], layer.key.shape[1], layer.key.shape[3]) for layer in step.layers}
    if len(sizes) != 1:
        raise ExportError("This architecture is not supported: its layers differ in the size of their cache.")
    heads, kv_heads, head_size = sizes.pop()
    return Geometry(
        layers=len(step.layers),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=logits.shape[-1],
        context=context,
        cache_type="float16" if options.precision == "fp16" else "float32",
    )
