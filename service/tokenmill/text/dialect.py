"""The Jinja that chat templates are written in: transformers' settings, filters, functions and one tag.

transformers' own renderer takes five times as long to start, in every process that renders, and gives no
access to a template's literals. The tests hold this one to the same output.
"""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokenmill.text.marks import Marks


class _GenerationTag(Extension):
    """`{% generation %}` tells a trainer which text is the assistant's. It adds nothing to a prompt."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so.

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own escapes HTML and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


class _Namespace(Namespace):
    """Python looks some special names up on the instance, so a template may not set them."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: object) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"The name {name!r} in a namespace starts with an underscore.")
        super().__setitem__(name, value)


class _Dict:
    """Builds dicts. The type itself would let a template call `dict.update` on a dict that it was given."""

    __call__ = staticmethod(lambda *args, **kwargs: dict(*args, **kwargs))
    fromkeys = staticmethod(dict.fromkeys)


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_SANDBOX.filters["tojson"] = _tojson
_SANDBOX.globals.update(
    raise_exception=_raise_exception, strftime_now=_strftime_now, namespace=_Namespace, dict=_Dict()
)


@lru_cache
def compile_template(source: str, marks: Marks) -> Template:
    """With the control tokens in its literals marked."""
    tree = _SANDBOX.parse(source)
    for text in tree.find_all(nodes.TemplateData):
        text.data = marks.own(text.data)
    for constant in tree.find_all(nodes.Const):
        if isinstance(constant.value, str):
            constant.value = marks.own(constant.value)
    return _SANDBOX.from_string(tree)
