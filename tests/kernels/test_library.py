import os
import platform
import subprocess
import sys

import numpy as np
import pytest

from tests import tiny
from tests.exporter.test_architectures import TOKENS, kl
from tests.store.test_folders import FORMATS
from tokenmill.errors import TokenmillError
from tokenmill.kernels import library, targets
from tokenmill.runtime.runner import Span


@pytest.mark.skipif(platform.machine() != "x86_64", reason="It emulates an older x86 CPU.")
def test_a_cpu_without_vnni_gives_the_same_bits_and_runs_format_1_rightly(exported, tmp_path):
    script = f"""
import sys, pathlib, numpy
from tokenmill.cache.driver import Driver
from tokenmill.kernels.targets import host_target
from tokenmill.runtime import layouts, runner, session
from tokenmill.store.spec import own_spec
assert host_target().name == "avx2" and session.int8_saturates()
configs = [runner.RunnerConfig.of(own_spec(pathlib.Path(folder)), 1, 64) for folder in sys.argv[2:]]
runners = [layouts.open_runner("packed", config) for config in configs]
numpy.save(sys.argv[1], [Driver(each).run([runner.Span(0, 0, {TOKENS[:60]}, 60)]) for each in runners])
assert "numba" not in sys.modules
"""
    library.machine_code(next(each for each in targets.TARGETS if each.name == "avx2"))
    folders, saved = [exported(), FORMATS / "v1"], tmp_path / "logits.npy"
    subprocess.run(
        ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", script, saved, *folders], check=True
    )
    here = [tiny.runner_of(folder).run([Span(0, 0, TOKENS[:60], 60)]).copy() for folder in folders]
    assert np.load(saved)[0].tobytes() == here[0].tobytes()
    assert kl(here[1], np.load(saved)[1]) < 1e-3


def test_cached_code_is_used_only_if_it_is_whole_and_no_one_else_could_write_it(tmp_path, monkeypatch):
    versions = iter([b"first", b"second", b"third", b"fourth", b"fifth"])
    monkeypatch.setattr(library, "_compile", lambda target: next(versions))
    monkeypatch.setenv("TOKENMILL_KERNEL_CACHE", str(tmp_path))

    def code():
        return library.machine_code(targets.host_target())

    assert code() == code() == b"first"
    (path,) = (path for path in tmp_path.iterdir() if not path.suffix)
    os.truncate(path, 34)
    assert code() == code() == b"second"
    path.chmod(0o666)
    assert code() == code() == b"third"
    monkeypatch.setenv("TOKENMILL_KERNEL_CACHE", str(path / "cannot be made"))
    assert (code(), code()) == (b"fourth", b"fifth")


def test_instructions_that_the_cpu_lacks_are_refused(monkeypatch):
    monkeypatch.setenv(targets.TARGET_VARIABLE, "mmx")
    with pytest.raises(TokenmillError, match="but this CPU runs"):
        targets.host_target.__wrapped__()
