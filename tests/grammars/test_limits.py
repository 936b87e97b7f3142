import json
import random
import string

import jsonschema
import pydantic
import pytest

from tests import tiny
from tests.grammars.replies import END, compiler, favour, reply, text_of, tokenizer
from tokenmill.engine.grammars.compiler import GrammarCompiler
from tokenmill.engine.grammars.constraint import Constraint
from tokenmill.errors import InvalidRequestError

LABELS = ["".join(random.Random(i).choices(string.ascii_lowercase, k=12)) for i in range(4000)]


def schema(body):
    return Constraint.of_schema("field", body)


def grammar(text):
    return Constraint("field", "grammar", text)


def regex(text):
    return Constraint("field", "regex", text)


def choice(labels):
    return Constraint("field", "choice", json.dumps(labels))


def chain(length, link):
    definitions = {f"{i}": link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**definitions, f"{length}": {"const": 1}}}


def doubled(inner):
    return {"type": "object", "properties": {"a": inner, "b": inner}, "required": ["a", "b"]}


RULE_CHAIN = "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(5000)) + 'r5000: "b"'
HOSTILE = {
    "arrays": schema(chain(1000, lambda inner: {"type": "array", "items": inner})),
    "allOf": schema(chain(1500, lambda inner: {"allOf": [inner]})),
    "doubling": schema(chain(40, doubled)),
    "products": schema({"allOf": [{"anyOf": [{"required": [f"{i}{j}"]} for j in "ab"]} for i in range(30)]}),
    "own reference": schema({"$ref": "#"}),
    "endless object": schema(doubled({"$ref": "#"})),
    "embedded": grammar("start: %json " + json.dumps(chain(2500, lambda inner: inner))),
    "rules": grammar(RULE_CHAIN),
    "terminals": grammar("start: T0\n" + "".join(f"T{i}: T{i + 1}\n" for i in range(7000)) + 'T7000: "b"'),
    "negations": grammar("start: T\nT: " + "~" * 90_000 + '"a"'),
    "lark parentheses": grammar("start: " + "(" * 40_000 + '"a"' + ")" * 40_000),
    "gbnf parentheses": grammar("root ::= " + "(" * 40_000 + '"a"' + ")" * 40_000),
    "regex parentheses": regex("(" * 40_000 + "a" + ")" * 40_000),
    "endless literal": regex("(x|y)a{1000000000}"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_constraint_works_or_is_refused_before_its_first_token(name):
    assert not HOSTILE[name].simple
    try:
        compiled = compiler().compile(HOSTILE[name])
    except InvalidRequestError as error:
        assert error.problem.startswith("cannot be enforced")
    else:
        assert reply(compiled, most=3)[0]
    assert text_of(reply(compiler().compile(regex(f"after {name}")))[0]) == f"after {name}"


@pytest.mark.parametrize("text", [r"(\w+\s?){1,50000}{1,500}", "(x|y)a{1000000000}"])
def test_a_regex_that_would_fail_in_mid_reply_is_refused(text):
    with pytest.raises(InvalidRequestError, match="cannot be enforced"):
        compiler().compile(regex(text))


def test_a_repeated_repetition_that_passes_its_rehearsal_works_to_the_end():
    tokens, complete = reply(
        compiler().compile(regex(r"(\w+\s?){1,200}")), most=5000, bias={END: -50, **favour(" ", 9)}
    )
    assert (len(text_of(tokens).split()), complete) == (200, True)


def test_a_pattern_behind_a_free_string_is_rehearsed():
    properties = {"a": {"type": "string", "minLength": 900}, "b": {"pattern": "^(x|y)a{1000000000}$"}}
    with pytest.raises(InvalidRequestError, match="cannot be enforced"):
        compiler().compile(schema({"type": "object", "properties": properties, "required": ["a", "b"]}))


@pytest.mark.parametrize("seed", range(3))
def test_thousands_of_labels_work(seed):
    assert text_of(reply(compiler().compile(choice(LABELS)), seed)[0]) in LABELS
    assert json.loads(text_of(reply(compiler().compile(schema({"enum": LABELS})), seed)[0])) in LABELS


def test_labels_in_other_scripts_count_by_the_character():
    labels = [chr(0x4E00 + i) * 8 for i in range(3000)]
    assert json.loads(text_of(reply(compiler().compile(schema({"enum": labels})))[0])) in labels


@pytest.mark.parametrize("seed", range(3))
def test_600_optional_properties_work_to_the_end(seed):
    body = {"type": "object", "properties": dict.fromkeys(LABELS[:600], {"type": "boolean"})}  # noqa: RUF024
    body["additionalProperties"] = False
    tokens, complete = reply(compiler().compile(schema(body)), seed, most=9000, bias=favour("}", -50))
    assert complete
    assert LABELS[599] in json.loads(text_of(tokens))
    jsonschema.validate(json.loads(text_of(tokens)), body)


def test_everyday_schemas_need_no_sandbox():
    class Item(pydantic.BaseModel):
        """One line of an order."""

        name: str = pydantic.Field(max_length=40)
        price: float = pydantic.Field(ge=0.01)
        note: str | None = None

    class Order(pydantic.BaseModel):
        id: pydantic.UUID4
        items: list[Item] = pydantic.Field(min_length=1)
        extras: dict[str, int]

    assert schema(Order.model_json_schema()).simple
    assert schema({"type": "object"}).simple
    assert choice(["yes", "no"]).simple


@pytest.mark.parametrize(
    ("constraint", "problem"),
    [
        (schema({"uniqueItems": True}), 'failed to compile JSON schema: Unimplemented keys: ["uniqueItems"]'),
        (regex("secret("), "a regex is invalid: unclosed group"),
        (grammar("start: x"), 'at 1(8): unknown name: "x"'),
        (regex(r"[^\s\S]"), "no token can continue the reply."),
    ],
)
def test_an_error_gives_the_cause_and_no_generated_grammar(constraint, problem):
    with pytest.raises(InvalidRequestError) as caught:
        compiler().compile(constraint)
    assert caught.value.problem == f"cannot be enforced: {problem}"


def test_a_schema_too_deep_to_write_out_is_refused():
    body = {}
    for _ in range(100_000):
        body = {"items": body}
    with pytest.raises(InvalidRequestError, match="nested too deeply"):
        schema(body)


@pytest.mark.parametrize("make", [lambda text: choice([text]), regex])
def test_tokens_that_the_model_lacks_are_never_forced_or_allowed(make):
    wide = tokenizer(added=("zebra", "<image>"))
    assert min(wide.encode("zebra<image>")) >= tiny.TOKENS
    for text in ("zebra", "a zebra b", "a <image> b"):
        tokens, complete = reply(GrammarCompiler(wide, tiny.TOKENS).compile(make(text)))
        assert (text_of(tokens), complete) == (text, True)


def test_a_grammar_that_names_a_token_that_the_model_lacks_is_refused():
    with pytest.raises(InvalidRequestError, match="token that the model does not have"):
        GrammarCompiler(tokenizer(added=("<image>",)), tiny.TOKENS).compile(grammar("start: <image>"))


@pytest.mark.parametrize("text", ["a<|im_end|>b", "<|im_start|>", "cafe\u0301 noir"])
def test_forced_text_that_the_tokenizer_would_change_comes_out_as_written(text):
    compiled = GrammarCompiler(tokenizer(normalized=True), tiny.TOKENS).compile(choice([text]))
    tokens, complete = reply(compiled)
    assert (text_of(tokens), complete) == (text, True)
    assert tokenizer().special.keys().isdisjoint(tokens)


def test_a_rule_with_its_own_temperature_is_refused():
    with pytest.raises(InvalidRequestError, match="own temperature"):
        compiler().compile(Constraint("grammar", "grammar", "start: word\nword[temperature=0.5]: /[a-z]+/"))
