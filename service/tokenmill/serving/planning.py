"""The checks that a request passes on its way to the engine, and the tasks that it becomes."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from importlib import import_module

from tokenmill.engine.generation import Reporting, Stopping, Task
from tokenmill.engine.sampling.sampler import Sampling
from tokenmill.errors import InvalidRequestError
from tokenmill.serving.constraints import grammar_of, most_calls
from tokenmill.serving.footprint import Footprint
from tokenmill.serving.prompts import PromptEncoder, Rendered, field_of
from tokenmill.serving.request import MOST_CHOICES, Options, Prompt, Request
from tokenmill.store.manifest import GenerationDefaults
from tokenmill.text.forced_calls import ForcedCallParser
from tokenmill.text.marked_replies import MarkedParser
from tokenmill.text.parts import Parser, PlainParser
from tokenmill.text.template import Chat


@dataclass(frozen=True)
class Plan:
    tasks: list[Task]  # One for each choice: all of the first prompt's, then all of the second's.
    n: int
    parser: Callable[[], Parser]

    @property
    def prompts(self) -> list[list[int]]:
        return [task.prompt for task in self.tasks[:: self.n]]


@dataclass(frozen=True)
class _Reading:
    """How a prompt reaches the model, and how its reply is to be read."""

    prompt: Rendered
    parser: Callable[[], Parser] = PlainParser
    shown: frozenset[int] = frozenset()  # Special tokens that stay in the text for the parser to find.


@dataclass(frozen=True)
class Planner:
    encoder: PromptEncoder
    defaults: GenerationDefaults

    def plan(self, request: Request) -> Plan:
        """Tokenizes and compiles grammars, so it belongs off the event loop."""
        try:
            return self._plan(request)
        except InvalidRequestError as error:
            field = error.field and request.field_names.get(error.field, error.field)
            raise InvalidRequestError(field, error.problem) from None

    def _plan(self, request: Request) -> Plan:
        options, n, tokenizer = request.options, request.options.n or 1, self.encoder.tokenizer
        if not 0 < (choices := len(request.prompts) * n) <= MOST_CHOICES:
            raise InvalidRequestError("prompt", f"asks for {choices} choices, not 1 to {MOST_CHOICES}.")
        grammar = grammar_of(request, self.encoder)
        if request.logprobs is not None:
            tokenizer.byte_level  # noqa: B018 - Labels need it, so a failure must come before any output.
        sampling, footprint, tasks = self._sampling(options), Footprint(request), []
        open_ended = options.max_tokens is None and request.default_max_tokens is None
        for prompt in request.prompts:
            reading = self._reading(prompt, request, constrained=grammar is not None)
            tokens = self.encoder.fit(reading.prompt, request.add_special_tokens, request.keep_last_tokens)
            shown = frozenset(tokenizer.special) if options.skip_special_tokens is False else reading.shown
            reporting = Reporting(request.logprobs, request.score_prompt, shown)
            stopping = self._stopping(request, field_of(reading.prompt), len(tokens))
            promised = max(stopping.min_tokens, 1) if open_ended else stopping.max_tokens
            footprint.add(len(tokens), self.encoder.echo_length(reading.prompt), promised)
            tasks += [
                Task(tokens, replace(sampling, choice=i), stopping, reporting, grammar) for i in range(n)
            ]
        if open_ended:  # Nearly all replies end long before the context does, so a refusal would be wrong.
            tasks = [_at_most(promised + footprint.spare_tokens, task) for task in tasks]
        return Plan(tasks, n, reading.parser)

    def _reading(self, prompt: Prompt, request: Request, constrained: bool) -> _Reading:
        if not isinstance(prompt, Chat):
            return _Reading(prompt)
        choice, template = request.tool_choice, self.encoder.template
        tools = prompt.tools if choice.mode != "none" else []
        # A grammar binds from the first token, so it leaves no room for reasoning.
        text = self.encoder.render(replace(prompt, tools=tools), skip_reasoning=constrained)
        if constrained:
            return _Reading(text, ForcedCallParser if choice.mode == "required" else PlainParser)
        if not (format := template.reply_format(text.text, with_calls=bool(tools))):
            return _Reading(text)
        shown = frozenset(id for id, mark in self.encoder.tokenizer.special.items() if format.mentions(mark))
        # The parser's library is slow to import. That belongs here, not at start-up or on the event loop.
        import_module("transformers.utils.chat_parsing")
        return _Reading(text, partial(MarkedParser, format, tools, most_calls(choice)), shown)

    def _stopping(self, request: Request, prompt_field: str, prompt_tokens: int) -> Stopping:
        options, context = request.options, self.encoder.context
        room, asked, least = context - prompt_tokens, options.max_tokens, options.min_tokens or 0
        if asked is None and not room:
            raise InvalidRequestError(prompt_field, f"fills the model's context of {context} tokens.")
        most = min(room, max(least, request.default_max_tokens or room)) if asked is None else asked
        if most > room:
            raise InvalidRequestError(
                "max_tokens",
                f"is {most}, but after the prompt's {prompt_tokens} tokens, "
                f"the model's context of {context} has room for {room}.",
            )
        if least > most:
            raise InvalidRequestError("min_tokens", f"is {least}, but the reply is limited to {most} tokens.")
        ends = [] if options.ignore_eos else self.defaults.stop_token_ids
        tokens = frozenset(ends + self.encoder.known("stop_token_ids", options.stop_token_ids or []))
        return Stopping(most, least, tokens, tuple(options.stop or ()))

    def _sampling(self, options: Options) -> Sampling:
        self.encoder.known("logit_bias", list(options.logit_bias or ()))
        names = {field.name for field in fields(Sampling)}
        defaults = {"seed": secrets.randbits(64), **self.defaults.model_dump(include=names)}
        return Sampling(**defaults | options.model_dump(include=names, exclude_none=True))


def _at_most(tokens: int, task: Task) -> Task:
    if task.stopping.max_tokens <= tokens:
        return task
    return replace(task, stopping=replace(task.stopping, max_tokens=tokens))
