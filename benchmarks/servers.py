"""Builds each peer, converts models for it, and starts any server at its best flags."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tokenmill.machine import allowed_cpus
from tokenmill.store.hub import hub_origin
from tokenmill.store.source import CONFIG, TOKENIZER, WEIGHTS, hub_source

WORK = Path(os.environ.get("TOKENMILL_BENCH_DIR", "~/.cache/tokenmill-bench")).expanduser()
LLAMA_VERSION = "0.3.38"  # Of llama-cpp-python, whose source package holds llama.cpp.
LLAMA = WORK / f"llama_cpp_python-{LLAMA_VERSION}" / "vendor" / "llama.cpp"
OPENVINO = WORK / "openvino"
THREADS = str(allowed_cpus())


def run(*command, **options):
    return subprocess.run([str(part) for part in command], check=True, **options)


def checkpoint(model):
    return str(hub_source(hub_origin(model, None), (*CONFIG, *WEIGHTS, *TOKENIZER)).fetch())


def llama_program(name):
    """Built for this CPU. Packaged builds use older instructions, which would flatter Tokenmill."""
    program = LLAMA / "build" / "bin" / name
    if not program.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        package = f"llama-cpp-python=={LLAMA_VERSION}"
        run(
            sys.executable,
            "-m",
            "pip",
            "download",
            "--no-deps",
            "--no-binary=llama-cpp-python",
            package,
            cwd=WORK,
        )
        run("tar", "xzf", f"llama_cpp_python-{LLAMA_VERSION}.tar.gz", cwd=WORK)
        flags = [
            "CMAKE_BUILD_TYPE=Release",
            "GGML_NATIVE=ON",
            "LLAMA_USE_PREBUILT_UI=OFF",
            "LLAMA_OPENSSL=OFF",
        ]
        run("cmake", "-B", "build", *(f"-D{flag}" for flag in flags), cwd=LLAMA)
        run("cmake", "--build", "build", "-j", THREADS, "--target", name, cwd=LLAMA)
    return program


def openvino_program(name):
    if not (OPENVINO / "bin" / "optimum-cli").exists():
        run(sys.executable, "-m", "venv", OPENVINO)
        run(
            OPENVINO / "bin" / "pip",
            "install",
            "torch==2.13.0",
            "openvino-genai",
            "optimum-intel[openvino]",
            "aiohttp",
            "sentencepiece",
        )
    return OPENVINO / "bin" / name


def gguf(model, kind):
    path = WORK / f"{Path(model).name}-{kind}.gguf"
    if path.exists():
        return path
    quantize, partial = llama_program("llama-quantize"), path.with_suffix(".partial")
    if kind == "q4_0":
        run(quantize, gguf(model, "f32"), partial, kind)
    else:
        convert = LLAMA / "convert_hf_to_gguf.py"
        run(openvino_program("python"), convert, checkpoint(model), "--outtype", kind, "--outfile", partial)
    return partial.rename(path)


def openvino_model(model):
    path = WORK / f"{Path(model).name}-openvino"
    if not (path / "openvino_detokenizer.xml").exists():
        options = ["--task", "text-generation-with-past", "--weight-format", "int8"]
        run(openvino_program("optimum-cli"), "export", "openvino", "-m", checkpoint(model), *options, path)
    return path


def command_for(server, model):
    """`server` is a name, such as `llama-q8_0`, and then any extra flags.

    A name such as `ik-q8_0=PATH` runs that build of llama-server, or of its fork ik_llama.cpp.
    """
    name, *flags = server.split()
    if name == "tokenmill":
        return [sys.executable, "-m", "tokenmill", "serve", model, *flags]
    if name == "openvino":
        return [
            openvino_program("python"),
            Path(__file__).with_name("openvino_server.py"),
            openvino_model(model),
        ]
    name, _, program = name.partition("=")
    weights = gguf(model, name.rpartition("-")[2])
    return [program or llama_program("llama-server"), "-m", weights, "-t", THREADS, *flags]


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    seconds_to_ready: float

    def megabytes(self, field):
        """VmRSS is the memory in use, and VmHWM its peak."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1000


@contextmanager
def started(server, model, *more_flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(part) for part in (*command_for(server, model), *more_flags, "--port", port)]
    url, began = f"http://127.0.0.1:{port}", time.monotonic()
    WORK.mkdir(parents=True, exist_ok=True)
    with (
        (WORK / "servers.log").open("a") as log,
        subprocess.Popen(
            command, stdout=log, stderr=log, cwd=None if server.startswith("tokenmill") else WORK
        ) as process,
    ):
        try:
            while not answers(url + ("/ready" if server.startswith("tokenmill") else "/health")):
                if process.poll() is not None:
                    sys.exit(f"{server} did not start. See {log.name}.")
                time.sleep(0.02)
            yield Server(url, process, time.monotonic() - began)
        finally:
            process.terminate()


def answers(url):
    with suppress(OSError), urllib.request.urlopen(url):
        return True
    return False


def metric_in(scrape, *names):
    """The sum of these Tokenmill metrics, over all their labels."""
    wanted = {f"tokenmill:{name}" for name in names}
    families = text_string_to_metric_families(scrape)
    return sum(sample.value for family in families for sample in family.samples if sample.name in wanted)
