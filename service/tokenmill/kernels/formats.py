"""How weights and cached tokens are laid out for the tile, the one matrix routine.

A *word* is 32 bits: one float, or two, four or eight integers. A *line* is 64 words, one for each of 64
columns. A *panel* is 64 columns of a matrix, line after line along the axis that is summed over.

Before a vector is rounded to integers, it is padded with zeros to whole blocks of 64, and each block is
multiplied by the orthonormal Hadamard matrix. That spreads outliers and changes no dot product.
"""

from typing import NamedTuple

LANES = 64
FLOAT_BITS = 32  # Every narrower cell is an integer.
INT8_RANGE = 127
# x86's dot product wants one unsigned side, so there activations are stored around this number.
# Each column comes with an *offset* that takes it out again: minus this, times the column's sum.
UNSIGNED_ZERO = 128
# What a 4-bit code stands for: the Lloyd-Max levels of a normal distribution, which rotated weights follow.
# A word's low nibbles are the first four values along the axis, and its high nibbles the next four.
INT4_LEVELS = (-127, -96, -75, -58, -44, -31, -18, -6, 6, 18, 31, 44, 58, 75, 96, 127)
PAGE_TOKENS = LANES


class Plane(NamedTuple):
    """Where the parts of one cache head start within a page, in words."""

    key_steps: int  # For each token, the value of one unit of its key.
    key_offsets: int
    value_logs: int  # The base-2 logarithm of one unit of its value.
    value_units: int  # 2 ** -value_log.
    keys: int  # A panel whose columns are the tokens.
    values: int  # For each block of the head, a panel whose columns are the block's 64 places.
    words: int


def blocks_in(width: int) -> int:
    return (width + LANES - 1) // LANES


def lines_in(width: int, bits: int) -> int:
    """Of a panel that sums over this many values. It is also the words in such a vector."""
    return blocks_in(width) * LANES * bits // 32


def plane_of(head_size: int, bits: int) -> Plane:
    panel = lines_in(head_size, bits) * LANES
    return Plane(0, LANES, 2 * LANES, 3 * LANES, 4 * LANES, 4 * LANES + panel, 4 * LANES + 2 * panel)
