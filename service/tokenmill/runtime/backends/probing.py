"""What a graph tolerates is not written in it, so it is found out at load, by trying each faster way."""

import numpy as np

from tokenmill.errors import ModelFolderError
from tokenmill.runtime.backends.growing import Batching, GrowingRunner
from tokenmill.runtime.backends.shared_buffer import SharedBufferRunner
from tokenmill.runtime.runner import RowRunner, RunnerConfig, Span

_TEXT = [11, 7, 23, 5, 17, 3, 29, 13, 19, 2, 31, 37]
_PROMPT = 2
_RAGGED, _EQUAL = [2, 10, 5], [5, 5, 5]
_BATCHINGS: list[tuple[Batching, list[int]]] = [("left", _RAGGED), ("right", _RAGGED), ("equal", _EQUAL)]


def open_probed(config: RunnerConfig) -> RowRunner:
    runner = GrowingRunner(config)
    probe = _Probe(runner, config.exact)
    runner.continues_with_several = True
    runner.continues_with_several = probe.agrees(runner, [4], count=5)
    for runner.batching, starts in _BATCHINGS:
        if probe.agrees(runner, starts):
            break
    else:
        runner.batching = "none"
    # A graph that takes right padding puts each token where its mask says, so it may write in place.
    if runner.batching == "right" and runner.continues_with_several and runner.gives_all_logits:
        shared = SharedBufferRunner(config, runner)
        if probe.agrees(shared, _RAGGED[: shared.limits.rows]):
            return shared
    return runner


class _Probe:
    def __init__(self, runner: GrowingRunner, exact: bool) -> None:
        """The runner has not been told of any faster way yet, so it takes one token at a time."""
        try:
            runner.gives_all_logits = runner.call([Span(0, 0, _TEXT[:_PROMPT], _PROMPT)]).shape[1] == _PROMPT
            self._expected = runner.run([Span(0, _PROMPT, _TEXT[_PROMPT:], len(_TEXT) - _PROMPT)])
        except Exception as error:
            raise ModelFolderError(f"The graph fails on a plain prompt and reply: {error}") from error
        # Rounding depends on the shape of a call. A wrong position or mask moves logits far more.
        self._tolerance = (1e-3 if exact else 0.05) * self._expected.std()

    def agrees(self, runner: RowRunner, starts: list[int], count: int = 1) -> bool:
        """Continues one row from each start, twice: to see what the first step left in the cache."""
        try:
            for row, start in enumerate(starts):
                runner.run([Span(row, 0, _TEXT[:start], 0)])
            for done, size in ((0, count), (count, 1)):
                spans = [
                    Span(row, at + done, _TEXT[at + done :][:size], size) for row, at in enumerate(starts)
                ]
                places = [span.start + index - _PROMPT for span in spans for index in range(size)]
                if not np.max((runner.run(spans) - self._expected[places]).std(axis=1)) < self._tolerance:
                    return False
        except Exception:
            return False
        finally:
            for row in range(len(starts)):
                runner.truncate(row, 0)
        return True
