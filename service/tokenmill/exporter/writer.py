"""Lowers traced graphs to a precision, stores them, and opens what it stored."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir
from torch import Tensor

from tokenmill.cache.driver import Driver
from tokenmill.exporter.load.checkpoint import Checkpoint
from tokenmill.exporter.passes.editor import Graphs
from tokenmill.exporter.passes.kernels.attention import choose_cache
from tokenmill.exporter.passes.kernels.linear import KernelLinears
from tokenmill.exporter.passes.linear import lower_linears
from tokenmill.exporter.passes.old_opsets import TORCH_OPSET, downgrade
from tokenmill.exporter.verify.check import ROWS
from tokenmill.exports.messages import ChildJob
from tokenmill.memory_hints import forget_mapped_weights, return_free_memory
from tokenmill.runtime.layouts import open_runner
from tokenmill.runtime.runner import RunnerConfig
from tokenmill.store.layouts import LAYOUTS
from tokenmill.store.manifest import GRAPH, PrecisionPlan, Signature
from tokenmill.store.state import CacheType, ModelShape


@dataclass
class Writer:
    job: ChildJob
    checkpoint: Checkpoint
    graphs: Graphs
    context: int
    shape: ModelShape = field(init=False)  # Of what was written last.

    def write(self, plan: PrecisionPlan, samples: Mapping[str, Tensor]) -> None:
        """A paged cache starts out in its most exact type."""
        options, projections = self.job.pinned.options, self.checkpoint.projections
        portable = LAYOUTS[str(options.layout)].portable
        assert options.precision
        forget_mapped_weights()
        for name, traced in self.graphs.files.items():
            model = traced.clone()
            if geometry := self.graphs.geometry:
                lower_linears(model, projections, options.precision == "fp16", portable)
                self.shape = geometry.shape
            else:
                KernelLinears(model, projections, options.precision, plan, samples).lower()
                self.shape = choose_cache(
                    model, "float32" if options.precision == "fp32" else "int16", self.context
                )
            if options.opset and options.opset < TORCH_OPSET:
                downgrade(model, options.opset)
            # Aligned, so that vectors are read in place and never straddle cache lines.
            ir.save(
                model,
                self.job.folder / name,
                external_data=f"{name}.data",
                size_threshold_bytes=1024,
                alignment=4096,
                align_threshold=0,
            )
            if portable:
                onnx.checker.check_model(self.job.folder / name)
        return_free_memory()

    def use_cache(self, cache_type: CacheType) -> None:
        model = self.stored_graph()
        self.shape = choose_cache(model, cache_type, self.context)
        ir.save(model, self.job.folder / GRAPH)

    def stored_graph(self) -> ir.Model:
        return ir.load(self.job.folder / GRAPH)

    def open(self) -> Driver:
        return_free_memory()  # Such as the weights of the runner that was opened before.
        forget_mapped_weights()
        options = self.job.pinned.options
        config = RunnerConfig(
            self.job.folder / GRAPH, self.shape, ROWS, self.context, exact=options.precision == "fp32"
        )
        return Driver(open_runner(str(options.layout), config))

    def signatures(self) -> dict[str, Signature]:
        return {
            name: Signature(inputs=_types(model.graph.inputs), outputs=_types(model.graph.outputs))
            for name, model in self.graphs.files.items()
        }


def _types(values: Iterable[ir.Value]) -> dict[str, str]:
    return {str(value.name): f"{value.dtype}{value.shape}".lower() for value in values}
