"""Tries a grammar on random replies, to refuse one that is too complex before its first token."""

import json
import random
import re
from contextlib import suppress

from tokenmill.engine.grammars.constraint import Constraint
from tokenmill.engine.grammars.matcher import Matcher, TooComplexError, Vocabulary
from tokenmill.engine.grammars.simple import LARGEST_EXACT_INTEGER
from tokenmill.errors import InvalidRequestError

REHEARSED_TOKENS = 48  # Twice what `(\w+\s?){1,500}` takes to pass its limit, on 49,000 tokens.
_MOST_PATTERNS = 8
_PATTERN = re.compile(r'"pattern"\s*:\s*("(?:[^"\\]|\\.)*")')
# A minimum above zero or a maximum below it.
_FAR_BOUND = re.compile(r'(?:inimum"\s*:\s*|aximum"\s*:\s*-)([0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?)')


def rehearse(constraint: Constraint, vocabulary: Vocabulary) -> None:
    """Seeded, so a grammar always gets the same verdict."""
    # llguidance clamps such a bound, and would then allow numbers that break it.
    if any(float(bound) > LARGEST_EXACT_INTEGER for bound in _FAR_BOUND.findall(constraint.source)):
        raise InvalidRequestError(
            constraint.field, f"cannot be enforced: it allows only numbers beyond ±{LARGEST_EXACT_INTEGER}."
        )
    for part in (constraint, *_counting_patterns(constraint)):
        try:
            _walk(Matcher(part, vocabulary, headroom=1), vocabulary)
        except TooComplexError:
            raise
        except InvalidRequestError:
            continue  # Random text can reach a dead end that a model's reply never would.


def _walk(matcher: Matcher, vocabulary: Vocabulary) -> None:
    choices = random.Random(0)
    ends = sum(1 << token for token in set(vocabulary.tokenizer.eos_tokens))
    for _ in range(REHEARSED_TOKENS):
        if matcher.complete or not (allowed := int.from_bytes(matcher.allowed(), "little") & ~ends):
            return
        start = choices.randrange(allowed.bit_length())
        later = allowed >> start
        matcher.advance(start + (later & -later).bit_length() - 1)  # The first allowed token from `start` on.


def _counting_patterns(constraint: Constraint) -> list[Constraint]:
    """A short reply seldom gets past a schema's first string, so the riskiest patterns are tried alone."""
    patterns = set()
    for quoted in _PATTERN.findall(constraint.source):
        with suppress(ValueError):
            patterns.add(json.loads(quoted))
    counting = sorted(sorted(pattern for pattern in patterns if "{" in pattern), key=_largest_number)
    return [
        Constraint.of_schema(constraint.field, {"type": "string", "pattern": pattern})
        for pattern in counting[-_MOST_PATTERNS:]
    ]


def _largest_number(pattern: str) -> int:
    return max(map(int, re.findall(r"[0-9]{1,9}", pattern)), default=0)
