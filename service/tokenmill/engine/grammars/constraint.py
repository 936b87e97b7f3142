"""What a request asks its reply to match, before it is compiled."""

import json
import re
from dataclasses import dataclass
from typing import Literal

from tokenmill.engine.grammars.simple import simple_choice, simple_schemas
from tokenmill.errors import InvalidRequestError
from tokenmill.json_types import Json

LARGEST_GRAMMAR = 100_000  # Characters.

# The head of a Lark rule with attributes. llguidance leaves this one for its caller to apply.
_OWN_TEMPERATURE = re.compile(r"^[ \t]*[\w?!-]+[ \t]*\[[^\n\[]{0,500}?\btemperature[ \t]*=", re.MULTILINE)
# One fixed layout. A model that likes whitespace could otherwise write it until its tokens run out.
_JSON_LAYOUT = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,  # A keyword that cannot be enforced is an error.
    "coerce_one_of": False,
}


@dataclass(frozen=True)
class Constraint:
    field: str  # What the client calls it, for error messages.
    kind: Literal["regex", "choice", "grammar", "lark"]  # "grammar" is the client's text, and "lark" is ours.
    source: str
    of_simple_schemas: bool = False

    @staticmethod
    def of_schema(field: str, schema: Json) -> "Constraint":
        return Constraint(field, "lark", f"start: {json_rule(field, schema)}", simple_schemas([schema]))

    @property
    def simple(self) -> bool:
        """Whether it is sure to be cheap to compile and to enforce."""
        return simple_choice(self.source) if self.kind == "choice" else self.of_simple_schemas

    def check_text(self) -> None:
        if (size := len(self.source)) > LARGEST_GRAMMAR:
            raise InvalidRequestError(self.field, f"has {size} characters. The limit is {LARGEST_GRAMMAR}.")
        if self.kind == "grammar" and _OWN_TEMPERATURE.search(self.source):
            raise InvalidRequestError(self.field, "gives a rule its own temperature, which is not supported.")
        try:
            self.source.encode()
        except UnicodeEncodeError as error:
            surrogate = self.source[error.start]
            raise InvalidRequestError(self.field, f"holds a lone surrogate, {surrogate!a}.") from None


def json_rule(field: str, schema: Json) -> str:
    """A Lark rule for one line of JSON that fits the schema."""
    try:
        return "%json " + json.dumps({**schema, "x-guidance": _JSON_LAYOUT}, ensure_ascii=False)
    except RecursionError:
        raise InvalidRequestError(field, "is nested too deeply.") from None
