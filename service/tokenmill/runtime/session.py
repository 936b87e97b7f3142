"""ONNX Runtime sessions. All of a process's sessions share one thread pool."""

import os
from functools import cache
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when onnxruntime is imported.

import onnxruntime as ort

from tokenmill.errors import ModelFolderError
from tokenmill.machine import allowed_cpus

__all__ = ["open_session", "ort", "use_threads"]

_threads: int | None = None

# The first is slower than the two nodes it replaces. The others would change the verified arithmetic.
_UNWANTED_FUSIONS = ["SkipLayerNormFusion", "MatMulScaleFusion", "DynamicQuantizeMatMulFusion"]


def use_threads(threads: int) -> None:
    """Sizes the pool. ONNX Runtime allows that once, so call this before the first session opens."""
    global _threads
    _threads = threads


@cache
def _start_pool() -> None:
    ort.set_global_thread_pool_sizes(_threads or allowed_cpus(), 1)


def open_session(graph: Path) -> ort.InferenceSession:
    _start_pool()
    options = ort.SessionOptions()
    options.use_per_session_threads = False
    options.enable_mem_pattern = False  # It keeps a plan per input shape, and shapes rarely repeat.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.log_severity_level = 4  # Errors are raised as well as logged.
    # Without VNNI, x86's int8 kernel saturates and is silently wrong. This picks an exact one there.
    options.add_session_config_entry("session.x64quantprecision", "1")
    try:
        return ort.InferenceSession(
            graph, options, providers=["CPUExecutionProvider"], disabled_optimizers=_UNWANTED_FUSIONS
        )
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise ModelFolderError(f"ONNX Runtime cannot load {graph}: {error}") from error
