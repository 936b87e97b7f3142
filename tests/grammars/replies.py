"""Random replies under a grammar, with no model."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import tokenizers

from tests import tiny
from tokenmill.engine.grammars.compiler import GrammarCompiler
from tokenmill.text.tokenizer import Tokenizer

END = 2


@cache
def tokenizer(added=(), normalized=False):
    backend = tokenizers.Tokenizer.from_str(tiny.byte_level_tokenizer().backend_tokenizer.to_str())
    backend.add_tokens(list(added))
    if normalized:
        backend.normalizer = tokenizers.normalizers.NFC()
    with tempfile.TemporaryDirectory() as folder:
        backend.save(f"{folder}/tokenizer.json")
        return Tokenizer(Path(folder, "tokenizer.json"), [END])


@cache
def compiler():
    return GrammarCompiler(tokenizer(), tokenizer().size)


def reply(grammar, seed=0, most=60, size=tiny.TOKENS, bias=None):
    """The tokens, and whether they complete the grammar."""
    grammar, random, tokens = grammar.copy(), np.random.default_rng(seed), []
    while len(tokens) < most and not grammar.complete:
        assert all(token < size for token in grammar.forced())
        logits = random.gumbel(size=size).astype(np.float32)
        for token, amount in (bias or {}).items():
            logits[token] += amount
        grammar.mask(logits)
        assert np.isfinite(logits.max())
        tokens.append(int(logits.argmax()))
        grammar.advance(tokens[-1])
    return tokens, grammar.complete


def text_of(tokens):
    return tokenizer().decode([token for token in tokens if token != END])


def favour(characters, amount):
    return {tokenizer().encode(character)[0]: amount for character in characters}
