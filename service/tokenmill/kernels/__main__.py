"""The compiler: `python -m tokenmill.kernels TARGET` writes one object file to its output.

With `--all` in place of a target, it fills the cache for every CPU of this architecture, as an image needs.
"""

import gc
import os
import sys

import llvmlite.binding as llvm

from tokenmill.kernels.library import SYMBOL_PREFIX, machine_code
from tokenmill.kernels.targets import TARGET_VARIABLE, TARGETS, Target

_FROM_LIBC = {"aligned_alloc", "free"}


def compile_for(target: Target) -> bytes:
    os.environ |= {
        TARGET_VARIABLE: target.name,
        "NUMBA_CPU_NAME": target.cpu,
        "NUMBA_CPU_FEATURES": target.feature_flags,
        "NUMBA_OPT": "0",  # Numba would optimize each function again for each of its callers.
        "NUMBA_DISABLE_JIT": "0",
    }
    gc.disable()
    from tokenmill.kernels.source.entries import compile_entries

    library = llvm.parse_assembly("")
    for name, entry in compile_entries().items():
        module = llvm.parse_assembly(entry.inspect_llvm())
        module.get_function(entry.native_name).name = SYMBOL_PREFIX + name
        library.triple, library.data_layout = module.triple, module.data_layout
        library.link_in(module)
    # With every caller in sight, LLVM finds that nothing raises, and drops all that refers to Python.
    for value in (*library.functions, *library.global_variables):
        if not value.is_declaration and not value.name.startswith(SYMBOL_PREFIX):
            value.linkage = "internal"
    machine = target.machine()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(library, passes)
    needed = {f.name for f in library.functions if f.is_declaration and not f.name.startswith("llvm.")}
    assert needed <= _FROM_LIBC, f"A kernel can raise an exception, or calls out: {needed - _FROM_LIBC}"
    return bytes(machine.emit_object(library))


if __name__ == "__main__":
    if sys.argv[1] == "--all":
        for each in TARGETS:
            machine_code(each)
    else:
        sys.stdout.buffer.write(compile_for({each.name: each for each in TARGETS}[sys.argv[1]]))
