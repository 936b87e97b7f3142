"""Roughly what work costs on a CPU, in units of one token's matmuls.

The figures are round numbers near the packed layout's step times, which `benchmarks.steps` prints.
"""

_STEP = 24  # To read the weights and start every node, whatever the step holds.
_DOUBLING_DEPTH = 2000  # Where a token's attention costs as much as its matmuls.
_READ_TOKENS = 300  # How much of a row's cache is read in one unit.
# A chunk of a prompt delays every stream. It may cost about four bare steps, so that prompts still advance
# beside one stream, and half a one more for each stream, since a crowd's own step is slower anyway.
_PREFILL_BESIDE_STREAMS = 4 * _STEP
_PREFILL_FOR_EACH_STREAM = _STEP / 2


def token_cost(depth: int) -> float:
    return 1 + depth / _DOUBLING_DEPTH


def prefill_allowance(streams: int) -> float:
    """What a step's prompt chunks may cost while so many sequences are decoding."""
    return _PREFILL_BESIDE_STREAMS + _PREFILL_FOR_EACH_STREAM * streams if streams else float("inf")


def break_even_chance(depth: int, step_tokens: int) -> float:
    """A draft token costs a token. If accepted, it saves that, a reading of its row, and part of a step."""
    cost = token_cost(depth)
    return cost / (cost + depth / _READ_TOKENS + _STEP / step_tokens)
