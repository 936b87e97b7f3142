"""The C functions that the compiled library offers."""

from typing import Any

from numba import cfunc, float32, float64, int32, int64, types

from tokenmill.kernels import operators
from tokenmill.kernels.source import sampling
from tokenmill.kernels.source.attention.operator import attention_operator
from tokenmill.kernels.source.context import context_of
from tokenmill.kernels.source.embedding import embedding_operator
from tokenmill.kernels.source.language.primitives import OPTIONS
from tokenmill.kernels.source.linear.operator import linear_operator
from tokenmill.kernels.source.norm import norm_operator

_FLOATS, _IDS = types.CPointer(float32), types.CPointer(int32)
_OPERATORS = {
    operators.LINEAR.name: linear_operator,
    operators.NORM.name: norm_operator,
    operators.EMBEDDING.name: embedding_operator,
    operators.PAGED_ATTENTION.name: attention_operator,
}
_SAMPLING: list[tuple[Any, Any]] = [
    (sampling.best, int64(_FLOATS, int64)),
    (sampling.top_k, int64(_FLOATS, int64, int64, _IDS, _FLOATS)),
    (sampling.weigh, float64(_FLOATS, int64, float64, float64, _FLOATS)),
    (sampling.top_p, int64(_IDS, _FLOATS, int64, float64, float64, float64)),
    (sampling.draw, int64(_FLOATS, int64, float64)),
]


def compile_entries() -> dict[str, Any]:
    entries = {name: _kernel_compute(operator) for name, operator in _OPERATORS.items()}
    return entries | {f.__name__: cfunc(signature, **OPTIONS)(f.py_func) for f, signature in _SAMPLING}


def _kernel_compute(operator: Any) -> Any:
    """OrtCustomOp's KernelComputeV2."""
    return cfunc(int64(int64, int64), **OPTIONS)(lambda node, handle: operator(context_of(node, handle)))
