"""Picks a token from logits. The pick depends on nothing but the request's own options and tokens."""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import GenerationError
from tokenmill.runtime.runner import Logits

_LANES = 512  # Vocabulary-wide work is first reduced to about this many groups.
_GREEDY_BELOW = 1e-5
_LOWEST = np.finfo(np.float32).min


@dataclass(frozen=True)
class Sampling:
    seed: int = 0
    choice: int = 0  # Which of a request's `n` replies this is.
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # On the prompt's tokens and the output's.
    presence_penalty: float = 0.0  # These two are on the output's only.
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


class Sampler:
    def __init__(self, options: Sampling, prompt: Sequence[int]) -> None:
        self._options = options
        self._biased = np.fromiter(options.logit_bias, np.intp)
        self._biases = np.fromiter(options.logit_bias.values(), np.float32)
        self._seen = set(prompt) if options.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()
        self._position = 0

    def sample(self, logits: Logits) -> int:
        """The next token, which then counts as output. Overwrites `logits`."""
        options = self._options
        self._penalize(logits)
        token = best_of(logits)
        if options.temperature >= _GREEDY_BELOW:
            tokens, weights = candidates(logits, float(logits[token]), options)
            index = _draw(weights, uniform(options.seed, options.choice, self._position))
            token = index if tokens is None else int(tokens[index])
        self._position += 1
        self._seen.add(token)
        self._counts[token] += 1
        return token

    def _penalize(self, logits: Logits) -> None:
        options = self._options
        if options.logit_bias:
            logits[self._biased] += self._biases
        if options.repetition_penalty != 1:
            seen = np.fromiter(self._seen, np.intp, len(self._seen))
            scores = logits[seen]
            logits[seen] = np.where(
                scores > 0, scores / options.repetition_penalty, scores * options.repetition_penalty
            )
        if self._counts and (options.presence_penalty or options.frequency_penalty):
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= options.presence_penalty + options.frequency_penalty * counts


def best_of(logits: Logits) -> int:
    token = int(logits.argmax())
    if not math.isfinite(logits[token]):  # argmax finds a NaN, if there is one.
        raise GenerationError("The model gave logits that are not finite.")
    return token


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1). With no state to advance, preemptions and rejected drafts cannot disturb it."""
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def candidates(logits: Logits, largest: float, options: Sampling) -> tuple[NDArray[np.intp] | None, Logits]:
    """The tokens that pass top-k, top-p and min-p (None for all), and their relative probabilities."""
    tokens = top_k(logits, options.top_k) if 0 < options.top_k < len(logits) else None
    weights = (logits if tokens is None else logits[tokens]) - np.float32(largest)
    weights /= np.float32(options.temperature)
    possible = weights > -80  # Denormal results would be slow, and a forbidden token must get exactly 0.
    np.exp(np.maximum(weights, -80, out=weights), out=weights)
    weights *= possible
    floor = max(options.min_p, _top_p_floor(weights, options.top_p) if options.top_p < 1 else 0)
    if not floor:
        return tokens, weights
    kept = np.flatnonzero(weights >= floor)
    return kept if tokens is None else tokens[kept], weights[kept]


def top_k(logits: Logits, k: int) -> NDArray[np.intp]:
    """The k best tokens and those that tie with them, in the order of their ids."""
    pool = logits
    if k <= _LANES // 2 and len(logits) >= 2 * _LANES:
        # At least k tokens reach the k-th largest of the groups' maxima, and few more do.
        pool = logits[: len(logits) // _LANES * _LANES].reshape(-1, _LANES).max(axis=0)
    tokens = np.flatnonzero(logits >= max(np.partition(pool, -k)[-k], _LOWEST))
    if len(tokens) <= k:
        return tokens
    scores = logits[tokens]
    kept: NDArray[np.intp] = tokens[scores >= np.partition(scores, -k)[-k]]
    return kept


def _top_p_floor(weights: Logits, top_p: float) -> float:
    """The weight of the token that crosses top-p. Only tokens likely enough to matter are sorted."""
    wanted = top_p * float(weights.sum())
    for cutoff in (1e-3, 1e-5, 1e-7, 0):
        likely = np.sort(weights[weights >= cutoff])[::-1]
        running = likely.cumsum(dtype=np.float64)
        if running[-1] >= wanted:
            return float(likely[running.searchsorted(wanted)])
    return 0


def _draw(weights: Logits, point: float) -> int:
    """The index at which the running total of `weights` passes this share of their sum."""
    first = 0
    if len(weights) > 2 * _LANES:  # A running total is slow, so find the group first.
        totals = np.add.reduceat(weights, np.arange(0, len(weights), _LANES))
        running = totals.cumsum(dtype=np.float64)
        group = int(running.searchsorted(point * running[-1], "right"))
        point = min(max(1 - (running[group] - point * running[-1]) / totals[group], 0), 1 - 1e-12)
        first = group * _LANES
        weights = weights[first : first + _LANES]
    running = weights.cumsum(dtype=np.float64)
    return first + int(running.searchsorted(point * running[-1], "right"))
