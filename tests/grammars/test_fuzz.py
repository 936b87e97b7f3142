"""Generated schemas, regexes and grammars. Each runs in the sandbox first, under its caps on memory and time.

For a longer run, set FUZZ_EXAMPLES and pass --hypothesis-seed.
"""

import json
import os
import re
from dataclasses import replace
from typing import Annotated

import jsonschema
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import Field, TypeAdapter

from tests.grammars.replies import compiler, favour, reply, text_of
from tokenmill.engine.grammars.constraint import Constraint
from tokenmill.errors import InvalidRequestError

fuzz = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)), derandomize="FUZZ_EXAMPLES" not in os.environ
)

WORDS = st.sampled_from(
    ["a", "b", "", "é", "🦜", '"', "\\", "\n", "\x7f", "<|im_end|>", "%json {}", "the window"]
)
COUNTS = st.sampled_from([0, 1, 2, 3, 7, 40])
NUMBERS = COUNTS | st.sampled_from([-1, -0.5, 0.001, 4999, 2**53, -(2**53), 2**64, 1e308, 1e-9])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)
REPEATS = st.sampled_from(["*", "+", "?", "{2}", "{0,3}", "{1,40}"])
REGEXES = st.recursive(
    st.sampled_from(["a", "b", "é", "[a-c]", "[0-9]", "[^a]", ".", "/", '"', " ", r"<\|im_end\|>"]),
    lambda inner: (
        st.builds("(?:{}){}".format, inner, REPEATS)
        | st.builds("(?:{}|{})".format, inner, inner)
        | st.builds("{}{}".format, inner, inner)
    ),
    max_leaves=6,
)
REFERENCES = st.sampled_from(["#/$defs/a", "#/$defs/b", "#"]).map(lambda target: {"$ref": target})


def typed(name, **optional):
    return st.fixed_dictionaries({"type": st.just(name)}, optional=optional)


def containers(inner):
    several = st.lists(inner, min_size=1, max_size=3)
    objects = st.builds(
        lambda properties, required, others: {
            "type": "object",
            "properties": properties,
            "required": list(properties)[:required],
            "additionalProperties": others,
        },
        st.dictionaries(WORDS, inner, max_size=3),
        COUNTS,
        st.booleans() | inner,
    )
    return st.one_of(
        objects,
        typed("array", items=inner, minItems=COUNTS, maxItems=COUNTS),
        typed("array", prefixItems=several),
        st.dictionaries(st.sampled_from(["anyOf", "allOf", "oneOf"]), several, min_size=1, max_size=1),
        st.builds(dict.__or__, inner, inner),
    )


BOUNDS = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], NUMBERS)
SUBSCHEMAS = st.recursive(
    st.one_of(
        typed("string", minLength=COUNTS, maxLength=COUNTS),
        typed("string", pattern=REGEXES, format=st.sampled_from(["date", "uuid", "email"])),
        typed("integer", **BOUNDS),
        typed("number", **BOUNDS),
        st.fixed_dictionaries({"enum": st.lists(WORDS | VALUES, min_size=1, max_size=3)}),
        REFERENCES,
    ),
    containers,
    max_leaves=5,
)
SCHEMAS = st.builds(lambda root, a, b: {**root, "$defs": {"a": a, "b": b}}, *[SUBSCHEMAS] * 3) | SUBSCHEMAS
KEYWORDS = st.sampled_from(
    "type properties required items anyOf allOf enum const format pattern minItems maxLength minimum "  # noqa: SIM905
    "multipleOf additionalProperties patternProperties $ref $defs $id title x-guidance".split()
)
MALFORMED = st.builds(dict.__or__, SUBSCHEMAS, st.dictionaries(KEYWORDS, VALUES | SUBSCHEMAS, max_size=2))
EXPANSIONS = st.recursive(
    st.sampled_from(["x", "y", '"a"', '""', '"ab"', "T", "<|im_start|>", "<[3-900]>", "<[7]>"])
    | st.builds("/{}/".format, REGEXES)
    | st.builds(lambda schema: f"%json {json.dumps(schema)}", SUBSCHEMAS),
    lambda inner: (
        st.builds("({}){}".format, inner, REPEATS)
        | st.builds("{} {}".format, inner, inner)
        | st.builds("({} | {})".format, inner, inner)
        | st.builds('%lark {{\nstart: {}\nx: "x"\n}}'.format, inner)
    ),
    max_leaves=4,
)
DIRECTIVES = st.sampled_from(
    ["", '%ignore " "', "%import common.INT", '%llguidance {"no_forcing": true}', 'z[stop="a"]: /.*/']
)
LARK = st.builds("start: {}\nx: {}\ny: {}\nT: /[a-z]+/\n{}".format, *[EXPANSIONS] * 3, DIRECTIVES)
GBNF_BODIES = st.lists(st.sampled_from(['"a"', "x", "x?", "[a-c]+", "|", "(x x)*", '"é"{2,9}']), max_size=4)
GBNF = st.builds("root ::= {}\nx ::= {}".format, *[GBNF_BODIES.map(" ".join)] * 2)


