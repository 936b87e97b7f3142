"""Follows a grammar that runs in the sandbox, and keeps a slow one from holding up the step."""

import time
import weakref

from tokenmill.engine.grammars.constraint import Constraint
from tokenmill.engine.grammars.messages import Advance, Answer, Check
from tokenmill.engine.grammars.rehearsal import REHEARSED_TOKENS
from tokenmill.engine.grammars.sandbox import Sandbox, SandboxProcess, start_failure
from tokenmill.errors import InvalidRequestError

# Seconds that a step waits for a mask: about what one takes that visits all of 49,000 tokens. A grammar that
# usually takes longer is not waited for at all, and its sequence sits out steps instead.
_STEP_BUDGET = 0.002
# Grammars that usually take longer than this run one at a time, so together they use at most one core.
_TAKE_TURNS_ABOVE = 5 * _STEP_BUDGET
_SMOOTHING = 0.2  # The weight of the latest mask in "usually".


class SandboxedMatcher:
    """Holds a process from its first token on, so a request that waits in the queue holds none."""

    def __init__(self, constraint: Constraint, sandbox: Sandbox, first: Answer) -> None:
        self._constraint, self._sandbox = constraint, sandbox
        self._first = first
        self._answer: Answer | None = first
        self._process: SandboxProcess | None = None
        self._usual_seconds = first.seconds / REHEARSED_TOKENS
        self._wait_until = 0.0

    @staticmethod
    def compile(constraint: Constraint, sandbox: Sandbox) -> "SandboxedMatcher":
        process = sandbox.take()
        process.ask(Check(constraint))
        matcher = SandboxedMatcher(constraint, sandbox, process.answer())
        sandbox.give_back(process)
        return matcher

    def copy(self) -> "SandboxedMatcher":
        """At the start of a reply."""
        return SandboxedMatcher(self._constraint, self._sandbox, self._first)

    @property
    def ready(self) -> bool:
        if self._answer or not self._process:
            return True
        return self._process.answered(self._wait_until - time.monotonic())

    @property
    def slow(self) -> bool:
        return self._usual_seconds > _STEP_BUDGET

    @property
    def complete(self) -> bool:
        return self._latest().complete

    def forced(self) -> list[int]:
        return list(self._latest().forced)

    def allowed(self) -> bytes:
        answer = self._latest()
        if answer.fault:
            raise start_failure(answer.fault)
        if answer.problem:
            raise InvalidRequestError(self._constraint.field, answer.problem)
        return answer.allowed

    def advance(self, token: int) -> None:
        self.allowed()  # The last answer has to be read before the next question.
        first_of = None if self._process else self._constraint
        if not self._process:
            self._process = self._sandbox.take()
            weakref.finalize(self, self._sandbox.give_back, self._process)
        self._process.ask(Advance(token, first_of, take_turns=self._usual_seconds > _TAKE_TURNS_ABOVE))
        self._answer = None
        self._wait_until = time.monotonic() + (0 if self.slow else _STEP_BUDGET)

    def _latest(self) -> Answer:
        if not self._answer:
            assert self._process
            self._answer = self._process.answer()
            self._usual_seconds += _SMOOTHING * (self._answer.seconds - self._usual_seconds)
        return self._answer
