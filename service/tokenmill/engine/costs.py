"""Roughly what work costs on a CPU, in units of one token's matmuls.

The figures are round numbers near SmolLM2-135M's step times, which `benchmarks.steps` prints.
"""

import math
from dataclasses import dataclass

from tokenmill.runtime.runner import Limits

# A chunk of a prompt delays every stream. It may cost a few bare steps, so that prompts still advance.
_PREFILL_BESIDE_STREAMS = 96


@dataclass(frozen=True)
class Costs:
    step: int  # To read the weights and start every node, whatever the step holds.
    doubling_depth: int  # Where a token's attention costs as much as its matmuls.
    read_tokens: int  # How much of a row's cache is read in one unit.
    prefill_per_stream: int  # A crowd's own step is slower anyway, so it can bear a longer chunk.

    def of_token(self, depth: int) -> float:
        return 1 + depth / self.doubling_depth

    def prefill_allowance(self, streams: int) -> float:
        """What a step's prompt chunks may cost while so many sequences are decoding."""
        return _PREFILL_BESIDE_STREAMS + self.prefill_per_stream * streams if streams else math.inf

    def break_even_chance(self, depth: int, step_tokens: int) -> float:
        """A draft costs a token. If accepted, it saves that, a reading of its row, and part of a step."""
        cost = self.of_token(depth)
        return cost / (cost + depth / self.read_tokens + self.step / step_tokens)


_OWN_KERNELS, _STOCK_OPERATORS = Costs(24, 2000, 300, 12), Costs(16, 768, 256, 16)


def costs_of(limits: Limits) -> Costs:
    """Only our own kernels take mixed spans."""
    return _OWN_KERNELS if limits.mixed_spans else _STOCK_OPERATORS
