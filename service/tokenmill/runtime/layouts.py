"""Opens a graph with the runner of its layout."""

from pkgutil import resolve_name

from tokenmill.runtime.runner import Runner, RunnerConfig
from tokenmill.store.layouts import traits_of


def open_runner(layout: str, config: RunnerConfig) -> Runner:
    runner: Runner = resolve_name(traits_of(layout).runner)(config)
    return runner
