"""Compiles a chat template in Jinja's sandbox, with the tags, filters and functions that Transformers offers it."""

import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import jinja2.utils
from jinja2 import nodes

from tensorglass.errors import InputError, TensorglassError

# A model has a few templates, and compiling one takes longer than a short answer.
MAX_COMPILED_TEMPLATES = 32


class ChatTemplate:
    """A compiled template.

    Attributes:
        own_text: What the template itself writes, between its tags and in its strings. Null characters part the pieces.
    """

    def __init__(self, source: str, unreadable: type[TensorglassError]) -> None:
        """Compile `source`, or raise the error `unreadable`."""
        environment = _make_environment()
        try:
            tree = environment.parse(source)
            literals = [node.data for node in tree.find_all(nodes.TemplateData)]
            literals += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
            self._template = environment.from_string(tree)
        except jinja2.TemplateError as error:
            raise unreadable(f"The chat template can't be read: {error}") from None
        self.own_text = "\0".join(literals)

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"The model's chat template refuses these messages: {error}") from None


compile_template = functools.lru_cache(MAX_COMPILED_TEMPLATES)(ChatTemplate)


def _make_environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=_format_now, dict=_DictMaker(), namespace=_PublicNamespace
    )
    return environment


class _GenerationTag(jinja2.ext.Extension):
    """The tag `generation`, which marks the assistant's part for training, and here only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _DictMaker:
    """Stands in for the class `dict`, whose unbound methods would get around the sandbox's ban on mutation."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _PublicNamespace(jinja2.utils.Namespace):
    """Jinja's `namespace`, without the special attributes through which a template could steer Python itself."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        jinja2.utils.Namespace.__init__(self)
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            _raise_exception(f"a namespace can't have the private attribute {name!r}")
        jinja2.utils.Namespace.__setitem__(self, name, value)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Replace Jinja's filter, which escapes HTML. Templates may pass these parameters by position."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(format: str) -> str:
    return datetime.datetime.now().strftime(format)
