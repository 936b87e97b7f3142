"""The instruction sets that the kernels are compiled for, and which of them this CPU runs."""

import os
import platform
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from tokenmill.errors import TokenmillError

TARGET_VARIABLE = "TOKENMILL_INSTRUCTIONS"


@dataclass(frozen=True)
class Target:
    name: str
    cpu: str  # LLVM's name for the baseline.
    features: tuple[str, ...]  # What a CPU must have, in LLVM's words.

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            self.cpu, self.feature_flags, opt=3, reloc="pic", codemodel="jitdefault", jit=True
        )

    @property
    def feature_flags(self) -> str:
        return ",".join(f"+{feature}" for feature in self.features)


_AVX2 = ("avx2", "fma", "bmi2")
_X86 = (
    Target("avx512-vnni", "x86-64-v4", (*_AVX2, "avx512bw", "avx512dq", "avx512vl", "avx512vnni")),
    Target("avx-vnni", "x86-64-v3", (*_AVX2, "avxvnni")),
    Target("avx2", "x86-64-v3", _AVX2),
    Target("sse4", "x86-64-v2", ("sse4.2",)),
)
_ARM = (Target("neon-dot", "generic", ("neon", "dotprod")), Target("neon", "generic", ("neon",)))
TARGETS = _X86 if platform.machine() == "x86_64" else _ARM  # Fastest first.


def supported_targets() -> list[Target]:
    present = llvm.get_host_cpu_features()
    present["dotprod"] = __cpu_features__.get("ASIMDDP")  # LLVM does not look for it on Linux.
    return [target for target in TARGETS if all(present.get(feature) for feature in target.features)]


@cache
def host_target() -> Target:
    """The fastest that this CPU runs, unless the environment asks for another."""
    supported, asked = supported_targets(), os.environ.get(TARGET_VARIABLE)
    for target in supported:
        if not asked or asked == target.name:
            return target
    if not supported:
        raise TokenmillError("This CPU has neither SSE4.2 nor NEON.")
    names = ", ".join(target.name for target in supported)
    raise TokenmillError(f"{TARGET_VARIABLE} is {asked!r}, but this CPU runs: {names}.")
