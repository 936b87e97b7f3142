"""Picks a token from logits. The pick depends on nothing but the request's own options and tokens."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokenmill.errors import GenerationError
from tokenmill.kernels.sampling import Candidates, best
from tokenmill.runtime.runner import Logits

_GREEDY_BELOW = 1e-5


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
            point = uniform(options.seed, options.choice, self._position)
            token = candidates(logits, float(logits[token]), options).draw(point)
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
    if (token := best(logits)) < 0:
        raise GenerationError("The model gave logits that are not finite.")
    return token


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1). With no state to advance, preemptions and rejected drafts cannot disturb it."""
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def candidates(logits: Logits, largest: float, options: Sampling) -> Candidates:
    """The tokens that pass top-k, top-p and min-p, with their relative probabilities."""
    found = Candidates(logits, options.top_k)
    whole = found.weigh(largest, options.temperature)
    if options.top_p < 1 or options.min_p:
        found.keep_likely(whole, options.top_p, options.min_p)
    return found
