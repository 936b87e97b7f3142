from contextlib import suppress

import numpy as np
import psutil
import pytest

from tests import tiny
from tests.grammars.replies import compiler as shared_compiler
from tests.grammars.replies import reply, text_of, tokenizer
from tests.server import eventually
from tokenmill.engine.grammars.compiler import GrammarCompiler
from tokenmill.engine.grammars.constraint import Constraint
from tokenmill.errors import InvalidRequestError

DIGITS = Constraint("field", "regex", "[0-9]{5}")


def started():
    """A new compiler, the digits compiled with it, and its fork server."""
    others = set(psutil.Process().children())
    compiler = GrammarCompiler(tokenizer(), tiny.TOKENS)
    compiled = compiler.compile(DIGITS)
    (fork_server,) = set(psutil.Process().children()) - others
    return compiler, compiled, fork_server


def ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def after_one_digit(compiled):
    grammar = compiled.copy()
    grammar.advance(tokenizer().encode("1")[0])
    return grammar


def test_a_stalled_grammar_is_not_ready_and_holds_up_no_other():
    _, compiled, fork_server = started()
    expected = reply(compiled)
    (process,) = fork_server.children()
    process.suspend()
    try:
        stalled = after_one_digit(compiled)
        assert not stalled.ready
        assert reply(compiled) == expected
        assert not stalled.ready
    finally:
        process.resume()
    eventually(lambda: stalled.ready)
    stalled.mask(logits := np.zeros(tiny.TOKENS, np.float32))
    assert sorted(text_of(np.flatnonzero(logits == 0).tolist())) == list("0123456789")


def test_a_process_that_dies_fails_its_own_sequence_alone():
    _, compiled, fork_server = started()
    (process,) = fork_server.children()
    doomed, other = after_one_digit(compiled), after_one_digit(compiled)
    assert not doomed.complete
    process.kill()
    eventually(lambda: ended(process))
    for grammar in (doomed, other):
        grammar.advance(tokenizer().encode("2")[0])
    assert (doomed.ready, doomed.complete, doomed.forced()) == (True, False, [])
    with pytest.raises(InvalidRequestError, match="cannot be enforced"):
        doomed.mask(np.zeros(tiny.TOKENS, np.float32))
    other.mask(logits := np.zeros(tiny.TOKENS, np.float32))
    assert (logits == 0).sum() == 10


def test_the_sandbox_starts_again_after_it_is_killed():
    _, compiled, fork_server = started()
    expected = reply(compiled)
    for process in [*fork_server.children(), fork_server]:
        process.kill()
        eventually(lambda: ended(process))  # noqa: B023
    assert reply(compiled) == expected


def test_processes_are_reused_and_end_with_their_compiler():
    compiler, compiled, fork_server = started()
    waiting = [compiled.copy() for _ in range(50)]
    for seed in range(5):
        reply(compiled, seed)
    (process,) = fork_server.children()
    del compiler, compiled, waiting
    eventually(lambda: ended(fork_server) and ended(process))


def test_a_verdict_is_remembered_only_within_a_scope(monkeypatch):
    compiler, _, _ = started()
    monkeypatch.setattr("tokenmill.engine.grammars.sandbox.Sandbox.take", lambda self: 1 / 0)
    compiler.compile(DIGITS)
    with pytest.raises(ZeroDivisionError):
        compiler.compile(DIGITS, scope="another key")


def test_a_grammar_is_slow_once_its_masks_are_over_budget():
    grammar = started()[0].compile(Constraint("field", "grammar", 'start: e\ne: e e | "a"')).copy()
    for _ in range(2000):  # Each mask takes longer than the last, until the grammar passes its limits.
        if grammar.slow:
            break
        grammar.advance(tokenizer().encode("a")[0])
    assert grammar.slow
    assert not shared_compiler().compile(Constraint("field", "choice", '["a"]')).slow
