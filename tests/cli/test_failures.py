"""Failures of the machine, as the real command meets them."""

import os
import resource
import shutil
import subprocess

import pytest

from tests.server import COMMAND, Server, tokenmill
from tokenmill.failures import explain

# Root reads any file, so it gives up the capabilities that let it.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []


@pytest.fixture
def commands(tmp_path):
    (tmp_path / "in").write_text("{}")
    return {
        "models": [],
        "export": ["acme/tiny"],
        "verify": [tmp_path, "--against", "acme/tiny"],
        "generate": ["acme/tiny", "Hi"],
        "batch": ["acme/tiny", tmp_path / "in", "-o", tmp_path / "out"],
        "serve": ["acme/tiny", "--port", "0"],
    }


@pytest.fixture
def locked_home(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir(mode=0)
    for name in ("XDG_CACHE_HOME", "HF_HOME", "HF_TOKEN", "HF_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)
    yield {"HOME": str(home), "HF_HUB_OFFLINE": "1"}
    home.rmdir()


def test_too_little_address_space_is_one_line(commands):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (24 << 20, 24 << 20))

    for name, arguments in commands.items():
        result = tokenmill(name, *arguments, env={"HF_HUB_OFFLINE": "1"}, preexec_fn=limit)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
        assert "`ulimit -v` allows only 24 MB" in result.stderr


def test_an_unreadable_home_is_one_line(commands, locked_home):
    for name, arguments in commands.items():
        command = [*UNPRIVILEGED, *COMMAND, name, *arguments]
        result = subprocess.run(command, env=os.environ | locked_home, capture_output=True, text=True)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
        assert ("HF_HOME" if name == "verify" else "--models-dir") in result.stderr


def test_a_folder_is_served_without_a_readable_home_or_store(exported, locked_home):
    store = f"{locked_home['HOME']}/store"
    with Server(store, exported(), env=locked_home, command=[*UNPRIVILEGED, *COMMAND]) as server:
        assert server.complete(max_tokens=1)["choices"]


def test_an_unreadable_file_is_not_called_damaged(exported, tmp_path):
    (shutil.copytree(exported(), tmp_path / "copy") / "model.onnx.data").chmod(0)
    command = [*UNPRIVILEGED, *COMMAND, "generate", tmp_path / "copy", "Hi"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stderr == f"Error: Cannot read {tmp_path}/copy/model.onnx.data: Permission denied.\n"


def test_only_the_machines_failures_lose_their_traceback():
    wrapped = ImportError("Could not import module 'LlamaForCausalLM'.")
    wrapped.__cause__ = OSError("libtorch_cpu.so: failed to map segment from shared object")
    assert explain(wrapped).startswith("Out of memory")
    assert explain(KeyError("layers")) is None
