"""Opens a graph with the runner of its layout."""

from pkgutil import resolve_name

from tokenmill.runtime.backends.paged import KernelRunner
from tokenmill.runtime.runner import Runner, RunnerConfig
from tokenmill.store.layouts import traits_of


def open_runner(layout: str, config: RunnerConfig) -> Runner:
    if config.shape.paged:
        return KernelRunner(config)
    runner: Runner = resolve_name(traits_of(layout).runner)(config)
    return runner
