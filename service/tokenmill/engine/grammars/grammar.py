"""Structured output, on llguidance: which tokens may come next, and which must."""

import json
from dataclasses import dataclass
from typing import Any, Literal

import llguidance
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tokenmill.errors import GenerationError, InvalidRequestError
from tokenmill.runtime.decoder import Logits

LARGEST_GRAMMAR = 100_000  # Characters.

_LIMITS = LLParserLimits(verbose_errors=False)  # Otherwise errors quote the user's text.
# One fixed layout. A model that likes whitespace could otherwise write it until its tokens run out.
_JSON_LAYOUT = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,  # A keyword that cannot be enforced is an error.
    "coerce_one_of": False,
}
# For each byte of a mask, what to add to its eight tokens' logits.
_PENALTIES = np.where(
    np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"), 0, -np.inf
).astype(np.float32)


@dataclass(frozen=True)
class Constraint:
    field: str  # What the client calls it, for error messages.
    kind: Literal["regex", "choice", "grammar", "lark"]
    source: str

    @staticmethod
    def of_schema(field: str, schema: dict[str, Any]) -> "Constraint":
        return Constraint(field, "lark", f"start: {json_rule(schema)}")


def json_rule(schema: dict[str, Any]) -> str:
    """A Lark rule for one line of JSON that fits the schema."""
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_LAYOUT})


class Grammar:
    """One sequence's place in a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @staticmethod
    def compile(constraint: Constraint, vocabulary: LLTokenizer) -> "Grammar":
        """May take long, so it belongs off the engine's thread."""
        if (size := len(constraint.source)) > LARGEST_GRAMMAR:
            raise InvalidRequestError(
                constraint.field, f"has {size} characters. The limit is {LARGEST_GRAMMAR}."
            )
        try:
            source = llguidance.grammar_from(constraint.kind, constraint.source)
            matcher = LLMatcher(vocabulary, source, log_level=0, limits=_LIMITS)
            matcher.compute_bitmask()  # Some faults show only now.
            problem = matcher.get_error()
        except Exception as error:  # The GBNF reader raises plain Exceptions.
            problem = str(error)
        if problem:
            raise InvalidRequestError(constraint.field, f"cannot be enforced: {problem.strip()[:300]}")
        return Grammar(matcher)

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    @property
    def ready(self) -> bool:
        """Whether `mask` and `forced` would answer without holding up the step."""
        return True

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def mask(self, logits: Logits) -> None:
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        logits += _PENALTIES.take(allowed, axis=0).ravel()[: len(logits)]

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GenerationError(f"The grammar cannot go on: {self._matcher.get_error()[:300]}")
