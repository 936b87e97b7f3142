"""A grammar as the engine sees it: which tokens may come next, and which must."""

import numpy as np
from llguidance import LLTokenizer

from tokenmill.engine.grammars.constraint import Constraint
from tokenmill.engine.grammars.matcher import Matcher, Vocabulary
from tokenmill.engine.grammars.sandboxed import SandboxedMatcher
from tokenmill.runtime.runner import Logits

# For each byte of a mask, what to add to its eight tokens' logits.
_PENALTIES = np.where(
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"), 0, -np.inf
).astype(np.float32)


class Grammar:
    """One sequence's place in a grammar. Only `mask` and `advance` raise."""

    def __init__(self, matcher: Matcher | SandboxedMatcher) -> None:
        self._matcher = matcher

    @staticmethod
    def compile(constraint: Constraint, tokenizer: LLTokenizer, model_size: int | None = None) -> "Grammar":
        """In this process, so only for a constraint that is simple or trusted."""
        matcher = Matcher(constraint, Vocabulary(tokenizer, model_size or tokenizer.vocab_size))
        matcher.allowed()  # Raises if the grammar is at fault.
        return Grammar(matcher)

    def copy(self) -> "Grammar":
        """For a new sequence, from a grammar that has not advanced."""
        return Grammar(self._matcher.copy())

    @property
    def ready(self) -> bool:
        """Whether `complete`, `forced` and `mask` would answer at once. If not, they wait."""
        return self._matcher.ready

    @property
    def slow(self) -> bool:
        """Whether its masks usually miss the step, so that a draft for it would be computed in vain."""
        return self._matcher.slow

    @property
    def complete(self) -> bool:
        return self._matcher.complete

    def forced(self) -> list[int]:
        return self._matcher.forced()

    def mask(self, logits: Logits) -> None:
        allowed = np.frombuffer(self._matcher.allowed(), np.uint8)
        logits += _PENALTIES.take(allowed, axis=0).ravel()[: len(logits)]

    def advance(self, token: int) -> None:
        self._matcher.advance(token)
