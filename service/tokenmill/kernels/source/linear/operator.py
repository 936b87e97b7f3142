"""Checks Linear's inputs, groups the tokens by expert, and hands out the tasks."""

from numba import float32, int32, int64

from tokenmill.kernels.formats import FLOAT_BITS, LANES, blocks_in, lines_in
from tokenmill.kernels.operators import WIDEST_ROW, LinearAttributes
from tokenmill.kernels.source.context import (
    OK,
    Context,
    Tensor,
    absent_or_sized,
    failure,
    for_each,
    input_of,
    output_of,
)
from tokenmill.kernels.source.language.pointers import (
    Pointer,
    address,
    allocate,
    c_string,
    free,
    pointer,
)
from tokenmill.kernels.source.language.primitives import kernel
from tokenmill.kernels.source.language.records import by_reference, record_at
from tokenmill.kernels.source.linear.job import NO_ROW, Activations, Job, Matrices
from tokenmill.kernels.source.linear.multiply import multiply, multiply_slice
from tokenmill.kernels.source.linear.quantize import quantize_row
from tokenmill.kernels.source.norm import PARALLEL_FROM, Norm
from tokenmill.kernels.tasks import band_rows, ceiling, depth_slices

_PARALLEL_FROM_PRODUCTS = 50_000


@kernel
def linear_operator(context: Context) -> int:
    given = record_at(context.attributes, LinearAttributes)
    x, panels = input_of(context, 0, float32), input_of(context, 1, int32)
    scales, offsets, bias = (
        input_of(context, 2, float32),
        input_of(context, 3, int32),
        input_of(context, 4, float32),
    )
    gain, shift, residual = (
        input_of(context, 5, float32),
        input_of(context, 6, float32),
        input_of(context, 7, float32),
    )
    positions, experts = input_of(context, 8, int64), input_of(context, 9, int64)
    if not (
        x.rank
        and 0 < x.width <= WIDEST_ROW
        and absent_or_sized(gain, x.width)
        and absent_or_sized(shift, x.width)
    ):
        return failure(
            context, c_string("The input is too wide, or its norm's gain or shift does not fit it.")
        )

    lines, columns = lines_in(x.width, given.bits), blocks_in(given.output_size)
    matrices = scales.size // (columns * (1 + given.gated) * LANES)
    whole = matrices and scales.size == matrices * columns * (1 + given.gated) * LANES == offsets.size
    if not (whole and panels.size == scales.size * lines and absent_or_sized(bias, scales.size)):
        return failure(
            context, c_string("The panels, scales, offsets or bias do not fit the input and output.")
        )

    inputs = x.size // x.width
    rows, choices = (experts.size, max(1, experts.width)) if experts.rank else (inputs, 1)
    if (
        rows >= 2**24
        or (inputs != rows and inputs * choices != rows)
        or not absent_or_sized(positions, rows // choices)
    ):
        return failure(context, c_string("The experts or positions do not fit the input."))
    if not absent_or_sized(residual, rows * given.output_size):
        return failure(context, c_string("The residual does not fit the output."))
    for row in range(experts.size):
        if not 0 <= experts.data[row] < matrices:
            return failure(context, c_string("A token is routed to an expert that does not exist."))
    leading, axes = (experts.shape, experts.rank) if experts.rank else (x.shape, x.rank - 1)
    out, status = output_of(context, leading, axes, given.output_size)
    if status != OK or not rows:
        return status

    plan_words = 8 * rows + matrices
    plan = allocate(plan_words)
    if not address(plan):
        return failure(context, c_string("There is no memory left."))
    results, error_rows, steps, bands = plan, plan + rows, plan + 2 * rows, plan + 4 * rows
    height = band_rows(rows, columns, context.threads)
    tasks = columns * _group(experts, rows, matrices, height, results, bands, plan + 7 * rows)
    all_rows = _add_error_rows(positions, given.bits, rows, choices, results, error_rows)
    slices = 1 if given.bits == FLOAT_BITS else depth_slices(tasks, lines, context.threads)
    stride = lines_in(x.width, max(8, given.bits))
    partial_words = slices * rows * scales.size // matrices if slices > 1 else 0
    words = allocate(all_rows * stride + partial_words)
    if address(words):
        job = Job(
            given,
            x.data,
            x.width,
            rows // inputs,
            Norm(given.norm, given.epsilon, gain.data, shift.data),
            Matrices(panels.data, scales.data, offsets.data, bias.data, lines, columns),
            Activations(words, stride, rows, pointer(steps, float32), results, error_rows),
            bands,
            slices,
            words + all_rows * stride,
            residual.data,
            out,
        )
        _run(context, by_reference(job), tasks)
    else:
        status = failure(context, c_string("There is no memory left."))
    free(words, all_rows * stride + partial_words)
    free(plan, plan_words)
    return status


@kernel
def _run(context: Context, job: Job, tasks: int) -> None:
    values, results = job.rows.size * job.width, job.rows.size * job.given.output_size
    for_each(context, quantize_row, job, job.rows.size, values >= PARALLEL_FROM)
    parallel = values * job.given.output_size >= _PARALLEL_FROM_PRODUCTS
    if job.slices > 1:
        for_each(context, multiply_slice, job, tasks * job.slices, parallel)
        parallel = results * job.slices >= PARALLEL_FROM
    for_each(context, multiply, job, tasks, parallel)


@kernel
def _group(
    experts: Tensor, rows: int, matrices: int, height: int, results: Pointer, bands: Pointer, ends: Pointer
) -> int:
    """Sorts the rows by their matrix, and cuts each matrix's rows into bands. Says how many there are."""
    for matrix in range(matrices):
        ends[matrix] = 0
    for row in range(rows):
        ends[experts.data[row] if experts.size else 0] += 1
    start = count = 0
    for matrix in range(matrices):
        end = start + ends[matrix]
        for band in range(ceiling(end - start, height)):
            top = start + band * height
            bands[3 * count], bands[3 * count + 1], bands[3 * count + 2] = matrix, top, min(top + height, end)
            count += 1
        ends[matrix], start = start, end
    for row in range(rows):
        matrix = experts.data[row] if experts.size else 0
        results[ends[matrix]] = row
        ends[matrix] += 1
    return count


@kernel
def _add_error_rows(
    positions: Tensor, bits: int, rows: int, choices: int, results: Pointer, error_rows: Pointer
) -> int:
    """Says how many rows there are with them."""
    count = rows
    for row in range(rows):
        error_rows[row] = NO_ROW
        if bits != FLOAT_BITS and positions.size and positions.data[results[row] // choices] == 0:
            error_rows[row] = count
            count += 1
    return count
