"""The one list of the forms that a graph can take. `--help` reads it, so it imports nothing heavy."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal


@dataclass(frozen=True)
class LayoutTraits:
    # Code is named, for `pkgutil.resolve_name`, because the builders import torch.
    builder: str
    runner: str
    oldest_opset: int | None = None  # Only for a layout of standard operators.
    max_context: int | None = None  # The default, where the graph fixes the length.
    guess_length: int | None = None  # The default, where the graph fixes the tokens in a step.

    @property
    def portable(self) -> bool:
        """Whether it uses standard operators only, and so comes in fp32 and fp16."""
        return self.oldest_opset is not None


LAYOUTS = {
    "packed": LayoutTraits(
        "tokenmill.exporter.layouts.packed:build", "tokenmill.runtime.backends.packed:PackedRunner"
    ),
    "dynamic": LayoutTraits(
        "tokenmill.exporter.layouts.dynamic:build",
        "tokenmill.runtime.backends.probing:open_probed",
        oldest_opset=18,
    ),
    "static": LayoutTraits(
        "tokenmill.exporter.layouts.static:build",
        "tokenmill.runtime.backends.static:StaticRunner",
        oldest_opset=18,
        max_context=2048,
    ),
    "blocks": LayoutTraits(
        "tokenmill.exporter.layouts.blocks:build",
        "tokenmill.runtime.backends.blocks:BlocksRunner",
        oldest_opset=15,
        max_context=512,
        guess_length=5,
    ),
}
DEFAULT_LAYOUT = "packed"

if TYPE_CHECKING:  # A type checker cannot follow a computed Literal. pydantic can.
    Layout = str
else:
    Layout = Literal[*LAYOUTS]


def traits_of(layout: str) -> LayoutTraits:
    """Another tool's graph is run as the dynamic layout is."""
    return LAYOUTS["dynamic" if layout == "foreign" else layout]
