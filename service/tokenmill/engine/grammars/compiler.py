"""Compiles one model's constraints: simple ones in this process, and all others in the sandbox."""

from collections.abc import Hashable
from functools import lru_cache, partial

from tokenmill.engine.grammars.constraint import Constraint
from tokenmill.engine.grammars.grammar import Grammar
from tokenmill.engine.grammars.messages import Setup
from tokenmill.engine.grammars.sandbox import Sandbox
from tokenmill.engine.grammars.sandboxed import SandboxedMatcher
from tokenmill.text.tokenizer import Tokenizer

_MOST_REMEMBERED = 128  # Each holds its source and one mask.


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, model_size: int) -> None:
        self._tokenizer, self._model_size = tokenizer, model_size
        sandbox = Sandbox(partial(_setup, tokenizer, model_size))
        self._checked = lru_cache(_MOST_REMEMBERED)(partial(_check, sandbox))

    def compile(self, constraint: Constraint, scope: Hashable = None) -> Grammar:
        """May take long, so it belongs off the event loop and the engine's thread."""
        constraint.check_text()
        if constraint.simple:
            return Grammar.compile(constraint, self._tokenizer.byte_level, self._model_size)
        return Grammar(self._checked(constraint, scope).copy())


def _setup(tokenizer: Tokenizer, model_size: int) -> Setup:
    return Setup(tokenizer.to_json(), tokenizer.size, tokenizer.end_tokens, model_size)


def _check(sandbox: Sandbox, constraint: Constraint, scope: Hashable) -> SandboxedMatcher:
    """`scope` is only part of the cache key, so that timing tells no client about another's grammars."""
    matcher = SandboxedMatcher.compile(constraint, sandbox)
    matcher.allowed()  # Raises if the grammar is at fault.
    return matcher
