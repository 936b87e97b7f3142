"""Gets a graph's weights into this process. A mapped file that is cut short would end it with SIGBUS."""

from pathlib import Path

import numpy as np

from tokenmill.errors import ModelFolderError
from tokenmill.memory_hints import reserve


def data_files(graph: Path) -> dict[str, Path]:
    """The files that hold a graph's weights, by the names that it calls them."""
    names = {f"{graph.name}.data"}
    if not graph.with_name(*names).exists():
        import onnx_ir as ir  # Slow to import, and our own graphs do not need it.

        tensors = (value.const_value for value in ir.load(graph).graph.initializers.values())
        names = {str(tensor.location) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}
    return {name: graph.parent / name for name in names if (graph.parent / name).stat().st_size}


def read_weights(path: Path) -> np.ndarray:
    """Onto huge pages, since every step reads them all."""
    with path.open("rb") as file:
        memory = reserve(path.stat().st_size, huge=True)
        if file.readinto(memory) != len(memory):
            raise ModelFolderError(f"{path} was cut short while it was read.")
    return np.frombuffer(memory, np.uint8)
