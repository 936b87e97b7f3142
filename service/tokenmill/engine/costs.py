"""Roughly what work costs on a CPU, in units of one token's matmuls."""

_STEP = 16  # To read the weights and start every node, whatever the step holds.
_DOUBLING_DEPTH = 768  # Where a token's attention costs as much as its matmuls.
_READ_TOKENS = 256  # How much of a row's cache is read in one unit.


def token_cost(depth: int) -> float:
    return 1 + depth / _DOUBLING_DEPTH


def break_even_chance(depth: int, step_tokens: int) -> float:
    """A guess costs a token. If right, it saves a token, a reading of its row, and a share of a step."""
    return token_cost(depth) / (token_cost(depth) + depth / _READ_TOKENS + _STEP / step_tokens)
