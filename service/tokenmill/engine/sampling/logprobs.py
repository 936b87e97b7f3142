"""The model's own probabilities, before any sampling option."""

import math

import numpy as np

from tokenmill.engine.events import Candidate, Token
from tokenmill.engine.sampling.sampler import best_of, top_k
from tokenmill.runtime.runner import Logits


class Distribution:
    def __init__(self, logits: Logits, vocabulary: int) -> None:
        self._shifted = logits - logits[best_of(logits)]
        self._log_total = float(np.log(np.exp(np.maximum(self._shifted, -80)).sum()))
        self._vocabulary = vocabulary

    def logprob(self, token: int) -> float:
        return float(self._shifted[token]) - self._log_total

    def probability(self, token: int) -> float:
        return math.exp(self.logprob(token))

    def score(self, token: int, text: str, alternatives: int) -> Token:
        likeliest: list[int] = []
        if alternatives:
            ids = top_k(self._shifted[: self._vocabulary], min(alternatives, self._vocabulary))
            likeliest = ids[np.argsort(-self._shifted[ids], kind="stable")][:alternatives].tolist()
        top = tuple(Candidate(id, self.logprob(id)) for id in likeliest)
        return Token(token, text, self.logprob(token), top)
