"""The grammar that a request asks for, directly or by requiring a tool call."""

from tokenmill.engine.grammars.grammar import Constraint, Grammar, json_rule
from tokenmill.errors import InvalidRequestError
from tokenmill.serving.prompts import PromptEncoder
from tokenmill.serving.request import MOST_CALLS, Request, ToolChoice
from tokenmill.text.forced_calls import call_grammar
from tokenmill.text.template import Chat


def grammar_of(request: Request, encoder: PromptEncoder) -> Grammar | None:
    constraint = _constraint(request)
    return Grammar.compile(constraint, encoder.tokenizer.byte_level) if constraint else None


def _constraint(request: Request) -> Constraint | None:
    """A required tool call is a grammar too. A grammar's reply must be whole, so nothing else may end it."""
    chat, choice, constraint = request.prompts[0], request.tool_choice, request.constraint
    tools = chat.tools if isinstance(chat, Chat) and choice.mode != "none" else []
    if choice.mode == "required":
        functions = [tool["function"] for tool in tools if choice.name in (None, tool["function"]["name"])]
        if not functions:
            raise InvalidRequestError("tool_choice", "asks for a tool that is not in `tools`.")
        rules = {function["name"]: json_rule(_closed(function["parameters"])) for function in functions}
        constraint = Constraint("tools", "lark", call_grammar(rules, most_calls(choice)))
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


def most_calls(choice: ToolChoice) -> int:
    return MOST_CALLS if choice.parallel and choice.name is None else 1
