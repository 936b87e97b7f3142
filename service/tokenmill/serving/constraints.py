"""The grammar that a request asks for, directly or by requiring a tool call."""

from weakref import WeakKeyDictionary

from tokenmill.engine.grammars.compiler import GrammarCompiler
from tokenmill.engine.grammars.constraint import Constraint, json_rule
from tokenmill.engine.grammars.grammar import Grammar
from tokenmill.engine.grammars.simple import simple_schemas
from tokenmill.errors import InvalidRequestError
from tokenmill.json_types import Json
from tokenmill.serving.prompts import PromptEncoder
from tokenmill.serving.request import MOST_CALLS, Request, ToolChoice
from tokenmill.text.forced_calls import call_grammar
from tokenmill.text.template import Chat

# One for each model. Its sandbox ends when the model is dropped.
_compilers: WeakKeyDictionary[PromptEncoder, GrammarCompiler] = WeakKeyDictionary()


def grammar_of(request: Request, encoder: PromptEncoder) -> Grammar | None:
    if not (constraint := _constraint(request)):
        return None
    if encoder not in _compilers:
        _compilers.setdefault(encoder, GrammarCompiler(encoder.tokenizer, encoder.vocabulary))
    return _compilers[encoder].compile(constraint, request.scope)


def needs_sandbox(request: Request) -> bool:
    """Whether `grammar_of` may wait seconds for another process. This itself is quick."""
    if request.tool_choice.mode == "required":
        return not simple_schemas(list(_required_tools(request).values()))
    return bool(request.constraint and not request.constraint.simple)


def _constraint(request: Request) -> Constraint | None:
    """A required tool call is a grammar too. No stop may cut a grammar's reply short."""
    chat, choice, constraint = request.prompts[0], request.tool_choice, request.constraint
    tools = chat.tools if isinstance(chat, Chat) and choice.mode != "none" else []
    if choice.mode == "required":
        if not (schemas := _required_tools(request)):
            raise InvalidRequestError("tool_choice", "asks for a tool that is not in `tools`.")
        rules = {name: json_rule("tools", schema) for name, schema in schemas.items()}
        source = call_grammar(rules, most_calls(choice))
        constraint = Constraint("tools", "lark", source, simple_schemas(list(schemas.values())))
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


def _required_tools(request: Request) -> dict[str, Json]:
    """The schema of each tool that the reply may call, by name."""
    chat, name = request.prompts[0], request.tool_choice.name
    functions = [tool["function"] for tool in chat.tools] if isinstance(chat, Chat) else []
    return {f["name"]: _closed(f["parameters"]) for f in functions if name in (None, f["name"])}


def _closed(parameters: Json) -> Json:
    """Arguments are an object, and hold nothing that the tool did not ask for."""
    composed = not parameters.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf"})
    return parameters if composed else {"type": "object", "additionalProperties": False, **parameters}


def most_calls(choice: ToolChoice) -> int:
    return MOST_CALLS if choice.parallel and choice.name is None else 1
