"""Opens the Decoder that fits a graph's layout."""

from collections.abc import Callable

from tokenmill.runtime.decoder import GraphDecoder, Placement
from tokenmill.runtime.packed import PackedDecoder

DECODERS: dict[str, Callable[[Placement], GraphDecoder]] = {
    "packed": PackedDecoder,
}
