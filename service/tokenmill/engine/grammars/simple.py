"""Recognizes the everyday constraints, which are sure to be cheap and so need no sandbox.

This is an allowlist. A constraint that it does not recognize still works, in the sandbox.
"""

import re
from collections.abc import Sequence
from typing import Any

from tokenmill.json_types import Json

# A schema's size is the characters of its names and constants, plus _SUBSCHEMA_SIZE for each subschema, with
# every `$ref` written out. llguidance tokenizes all the text that is forced next at each token, and this much
# text takes about as long as a mask that has to visit the whole vocabulary.
_LARGEST_SCHEMA = 8_000
_LARGEST_TOTAL = 40_000  # Of all the tools in one request.
_SUBSCHEMA_SIZE = 16
# llguidance recurses for each level and each property. It takes about 1,000 levels to overflow its stack.
_DEEPEST = 24
_MOST_PROPERTIES = 100
_MOST_BRANCHES = 16  # Of `anyOf`, that a mask may have to follow at once.

LARGEST_EXACT_INTEGER = 2**53 - 1  # llguidance reads numbers as doubles.

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "$comment"}
_ROOT_KEYWORDS = {"$schema", "$defs", "definitions"}
_LARGEST_BOUNDS = {
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], 5_000),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], LARGEST_EXACT_INTEGER),
}
_PLAIN_NUMBER = re.compile(r"-?\d+(\.\d{1,6})?")
_LOCAL_REF = re.compile(r"#/(\$defs|definitions)/([\w.-]+)", re.ASCII)
_STRUCTURE = {"type", "properties", "required", "additionalProperties", "items"}


def simple_choice(labels_as_json: str) -> bool:
    return len(labels_as_json) <= _LARGEST_SCHEMA


def simple_schemas(schemas: Sequence[Json]) -> bool:
    """Gives up at the size limit, so it is quick on input of any size."""
    room = _LARGEST_TOTAL
    try:
        for schema in schemas:
            room -= _Measure(schema, min(room, _LARGEST_SCHEMA)).size()
    except _NotSimpleError:
        return False
    return True


class _NotSimpleError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NotSimpleError


class _Measure:
    def __init__(self, root: Json, limit: int) -> None:
        self._root, self._limit, self._size = root, limit, 0
        self._referenced: set[tuple[str, str]] = set()

    def size(self) -> int:
        _require(len(self._root) * _SUBSCHEMA_SIZE <= self._limit)
        self._visit({key: value for key, value in self._root.items() if key not in _ROOT_KEYWORDS})
        # Unused definitions count too, because an `$id` in one could change what a `$ref` means.
        for section in ("$defs", "definitions"):
            for name, definition in self._mapping(self._root, section).items():
                if (section, name) not in self._referenced:
                    self._visit(definition)
        return self._size

    def _visit(self, schema: Any, depth: int = 0, branches: int = 1, repeats: int = 1) -> None:
        self._add(_SUBSCHEMA_SIZE * repeats)
        _require(depth <= _DEEPEST and branches <= _MOST_BRANCHES)
        if isinstance(schema, bool):
            return
        _require(isinstance(schema, dict) and len(schema) * _SUBSCHEMA_SIZE <= self._limit)
        # Beside other keywords, `$ref`, `anyOf`, `enum` and `format` are intersections, which multiply.
        keywords = schema.keys() - _ANNOTATIONS
        if keywords == {"$ref"}:
            self._visit(self._resolve(schema["$ref"]), depth + 1, branches, repeats)
        elif keywords == {"anyOf"}:
            for option in (options := self._list(schema, "anyOf")):
                self._visit(option, depth + 1, branches * len(options), repeats)
        elif keywords <= {"type", "enum", "const", "format"}:
            _require("format" not in keywords or keywords <= {"type", "format"})
            self._types(schema)
            self._constants([*self._list(schema, "enum"), schema.get("const")], repeats)
        else:
            self._structure(schema, keywords, depth + 1, branches, repeats)

    def _structure(self, schema: Json, keywords: set[str], depth: int, branches: int, repeats: int) -> None:
        self._types(schema)
        for keyword in keywords - _STRUCTURE:
            bound = schema[keyword]
            _require(keyword in _LARGEST_BOUNDS and isinstance(bound, int | float))
            _require(abs(bound) <= _LARGEST_BOUNDS[keyword] and _PLAIN_NUMBER.fullmatch(str(bound)))
        properties = self._mapping(schema, "properties")
        _require(len(properties) <= _MOST_PROPERTIES)
        _require(all(isinstance(name, str) and name in properties for name in self._list(schema, "required")))
        self._constants(list(properties), repeats)
        for value in (*properties.values(), schema.get("additionalProperties", True)):
            self._visit(value, depth, branches, repeats)
        if "items" in schema:
            self._visit(schema["items"], depth, branches, repeats * max(1, int(schema.get("minItems", 1))))

    def _types(self, schema: Json) -> None:
        _require(isinstance(schema.get("type", ""), str) or len(self._list(schema, "type")) <= _MOST_BRANCHES)

    def _constants(self, values: list[Any], repeats: int) -> None:
        for value in values:
            if isinstance(value, str):
                self._add((len(value) + 1) * repeats)
            elif value is not None:
                _require(isinstance(value, int) and abs(value) <= LARGEST_EXACT_INTEGER)
                self._add(_SUBSCHEMA_SIZE * repeats)

    def _resolve(self, reference: Any) -> Any:
        if not (isinstance(reference, str) and (local := _LOCAL_REF.fullmatch(reference))):
            raise _NotSimpleError
        self._referenced.add((local[1], local[2]))
        return self._mapping(self._root, local[1]).get(local[2])

    def _list(self, schema: Json, keyword: str) -> list[Any]:
        values: list[Any] = schema.get(keyword, [])
        _require(isinstance(values, list))
        self._add(len(values))
        return values

    def _mapping(self, schema: Json, keyword: str) -> Json:
        values: Json = schema.get(keyword, {})
        _require(isinstance(values, dict))
        return values

    def _add(self, size: int) -> None:
        self._size += size
        _require(self._size <= self._limit)
