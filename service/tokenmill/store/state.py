"""What a model remembers of the tokens that it has seen, layer by layer."""

from typing import Literal

from tokenmill.errors import ModelFolderError
from tokenmill.store.options import Record

CacheType = Literal["float32", "float16", "int16", "int8"]
_ELEMENT_BYTES: dict[CacheType, int] = {"float32": 4, "float16": 2, "int16": 2, "int8": 1}


class LayerState(Record):
    kind: Literal["attention"] = "attention"
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    cache_type: CacheType = "float32"
    window: int = 0  # A query sees this many tokens, itself included. 0 if the cache must keep them all.
    shared_with: int | None = None  # The earlier layer whose keys and values this one reads.

    @property
    def bits(self) -> int:
        return 8 * _ELEMENT_BYTES[self.cache_type]

    @property
    def key_bytes(self) -> int:
        """Of one head, for one token."""
        return self.key_size * _ELEMENT_BYTES[self.cache_type]

    @property
    def token_bytes(self) -> int:
        elements = self.kv_heads * (self.key_size + self.value_size) if self.shared_with is None else 0
        return elements * _ELEMENT_BYTES[self.cache_type]


class ModelShape(Record):
    layers: tuple[LayerState, ...]
    vocabulary: int
    context: int
    paged: bool = False  # Whether the graph is made of our own operators.
    folded: bool = False  # Whether the packed layout's decode lane folds query heads into slots.

    @property
    def token_bytes(self) -> int:
        return sum(layer.token_bytes for layer in self.layers)

    def uniform_layer(self) -> LayerState:
        """For a runner that keeps the keys and values of all layers in one array."""
        first = self.layers[0]
        if first.key_size != first.value_size or any(layer != first for layer in self.layers):
            raise ModelFolderError("This layout needs keys and values of one size in every layer.")
        return first

    def cache_names(self, prefix: str) -> list[str]:
        """What graphs call their cache tensors."""
        owners = (index for index, layer in enumerate(self.layers) if layer.shared_with is None)
        return [f"{prefix}.{index}.{kind}" for index in owners for kind in ("key", "value")]
