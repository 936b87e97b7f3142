"""The Decoder for each layout of graph."""

from collections.abc import Callable

from tokenmill.runtime.backends.blocks import BlocksDecoder
from tokenmill.runtime.backends.packed import PackedDecoder
from tokenmill.runtime.backends.probing import open_probed
from tokenmill.runtime.backends.static import StaticDecoder
from tokenmill.runtime.decoder import GraphDecoder, RunnerConfig

DECODERS: dict[str, Callable[[RunnerConfig], GraphDecoder]] = {
    "packed": PackedDecoder,
    "dynamic": open_probed,
    "foreign": open_probed,
    "static": StaticDecoder,
    "blocks": BlocksDecoder,
}
