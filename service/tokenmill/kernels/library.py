"""The kernels as machine code: compiled once by a child process, kept in the user's cache, and loaded."""

import hashlib
import logging
import os
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm
from filelock import FileLock

from tokenmill.errors import TokenmillError
from tokenmill.kernels.targets import Target, host_target

log = logging.getLogger(__name__)

SYMBOL_PREFIX = "tokenmill_"
_DIGEST_BYTES = 32


class Library:
    def __init__(self, target: Target) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code(target)))
        self._engine.finalize_object()

    def address_of(self, name: str) -> int:
        return int(self._engine.get_function_address(SYMBOL_PREFIX + name))


_loading = threading.Lock()
_load = cache(Library)


def library(target: Target | None = None) -> Library:
    """By default, for this CPU."""
    with _loading:
        return _load(target or host_target())


def machine_code(target: Target) -> bytes:
    """Where the cache cannot be written, it is compiled at every start."""
    folder = cache_folder()
    path = folder / f"{target.name}-{_source_digest()}"
    if code := _read(path):
        return code
    with ExitStack() as locks:
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            locks.enter_context(FileLock(path.with_suffix(".lock")))
        if code := _read(path):  # Another process had the lock.
            return code
        code = _compile(target)
        with suppress(OSError):
            path.unlink(missing_ok=True)
            path.touch(mode=0o644, exist_ok=False)
            path.write_bytes(hashlib.sha256(code).digest() + code)
        return code


def cache_folder() -> Path:
    """Never a model's folder: what is here is run."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tokenmill", "kernels")
    return Path(os.environ.get("TOKENMILL_KERNEL_CACHE") or usual).expanduser()


def _read(path: Path) -> bytes | None:
    """Only code that is whole, and that no other user could have written."""
    with suppress(OSError), path.open("rb") as file:
        facts, digest, code = os.fstat(file.fileno()), file.read(_DIGEST_BYTES), file.read()
        trusted = facts.st_uid in (0, os.getuid()) and not facts.st_mode & 0o022
        return code if trusted and hashlib.sha256(code).digest() == digest else None
    return None


def _compile(target: Target) -> bytes:
    log.info("Compiling the kernels for %s. This is done once.", target.name)
    command = [sys.executable, "-P", "-m", "tokenmill.kernels", target.name]
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise TokenmillError(f"The kernels did not compile (status {result.returncode}): {cause}")
    return result.stdout


def _source_digest() -> str:
    digest = hashlib.sha256(f"{version('numba')} {version('llvmlite')} {llvm.get_process_triple()}".encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
