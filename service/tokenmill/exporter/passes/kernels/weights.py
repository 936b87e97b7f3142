"""Stores matrices as panels. Each is read, rounded and forgotten while the graph is saved."""

from dataclasses import dataclass
from functools import cache

import onnx_ir as ir
import torch
from torch import Tensor

from tokenmill.exporter.passes.editor import Editor
from tokenmill.exporter.passes.matrix import Matrix
from tokenmill.exporter.quantize.panels import in_panel_order, to_panels
from tokenmill.kernels.formats import LANES, blocks_in, lines_in


@dataclass(frozen=True)
class Weights:
    """One matrix, or one for each expert."""

    matrices: list[Matrix]
    bits: int
    gated: bool = False
    sample: Tensor | None = None  # Of the input, to guide rounding to 4 bits.

    @property
    def outputs(self) -> int:
        return self.matrices[0].outputs // (1 + self.gated)

    def store(self, editor: Editor) -> dict[str, ir.Value]:
        """The operator's inputs, by name."""
        count, panels = len(self.matrices), blocks_in(self.outputs) * (1 + self.gated)
        lines, columns = lines_in(self.matrices[0].inputs, self.bits), (count, panels * LANES)

        @cache
        def rounded() -> dict[str, Tensor]:
            parts = [
                to_panels(in_panel_order(m.weight(), self.gated), self.bits, self.sample)
                for m in self.matrices
            ]
            return {name: torch.stack([vars(part)[name] for part in parts]) for name in vars(parts[0])}

        inputs = {
            "scales": editor.weight(lambda: rounded()["scales"], ir.DataType.FLOAT, *columns),
            "offsets": editor.weight(lambda: rounded()["offsets"], ir.DataType.INT32, *columns),
            "panels": editor.weight(
                lambda: rounded().pop("words"), ir.DataType.INT32, count, panels, lines, LANES
            ),
        }
        if (bias := self.matrices[0].bias) is not None:
            inputs["bias"] = editor.constant(in_panel_order(bias, self.gated).numpy())
        return inputs
