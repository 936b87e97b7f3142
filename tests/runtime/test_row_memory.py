import ctypes
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.errors import ModelFolderError, TokenmillError
from tokenmill.runtime import cuda, session
from tokenmill.runtime.row_memory import HostMemory
from tokenmill.runtime.runner import RunnerConfig
from tokenmill.store.manifest import Geometry

SHAPE = Geometry(layers=2, heads=4, kv_heads=2, head_size=64, vocabulary=9, context=48).shape
ROW, PLACE = st.integers(0, 2), st.integers(0, 48)


class HostMemoryAsCuda:
    """The runtime's calls, by their documented meaning, on host memory."""

    cudaMemcpyKind = SimpleNamespace(cudaMemcpyDefault=4)

    def cudaMalloc(self, size):
        self.memory = np.full(size // 4, np.nan, np.float32)
        return 0, self.memory.ctypes.data

    def cudaMemset(self, address, value, size):
        ctypes.memset(address, value, size)
        return [0]

    def cudaMemcpy2D(self, target, target_pitch, source, source_pitch, width, height, kind):
        for line in range(height):
            ctypes.memmove(target + line * target_pitch, source + line * source_pitch, width)
        return [0]

    def cudaMemGetInfo(self):
        return 0, 1000 * SHAPE.token_bytes, 2**40

    def cudaDeviceSynchronize(self, *_):
        return [0]

    cudaFree = cudaDeviceSynchronize


@pytest.mark.parametrize(("kind", "capacity"), [(HostMemory, 48), (HostMemory, 50), (cuda.DeviceMemory, 48)])
@given(st.lists(st.tuples(st.booleans(), ROW, ROW, PLACE, PLACE), max_size=8))
def test_copies_and_releases_touch_only_their_own_tokens(kind, capacity, actions):
    runtime = HostMemoryAsCuda()
    with patch.object(cuda, "_runtime", lambda: runtime):
        cache = kind(SHAPE, 3, capacity)
        memory = cache.tensors if kind is HostMemory else runtime.memory.reshape(cache.shape)
        memory[:] = expected = np.random.default_rng(0).random(cache.shape, np.float32)
        lengths = [48] * 3
        for is_copy, source, row, *places in actions:
            start, end = sorted(min(place, lengths[source], lengths[row]) for place in places)
            if is_copy and source != row:
                cache.copy(source, row, start, end)
                expected[:, row, :, start:end] = expected[:, source, :, start:end]
            else:
                cache.release(row, start)
                lengths[row] = start
                assert start or not memory[:, row].any()
        for row, length in enumerate(lengths):
            np.testing.assert_array_equal(cache.read(row, length), expected[:, row, :, :length])
        del cache


def test_memory_follows_the_tokens_in_use():
    resident = lambda: psutil.Process().memory_info().rss / 2**20  # noqa: E731
    before = resident()
    cache = HostMemory(SHAPE, 64, 2**18)  # 32 GB of address space.
    cache.tensors[:, 5, :, : 2**15] = 1
    assert resident() - before == pytest.approx(64, abs=8)
    cache.release(5, 16)
    assert resident() - before < 8


def test_a_gpu_cache_is_sized_from_free_memory(monkeypatch):
    monkeypatch.setattr(cuda, "_runtime", HostMemoryAsCuda)
    monkeypatch.setattr(cuda, "DeviceMemory", HostMemory)
    config = RunnerConfig(None, SHAPE, rows=32, context=0, provider="cuda")
    assert cuda.open_memory(config, 100, 10).shape[1::2] == (6, 100)
    assert cuda.open_memory(config, 5000, 10).shape[1::2] == (1, 600)
    with pytest.raises(ModelFolderError, match="only 600 tokens"):
        cuda.open_memory(config, 5000, 5000)


@pytest.mark.skipif(session.choose_provider("auto") == "cuda", reason="This installation has CUDA.")
def test_asking_for_cuda_never_runs_on_the_cpu(exported):
    with pytest.raises(TokenmillError, match=r"pip install .onnxruntime-gpu"):
        session.choose_provider("cuda")
    with (
        pytest.warns(UserWarning, match="not in available"),
        pytest.raises(TokenmillError, match="CUDA did not load"),
    ):
        session.open_session(exported(precision="fp16") / "model.onnx", "cuda")
