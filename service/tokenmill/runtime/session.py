"""Sessions of stock operators, and the threads that every session gets."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when onnxruntime is imported.

import numpy as np
import onnxruntime as ort

from tokenmill.errors import ModelFolderError, TokenmillError
from tokenmill.failures import explain
from tokenmill.machine import allowed_cpus
from tokenmill.runtime.weights import data_files
from tokenmill.store.options import Precision

__all__ = [
    "INSTALL_CUDA",
    "USUAL_PRECISION",
    "Provider",
    "Threads",
    "choose_provider",
    "load_error",
    "open_session",
    "ort",
    "session_threads",
    "share_one_pool",
    "use_threads",
]

Provider = Literal["cpu", "cuda"]
USUAL_PRECISION: dict[str, Precision] = {"cpu": "int8", "cuda": "fp16"}

_CUDA = "CUDAExecutionProvider"
INSTALL_CUDA = (
    'Run `pip uninstall -y onnxruntime && pip install "onnxruntime-gpu[cuda,cudnn]>=1.32" cuda-bindings`'
)
_HEAVY = ("MatMul", "Gemm", "Attention")
# The first is slower than the two nodes it replaces. The others would change the verified arithmetic.
_UNWANTED_FUSIONS = ["SkipLayerNormFusion", "MatMulScaleFusion", "DynamicQuantizeMatMulFusion"]

# Multiplies rows of two uint8 by (127, 127). It is a file because onnx takes half a second to import.
INT8_PROBE = Path(__file__).with_name("int8_probe.onnx")

_threads: int | None = None
_one_pool, _spin = False, True


def use_threads(threads: int | None, spin: bool = True) -> int:
    """Sets the threads of the sessions to come, and says how many they get."""
    global _threads, _spin
    if not _one_pool:
        _threads, _spin = threads or _threads or allowed_cpus(), spin
    return _threads or 1


def share_one_pool(threads: int | None) -> int:
    """Only for a process of our own: after this, ONNX Runtime refuses any session with a pool of its own."""
    global _one_pool
    ort.set_global_thread_pool_sizes(size := use_threads(threads), 1)
    _one_pool = True
    return size


@dataclass(frozen=True)
class Threads:
    """A pool of one session's own."""

    count: int
    spin: bool = True

    @property
    def settings(self) -> dict[str, str]:
        # Between runs, the cores belong to the event loop and to other models' pools.
        return {"session.intra_op.allow_spinning": str(int(self.spin)), "session.force_spinning_stop": "1"}


def session_threads() -> Threads:
    return Threads(_threads or allowed_cpus(), _spin)


def _options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.use_per_session_threads = not _one_pool
    if not _one_pool:
        options.intra_op_num_threads = session_threads().count
        for key, value in session_threads().settings.items():
            options.add_session_config_entry(key, value)
    return options


@cache
def choose_provider(asked: str) -> Provider:
    """`auto` means CUDA wherever its package is installed, so that a broken driver is an error."""
    installed = _CUDA in ort.get_available_providers()
    if asked == "cpu" or (asked == "auto" and not installed):
        return "cpu"
    if not installed:
        raise TokenmillError(f"This onnxruntime has no CUDA provider. {INSTALL_CUDA}.")
    ort.preload_dlls()  # The CUDA libraries that pip installed.
    return "cuda"


@cache
def int8_saturates() -> bool:
    """Without VNNI, x86's fast int8 kernel adds pairs of products in 16 bits, and is silently wrong."""
    session = ort.InferenceSession(INT8_PROBE, _options(), providers=["CPUExecutionProvider"])
    largest = ({"a": np.full((rows, 2), 255, np.uint8)} for rows in (1, 8))
    return any((session.run(None, inputs)[0] != 2 * 255 * 127).any() for inputs in largest)


def open_session(graph: Path, provider: Provider = "cpu") -> ort.InferenceSession:
    options = _options()
    options.enable_mem_pattern = False  # It keeps a plan per input shape, and shapes rarely repeat.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.log_severity_level = 4  # Errors are raised as well as logged.
    # The exact kernel is half as fast, so it is only for CPUs that need it.
    options.add_session_config_entry("session.x64quantprecision", str(int(int8_saturates())))
    options.add_session_config_entry("session.record_ep_graph_assignment_info", str(int(provider == "cuda")))
    providers = [_CUDA] if provider == "cuda" else ["CPUExecutionProvider"]
    try:
        # ONNX Runtime copies what it is handed, where it would map what it opened itself.
        weights = {name: np.memmap(path, mode="r") for name, path in data_files(graph).items()}
        sizes = [len(data) for data in weights.values()]
        if weights:
            options.add_external_initializers_from_files_in_memory([*weights], [*weights.values()], sizes)
        session = ort.InferenceSession(
            graph, options, providers=providers, disabled_optimizers=_UNWANTED_FUSIONS, enable_fallback=False
        )
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise load_error(graph, error) from error
    if session.get_providers()[0] != providers[0]:  # It only warns of that.
        raise TokenmillError(f"CUDA did not load. Check the driver with nvidia-smi. {INSTALL_CUDA}.")
    if provider == "cuda" and (left := heavy_operators_off(_CUDA, session)):
        raise ModelFolderError(
            f"CUDA cannot run {left[0]} in {graph}. Export in fp16, or use --provider cpu."
        )
    return session


def load_error(graph: Path, error: Exception) -> ModelFolderError:
    return ModelFolderError(explain(error) or f"ONNX Runtime cannot load {graph}: {error}")


def heavy_operators_off(provider: str, session: ort.InferenceSession) -> list[str]:
    """ONNX Runtime silently gives the CPU whatever a provider lacks."""
    others = [part for part in session.get_provider_graph_assignment_info() if part.ep_name != provider]
    kinds = {node.op_type for part in others for node in part.get_nodes()}
    return sorted(kind for kind in kinds if any(word in kind for word in _HEAVY))
