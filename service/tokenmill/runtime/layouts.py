"""The Decoder for each layout of graph."""

from collections.abc import Callable

from tokenmill.runtime.blocks import BlocksDecoder
from tokenmill.runtime.decoder import GraphDecoder, Placement
from tokenmill.runtime.packed import PackedDecoder
from tokenmill.runtime.probing import open_probed
from tokenmill.runtime.static import StaticDecoder

DECODERS: dict[str, Callable[[Placement], GraphDecoder]] = {
    "packed": PackedDecoder,
    "dynamic": open_probed,
    "foreign": open_probed,
    "static": StaticDecoder,
    "blocks": BlocksDecoder,
}
