"""Counts the tasks that real models' operators are cut into, for a machine larger than the test's."""

import pytest

from tokenmill.kernels.formats import blocks_in, lines_in
from tokenmill.kernels.tasks import SEGMENT_TOKENS, band_rows, ceiling, depth_slices, idle_share, query_block

THREADS = 16
# Hidden size, intermediate size, heads, cache heads, head size.
MODELS = {
    "SmolLM2-135M": (576, 1536, 9, 3, 64),
    "SmolLM2-360M": (960, 2560, 15, 5, 64),
    "SmolLM2-1.7B": (2048, 8192, 32, 32, 64),
    "Qwen3-4B": (2560, 9728, 32, 8, 128),
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("tokens", [1, 16, 256])
def test_every_matmul_keeps_sixteen_threads_busy(model, tokens):
    hidden, inner, heads, kv_heads, size = MODELS[model]
    shapes = [
        (hidden, (heads + 2 * kv_heads) * size),
        (heads * size, hidden),
        (hidden, inner),
        (inner, hidden),
    ]
    for inputs, outputs in shapes:
        columns = blocks_in(outputs)
        tasks = columns * ceiling(tokens, band_rows(tokens, columns, THREADS))
        assert idle_share(tasks * depth_slices(tasks, lines_in(inputs, 8), THREADS), THREADS) <= 0.15


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("spans", "tokens", "depth"), [(1, 1, 3000), (16, 1, 300), (1, 256, 256)])
def test_attention_has_a_task_for_each_of_sixteen_threads(model, spans, tokens, depth):
    _, _, heads, kv_heads, _ = MODELS[model]
    rows, segments = tokens * heads // kv_heads, ceiling(depth, SEGMENT_TOKENS)
    blocks = ceiling(rows, query_block(rows, segments, kv_heads, THREADS))
    assert spans * kv_heads * (segments if blocks == 1 else blocks) >= THREADS