@st.composite
def damaged(draw, texts):
    text = draw(texts)
    cut = draw(st.integers(0, len(text)))
    return text[:cut] + draw(st.text('(){}[]|*"\\/%:\n\0é\ud800', max_size=3)) + text[cut + 1 :]


def outcome(constraint, seed):
    """A finished reply's text, or else its tokens or its refusal."""
    try:
        tokens, complete = reply(compiler().compile(constraint), seed, bias=favour('"]},', 4))
    except InvalidRequestError as error:
        assert error.field == "field"
        assert len(error.problem) < 250
        assert not re.search(r"\n|x-guidance\"|whitespace_flexible|panic", error.problem), error.problem
        return error
    return text_of(tokens) if complete else tokens


def schema_outcome(schema, seed):
    constraint = Constraint.of_schema("field", schema)
    result = outcome(replace(constraint, of_simple_schemas=False), seed)
    if constraint.simple:
        assert not re.search("too complex|CPU time", str(result))
        assert repr(outcome(constraint, seed)) == repr(result)
    return result


@fuzz
@given(SCHEMAS, st.integers(0, 9))
@example({"type": "integer", "minimum": 2**64, "maximum": 2**64}, 0)
@example({"type": "integer", "minimum": -(2**64), "maximum": -(2**64)}, 0)
def test_a_schema_is_refused_or_its_replies_validate(schema, seed):
    if isinstance(text := schema_outcome(schema, seed), str):
        jsonschema.Draft202012Validator(schema).validate(json.loads(text))


@fuzz
@given(MALFORMED)
def test_a_malformed_schema_is_refused_or_gives_json(schema):
    if isinstance(text := schema_outcome(schema, 0), str):
        json.loads(text)


@fuzz
@given(REGEXES, st.integers(0, 9))
@example(r"a<\|im_end\|>b", 0)
def test_a_regex_is_refused_or_its_replies_match(regex, seed):
    result = outcome(Constraint("field", "regex", regex), seed)
    if isinstance(result, str):
        # Pydantic matches in linear time, where `re` could backtrack for ever.
        TypeAdapter(Annotated[str, Field(pattern=f"^(?:{regex})$")]).validate_python(result)
    elif isinstance(result, InvalidRequestError):
        assert "too complex" in result.problem


@fuzz
@given(st.lists(WORDS | st.text(max_size=5), min_size=1, max_size=5), st.integers(0, 9))
def test_a_choice_gives_one_of_its_labels(labels, seed):
    assert outcome(Constraint("field", "choice", json.dumps(labels)), seed) in labels


@fuzz
@given(
    st.builds(Constraint, st.just("field"), st.just("grammar"), LARK | GBNF | damaged(LARK | GBNF))
    | st.builds(Constraint, st.just("field"), st.just("regex"), damaged(REGEXES))
)
def test_any_grammar_text_has_one_outcome(constraint):
    assert repr(outcome(constraint, 0)) == repr(outcome(constraint, 0))
