"""Follows a grammar token by token, with llguidance.

llguidance can overflow its stack, or run and allocate without end. So only simple constraints may come here
from the server's own process. The rest come from the sandbox.
"""

import copy
import json
import re
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from tokenmill.engine.grammars.constraint import Constraint
from tokenmill.errors import InvalidRequestError

_MOST_FORCED = 128  # More than a step ever drafts.
_NO_FORCING = '\n%llguidance {"no_forcing": true}'
_OVER_A_LIMIT = re.compile(r"too many (expressions|states|items)|items; max is|fuel|too big", re.IGNORECASE)
_QUOTED_LINE = re.compile(r"\s*\d* \|")


class TooComplexError(InvalidRequestError):
    """A grammar needs more work than its limits allow."""


@dataclass(frozen=True, slots=True)
class Vocabulary:
    tokenizer: LLTokenizer
    size: int  # The model's. A tokenizer may have tokens past it.


class Matcher:
    ready = True
    slow = False

    def __init__(self, constraint: Constraint, vocabulary: Vocabulary, headroom: int = 20) -> None:
        """`headroom` multiplies the lexer's work limit. A reply gets far more than its rehearsal did."""
        self._constraint, self._vocabulary = constraint, vocabulary
        self._lark, self._limits = _as_lark(constraint), _limits(len(constraint.source), headroom)
        self._tokens: list[int] = []
        self._forced: list[int] | None = None
        self._matcher = self._compile(self._lark)

    def copy(self) -> "Matcher":
        """Copies share llguidance's lexer and its lock, so they belong on one thread."""
        other = copy.copy(self)
        other._matcher, other._tokens = self._matcher.deep_copy(), list(self._tokens)
        return other

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def forced(self) -> list[int]:
        if self._forced is None:
            self._forced = self._matcher.compute_ff_tokens()[:_MOST_FORCED]
            if self._forced and not self._usable(self._forced):
                # Without forcing, the mask allows every way to spell the text, and the model picks one.
                self._matcher, self._forced = self._compile(self._lark + _NO_FORCING), []
                self._matcher.consume_tokens(self._tokens)
        return self._forced

    def allowed(self) -> bytes:
        """A bit for each token, lowest first."""
        self.forced()
        bits = self._matcher.compute_bitmask()
        self._check()
        if (size := self._vocabulary.size) < self._vocabulary.tokenizer.vocab_size:
            if not (known := int.from_bytes(bits, "little") & (1 << size) - 1):
                raise _refusal(self._constraint, "it needs a token that the model does not have.")
            return known.to_bytes(len(bits), "little")
        return bits

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        self._forced = None
        self._matcher.consume_token(token)
        self._check()

    def _usable(self, forced: list[int]) -> bool:
        """Forced text goes through the tokenizer, which may normalize it or find an added token in it."""
        return max(forced) < self._vocabulary.size and self._matcher.validate_tokens(forced[:1]) == 1

    def _compile(self, lark: str) -> LLMatcher:
        return LLMatcher(self._vocabulary.tokenizer, lark, log_level=0, limits=self._limits)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._constraint, self._matcher.get_error())


def _as_lark(constraint: Constraint) -> str:
    if constraint.kind == "choice":  # As one terminal. A rule would cost the parser an item for each label.
        return "start: LABEL\nLABEL: " + " | ".join(map(json.dumps, json.loads(constraint.source)))
    try:
        source = grammar_from(constraint.kind, constraint.source)
    except ValueError as error:
        raise _refusal(constraint, str(error)) from None
    return str(json.loads(source)["grammars"][0]["lark_grammar"]) if constraint.kind == "regex" else source


def _limits(characters: int, headroom: int) -> LLParserLimits:
    """llguidance's defaults, plus a share for each character, so that a grammar is not refused for its size.

    They count work and not time, so a request meets them at the same token under any load.
    """
    default = LLParserLimits()
    return LLParserLimits(
        max_items_in_row=default.max_items_in_row + characters,
        step_max_items=default.step_max_items + 20 * characters,
        initial_lexer_fuel=default.initial_lexer_fuel + 100 * characters,
        step_lexer_fuel=(default.step_lexer_fuel + 20 * characters) * headroom,
        verbose_errors=False,  # Otherwise errors quote the grammar and the reply.
    )


def _refusal(constraint: Constraint, error: str) -> InvalidRequestError:
    """Keeps the cause from llguidance's message, and drops the lines that quote a grammar."""
    lines = [line for line in error.strip().split("\n") if not _QUOTED_LINE.match(line)] or [""]
    cause = lines[0]
    if "regex parse error" in cause:
        reasons = (line.removeprefix("error: ") for line in lines if line.startswith("error: "))
        cause = f"a regex is invalid: {next(reasons, 'it cannot be parsed')}"
    elif _OVER_A_LIMIT.search(cause):
        return TooComplexError(
            constraint.field,
            "cannot be enforced: it is too complex. It may be ambiguous, or repeat a repetition many times.",
        )
    elif cause.startswith("NoExtension"):
        cause = "no token can continue the reply."
    elif constraint.kind != "grammar":  # The position is in text that the client never saw.
        cause = re.sub(r"^(at )?\d+\(\d+\): ", "", cause)
    return InvalidRequestError(constraint.field, f"cannot be enforced: {cause[:200]}")
