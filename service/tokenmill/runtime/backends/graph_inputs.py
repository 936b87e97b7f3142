"""Reads what a growing-cache graph asks for from its own signature, whichever tool wrote it."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.errors import ModelFolderError
from tokenmill.runtime.session import ort
from tokenmill.store.state import ModelShape

_CACHE = re.compile(
    r"(?=.*(?:past|present|cache|output))(?=.*?(?P<layer>\d+))(?=.*(?<![a-z])(?P<kind>key|value)s?(?![a-z]))"
)
_PREFIXES = re.compile(r"past_key_values?|key_values?")
_PLAIN = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "cache_position",
    "use_cache_branch",
    "num_logits_to_keep",
    "logits_to_keep",
)
_TYPES = {"float": np.float32, "float16": np.float16, "int64": np.int64, "int32": np.int32, "bool": np.bool_}


@dataclass(frozen=True)
class Port:
    name: str
    dtype: Any
    shape: list[int | str | None]


class GraphInputs:
    def __init__(self, session: ort.InferenceSession, shape: ModelShape) -> None:
        inputs = [_port(value) for value in session.get_inputs()]
        self.plain = {port.name: port for port in inputs if port.name in _PLAIN}
        self.pasts = _caches([port for port in inputs if port.name not in _PLAIN])
        if odd := [port.name for port in inputs if port not in (*self.plain.values(), *self.pasts)]:
            raise ModelFolderError(f"The graph needs the input {odd[0]!r}, which Tokenmill cannot feed.")
        outputs = [_port(value) for value in session.get_outputs()]
        self.logits = next((port for port in outputs if port.name == "logits"), outputs[0])
        width = self.logits.shape[-1] if self.logits.shape else None
        self.vocabulary = width if isinstance(width, int) else shape.vocabulary
        self.presents = _caches(outputs)
        if "input_ids" not in self.plain or not len(self.pasts) == len(self.presents) == 2 * len(
            shape.layers
        ):
            raise ModelFolderError(
                f"A decoder needs input_ids, and a key and a value in and out for each of "
                f"{len(shape.layers)} layers. "
                f"This graph has {len(self.pasts)} in and {len(self.presents)} out."
            )
        for port in self.pasts:
            if len(port.shape) != 4 or isinstance(port.shape[2], int):
                raise ModelFolderError(
                    f"The input {port.name!r} is not shaped [batch, heads, any length, size]."
                )
        # From the config, for the sizes that the graph leaves open.
        self._usual = [
            (layer.kv_heads, size) for layer in shape.layers for size in (layer.key_size, layer.value_size)
        ]

    def empty_cache(self) -> list[np.ndarray]:
        """For one row: `[heads, 0, head_size]` each."""
        sizes = [
            [
                size if isinstance(size, int) else usual
                for size, usual in zip(port.shape[1::2], usuals, strict=True)
            ]
            for port, usuals in zip(self.pasts, self._usual, strict=True)
        ]
        return [
            np.zeros((heads, 0, size), port.dtype)
            for (heads, size), port in zip(sizes, self.pasts, strict=True)
        ]

    def feed(
        self, ids: np.ndarray, mask: np.ndarray, starts: np.ndarray, logits: int
    ) -> dict[str, np.ndarray]:
        """All inputs but the cache. Positions are those of the tokens being fed."""
        count, total = ids.shape[1], mask.shape[1]
        values: dict[str, Any] = {
            "input_ids": ids,
            "attention_mask": mask,
            "position_ids": starts[:, None] + np.arange(count),
            "cache_position": np.arange(total - count, total),
            "use_cache_branch": total > count,
            "num_logits_to_keep": logits,
            "logits_to_keep": logits,
        }
        return {
            name: np.array(values[name], port.dtype, ndmin=len(port.shape))
            for name, port in self.plain.items()
        }


def _port(value: ort.NodeArg) -> Port:
    return Port(value.name, _TYPES.get(value.type.removeprefix("tensor(").removesuffix(")")), value.shape)


def _caches(ports: list[Port]) -> list[Port]:
    """Layer by layer, keys first."""
    matches = [(_CACHE.match(_PREFIXES.sub("cache", port.name)), port) for port in ports if port.dtype]
    ordered = {(int(match["layer"]), match["kind"]): port for match, port in matches if match}
    return [ordered[place] for place in sorted(ordered)]
