"""The checks that a request passes on its way to the engine, and the tasks that it becomes."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial

from tokenmill.engine.generation import Reporting, Stopping, Task
from tokenmill.engine.grammar import Constraint, Grammar, json_rule
from tokenmill.engine.sampling import Sampling
from tokenmill.errors import InvalidRequestError
from tokenmill.serving.prompts import PromptReader
from tokenmill.serving.request import MOST_CALLS, MOST_CHOICES, Options, Prompt, Request, ToolChoice
from tokenmill.store.manifest import GenerationDefaults
from tokenmill.text.forced_calls import ForcedCallParser, call_grammar
from tokenmill.text.marked_replies import MarkedParser
from tokenmill.text.parts import Parser, PlainParser
from tokenmill.text.reply_formats import END_THINK, opens_reasoning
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

    prompt: str | list[int]
    parser: Callable[[], Parser] = PlainParser
    marks: frozenset[int] = frozenset()  # Special tokens that the parser has to see.


@dataclass(frozen=True)
class Planner:
    reader: PromptReader
    defaults: GenerationDefaults

    def plan(self, request: Request) -> Plan:
        """Tokenizes and compiles grammars, so it belongs off the event loop."""
        try:
            return self._plan(request)
        except InvalidRequestError as error:
            field = error.field and request.field_names.get(error.field, error.field)
            raise InvalidRequestError(field, error.problem) from None

    def _plan(self, request: Request) -> Plan:
        options, n, tokenizer = request.options, request.options.n or 1, self.reader.tokenizer
        if not 0 < (choices := len(request.prompts) * n) <= MOST_CHOICES:
            raise InvalidRequestError("prompt", f"asks for {choices} choices, not 1 to {MOST_CHOICES}.")
        constraint = _constraint(request)
        grammar = Grammar.compile(constraint, tokenizer.byte_level) if constraint else None
        if request.logprobs is not None:
            tokenizer.byte_level  # noqa: B018 - Built here, and not on the event loop.
        sampling, tasks = self._sampling(options), []
        for prompt in request.prompts:
            reading = self._reading(prompt, request, constraint)
            is_chat = isinstance(prompt, Chat)
            special = not is_chat if request.add_special_tokens is None else request.add_special_tokens
            field = "messages" if is_chat else "prompt"
            tokens = self.reader.fit(field, reading.prompt, special, request.keep_last_tokens)
            shown = frozenset(tokenizer.special) if options.skip_special_tokens is False else reading.marks
            reporting = Reporting(request.logprobs, request.score_prompt, shown)
            stopping = self._stopping(request, field, len(tokens))
            tasks += [
                Task(tokens, replace(sampling, choice=i), stopping, reporting, grammar) for i in range(n)
            ]
        return Plan(tasks, n, reading.parser)

    def _reading(self, prompt: Prompt, request: Request, constraint: Constraint | None) -> _Reading:
        if not isinstance(prompt, Chat):
            return _Reading(prompt)
        choice, template = request.tool_choice, self.reader.template
        tools = prompt.tools if choice.mode != "none" else []
        text = template.render(replace(prompt, tools=tools))
        if constraint:  # The grammar binds from the first token, so it leaves no room for reasoning.
            text += f"{END_THINK}\n\n" if opens_reasoning(text) else ""
            return _Reading(text, ForcedCallParser if choice.mode == "required" else PlainParser)
        if not (format := template.reply_format(text, with_calls=bool(tools))):
            return _Reading(text)
        marks = frozenset(id for id, mark in self.reader.tokenizer.special.items() if format.mentions(mark))
        return _Reading(text, partial(MarkedParser, format, tools, _most_calls(choice)), marks)

    def _stopping(self, request: Request, prompt_field: str, prompt_tokens: int) -> Stopping:
        options, context = request.options, self.reader.context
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
        tokens = frozenset(ends + self.reader.known("stop_token_ids", options.stop_token_ids or []))
        return Stopping(most, least, tokens, tuple(options.stop or ()))

    def _sampling(self, options: Options) -> Sampling:
        self.reader.known("logit_bias", list(options.logit_bias or ()))
        names = {field.name for field in fields(Sampling)}
        defaults = {"seed": secrets.randbits(64), **self.defaults.model_dump(include=names)}
        return Sampling(**defaults | options.model_dump(include=names, exclude_none=True))


def _constraint(request: Request) -> Constraint | None:
    """A required tool call is a grammar too. A grammar's reply must be whole, so nothing else may end it."""
    chat, choice, constraint = request.prompts[0], request.tool_choice, request.constraint
    tools = chat.tools if isinstance(chat, Chat) and choice.mode != "none" else []
    if choice.mode == "required":
        functions = [tool["function"] for tool in tools if choice.name in (None, tool["function"]["name"])]
        if not functions:
            raise InvalidRequestError("tool_choice", "asks for a tool that is not in `tools`.")
        rules = {function["name"]: json_rule(_closed(function["parameters"])) for function in functions}
        constraint = Constraint("tools", "lark", call_grammar(rules, _most_calls(choice)))
    elif constraint and tools:
        raise InvalidRequestError(
            constraint.field, 'leaves no way to call a tool. Set tool_choice to "none" or "required".'
        )
    for option in ("stop", "stop_token_ids", "min_tokens"):
        if constraint and getattr(request.options, option):
            raise InvalidRequestError(
                option, f"cannot be used while a grammar enforces `{constraint.field}`."
            )
    return constraint


def _closed(parameters: dict[str, object]) -> dict[str, object]:
    """Arguments are an object, and hold nothing that the tool did not ask for."""
    composed = not parameters.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf"})
    return parameters if composed else {"type": "object", "additionalProperties": False, **parameters}


def _most_calls(choice: ToolChoice) -> int:
    return MOST_CALLS if choice.parallel and choice.name is None else 1
