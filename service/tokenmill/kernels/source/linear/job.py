"""What the tasks of one run of Linear share."""

from typing import NamedTuple

from tokenmill.kernels.operators import LinearAttributes
from tokenmill.kernels.source.language.pointers import Pointer
from tokenmill.kernels.source.norm import Norm

NO_ROW = -1


class Matrices(NamedTuple):
    panels: Pointer
    scales: Pointer
    offsets: Pointer
    bias: Pointer
    lines: int  # In a panel.
    columns: int  # Of 64 outputs each. A gated column has two panels.


class Activations(NamedTuple):
    """One row for each token and choice of expert, sorted by expert. Then the rows of rounding errors."""

    words: Pointer
    stride: int
    size: int  # How many rows there are, without those of errors.
    steps: Pointer  # The value of one unit in each row.
    results: Pointer  # For each row, the row of the output that it becomes.
    error_rows: Pointer  # For each row, the row that holds its rounding error, or NO_ROW.


class Job(NamedTuple):
    given: LinearAttributes
    x: Pointer
    width: int
    results_per_input: int
    norm: Norm
    matrices: Matrices
    rows: Activations
    bands: Pointer  # Three numbers for each: its matrix, its first row, and the row after its last.
    slices: int  # Above 1, the tiles' sums come from `partial_sums`.
    partial_sums: Pointer
    residual: Pointer
    out: Pointer
