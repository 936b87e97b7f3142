"""The paged cache on the real kernels."""

import random

import numpy as np
import psutil
import pytest

from tests import tiny
from tests.engine.test_same_answer import check_random_schedule
from tests.exporter.test_architectures import ARCHITECTURES, TOKENS
from tokenmill.local import LocalModel
from tokenmill.runtime.layouts import open_runner
from tokenmill.runtime.native.api import OrtError
from tokenmill.runtime.runner import RunnerConfig, Span
from tokenmill.store.spec import own_spec


def test_forty_conversations_on_four_rows_keep_their_prefixes(exported):
    rng = random.Random(0)
    prompts = [rng.choices(range(3, tiny.TOKENS), k=150) for _ in range(40)]
    with LocalModel(exported(), max_batch=4) as model:
        for turn in ([], [7, 8, 9]):
            replies = [model.submit("/v1/completions", {"prompt": prompt + turn}) for prompt in prompts]
            cached = [reply.result()["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert min(cached) >= 150


def test_memory_follows_the_pages_in_use(exported):
    def resident():
        return psutil.Process().memory_info().rss / 2**20

    spec, before = own_spec(exported()), resident()
    runner = open_runner("packed", RunnerConfig(spec.graph, spec.shape, 32, 2048, budget_bytes=2**35))
    pages = 100 * 2**20 // runner.groups[0].page_bytes
    assert resident() - before < 40
    for page in range(1, pages):
        runner.copy_page(0, 0, page)
    full = resident()
    assert full - before > 90
    for page in range(pages):
        runner.release_page(0, page)
    assert full - resident() > 90


def test_a_step_with_a_missing_page_or_an_unknown_token_is_an_error(exported):
    driver = tiny.runner_of(exported())
    with pytest.raises(OrtError, match="page id"):
        driver.runner.run([Span(3, 0, TOKENS, 1)])
    with pytest.raises(OrtError, match="out of data bounds"):
        driver.run([Span(0, 0, [10**6], 1)])
    assert np.isfinite(driver.run([Span(0, 0, TOKENS, 1)])).all()


def test_any_schedule_gives_the_same_answer_with_windows_and_experts(tmp_path):
    model = tiny.make_model(
        "qwen3_moe", **ARCHITECTURES["qwen3_moe"], use_sliding_window=True, sliding_window=24
    )
    folder = tiny.export_here(tiny.save_checkpoint(tmp_path / "checkpoint", model), tmp_path / "out")
    spec = own_spec(folder)
    config = RunnerConfig(spec.graph, spec.shape, rows=4, context=256, budget_bytes=2**28)
    runner, draft, solo = (open_runner("packed", config) for _ in range(3))
    assert [group.window for group in runner.groups] == [24]
    for seed in range(20):
        check_random_schedule(random.Random(seed), runner, draft, solo, longest=200)
