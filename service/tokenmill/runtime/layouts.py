"""Opens the Decoder that fits a graph's layout."""

from collections.abc import Callable

from tokenmill.runtime.decoder import Decoder, Placement
from tokenmill.runtime.packed import PackedDecoder

DECODERS: dict[str, Callable[[Placement], Decoder]] = {
    "packed": PackedDecoder,
}
