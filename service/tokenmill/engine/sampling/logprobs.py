"""The model's own probabilities, before any sampling option."""

import math

import numpy as np

from tokenmill.engine.events import Candidate, Token
from tokenmill.engine.sampling.sampler import best_of
from tokenmill.kernels.sampling import Candidates
from tokenmill.runtime.runner import Logits


class Distribution:
    def __init__(self, logits: Logits, vocabulary: int) -> None:
        peak = float(logits[best_of(logits)])
        self._shifted = logits - np.float32(peak)
        # Rounded to float32, so that the last bit of the system's logarithm cannot show.
        self._log_total = float(np.float32(math.log(Candidates(logits).weigh(peak, 1))))
        self._vocabulary = vocabulary

    def logprob(self, token: int) -> float:
        return float(self._shifted[token]) - self._log_total

    def probability(self, token: int) -> float:
        return math.exp(self.logprob(token))

    def score(self, token: int, text: str, alternatives: int) -> Token:
        likeliest: list[int] = []
        if alternatives:
            ids = Candidates(self._shifted[: self._vocabulary], alternatives).ids
            likeliest = ids[np.argsort(-self._shifted[ids], kind="stable")][:alternatives].tolist()
        top = tuple(Candidate(id, self.logprob(id)) for id in likeliest)
        return Token(token, text, self.logprob(token), top)
