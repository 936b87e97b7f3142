"""Where each layer's keys and values are within a page. The export and the runner must agree on it."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.kernels.formats import LANES, PAGE_TOKENS, Plane, plane_of
from tokenmill.store.state import LayerState, ModelShape


class PageLayout:
    """Layers with one sliding window share a page, since they let go of it together."""

    def __init__(self, shape: ModelShape) -> None:
        self.words: dict[int, int] = {}  # In a page, by window.
        self.first_words: list[int] = []  # By layer.
        for layer in shape.layers:
            self.first_words.append(first := self.words.get(layer.window, 0))
            self.words[layer.window] = first + layer.kv_heads * _plane(layer).words


def table_input(window: int) -> str:
    return f"table.{window}"


def cache_input(window: int) -> str:
    return f"cache.{window}"


def decode_pages(layer: LayerState, pages: NDArray[np.int32]) -> list[NDArray[np.floating]]:
    """The keys and the values, `[kv_heads, tokens, size]`, from `[pages, words from the layer's first]`."""
    plane = _plane(layer)
    planes = pages[:, : layer.kv_heads * plane.words].reshape(len(pages), layer.kv_heads, -1).swapaxes(0, 1)

    def part(start: int, end: int, dtype: str, *shape: int) -> np.ndarray:
        return planes[..., start:end].copy().view(dtype).reshape(*planes.shape[:2], *shape)

    per_word = 32 // layer.bits
    keys = part(plane.keys, plane.values, layer.cache_type, -1, PAGE_TOKENS, per_word)
    values = part(plane.values, plane.words, layer.cache_type, -1, PAGE_TOKENS // per_word, LANES, per_word)
    by_token = (*planes.shape[:2], PAGE_TOKENS, -1)
    steps, units = (part(at, at + LANES, "float32", -1, 1) for at in (plane.key_steps, plane.value_units))
    with np.errstate(all="ignore"):  # Stale slots hold anything.
        rotated = (
            keys.swapaxes(2, 3).reshape(by_token) * steps,
            values.transpose(0, 1, 3, 5, 2, 4).reshape(by_token) / units,
        )
        lanes = np.arange(LANES)
        hadamard = (-1.0) ** np.bitwise_count(lanes[:, None] & lanes) / LANES**0.5
        shape = (layer.kv_heads, len(pages) * PAGE_TOKENS, -1)
        return [(x.reshape(-1, LANES) @ hadamard).reshape(shape)[..., : layer.key_size] for x in rotated]


def _plane(layer: LayerState) -> Plane:
    return plane_of(layer.key_size, layer.bits)
