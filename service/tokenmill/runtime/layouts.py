"""The Decoder for each layout of graph."""

from collections.abc import Callable

from tokenmill.runtime.blocks import BlocksDecoder
from tokenmill.runtime.decoder import GraphDecoder, Placement
from tokenmill.runtime.growing import GrowingDecoder
from tokenmill.runtime.packed import PackedDecoder
from tokenmill.runtime.static import StaticDecoder

DECODERS: dict[str, Callable[[Placement], GraphDecoder]] = {
    "packed": PackedDecoder,
    "dynamic": GrowingDecoder,
    "foreign": GrowingDecoder,
    "static": StaticDecoder,
    "blocks": BlocksDecoder,
}
