"""Describes a Python function as a tool: a JSON schema, from its type hints and its Google-style docstring.

The schema goes into the prompt as text, so even the order of its keys is that of Transformers' `get_json_schema`.
"""

import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorglass.errors import InputError

JsonSchema = dict[str, Any]

_SCALARS: dict[Any, str] = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_CONTAINERS: dict[Any, str] = {list: "array", tuple: "array", dict: "object"}
# By the module and the name of the class, so that neither library has to be imported.
_MEDIA = {("PIL.Image", "Image"): "image", ("torch", "Tensor"): "audio"}
_ARGUMENT_LINE = re.compile(r"(?P<indent>[ \t]*)(?P<name>\w+)(?:[ \t]*\([^()]*\))?:(?P<text>.*)")
_CHOICES = re.compile(r"\(choices:(?P<json>.*)\)$", re.IGNORECASE)


def tool_schemas(tools: Any) -> Any:
    """Replace each function among `tools` with its schema. Schemas and text are the template's to interpret."""
    if isinstance(tools, str | Mapping):
        return tools
    if not isinstance(tools, typing.Iterable):
        raise InputError(f"tools should be a list, not a {type(tools).__name__}.")
    return [tool if isinstance(tool, str | Mapping) else _function_schema(tool) for tool in tools]


def _function_schema(function: Any) -> JsonSchema:
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        raise InputError(f"A tool should be a JSON schema or a function, not a {type(function).__name__}.")
    try:
        return {"type": "function", "function": _describe(function)}
    except (NameError, TypeError, ValueError) as error:  # Also from evaluating its hints, or reading its choices.
        raise InputError(
            f"The function {function.__name__} can't be a tool: {error}. Mend that, or pass a JSON schema in its place."
        ) from None


def _describe(function: Callable[..., Any]) -> JsonSchema:
    docstring = inspect.getdoc(function)
    if not docstring:
        raise ValueError("it has no docstring")
    hints = typing.get_type_hints(function)
    described = {
        "name": function.__name__,
        "description": _text_before(docstring, "Args:", "Returns:", "Raises:").strip(),
        "parameters": _parameters_schema(function, hints, docstring),
    }
    if "return" not in hints:
        return described
    try:
        result = _type_schema(hints["return"])
    except TypeError:  # The model never writes the result, so the tool is of use without its type.
        return described
    if (returns := _section(docstring, "Returns:", "Raises:")) is not None:
        result["description"] = returns.strip()
    return described | {"return": result}


def _parameters_schema(function: Callable[..., Any], hints: Mapping[str, Any], docstring: str) -> JsonSchema:
    parameters = list(inspect.signature(function).parameters.values())
    if parameters and parameters[0].name in ("self", "cls") and parameters[0].name not in hints:
        del parameters[0]
    for parameter in parameters:
        if parameter.name not in hints:
            raise TypeError(f"its parameter '{parameter.name}' has no type hint")
    names = {parameter.name for parameter in parameters}
    properties = {name: _type_schema(hint) for name, hint in hints.items() if name in names}

    descriptions = _argument_descriptions(_section(docstring, "Args:", "Returns:", "Raises:") or "")
    for name, schema in properties.items():
        if name not in descriptions:
            raise ValueError(f"its docstring does not describe the parameter '{name}' under 'Args:'")
        schema |= _described_by(descriptions[name])

    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    return {"type": "object", "properties": properties} | ({"required": required} if required else {})


def _text_before(text: str, *headings: str) -> str:
    return re.split("|".join(headings), text, maxsplit=1)[0]


def _section(docstring: str, heading: str, *later_headings: str) -> str | None:
    """Return the lines under a heading that has a line to itself, or None if there is no such heading."""
    found = re.search(rf"\n\s*{heading}\n", docstring)
    return _text_before(docstring[found.end() :], *later_headings) if found else None


def _argument_descriptions(section: str) -> dict[str, str]:
    """Read the entries `name: text` or `name (type): text`. Lines that are indented further continue an entry."""
    entries: dict[str, list[str]] = {}
    lines: list[str] = []
    continuation_indents: tuple[str, ...] = ()
    for line in section.split("\n"):
        entry = _ARGUMENT_LINE.fullmatch(line)
        if entry and not line.startswith(continuation_indents):
            continuation_indents = (entry["indent"] + " ", entry["indent"] + "\t")
            lines = [entry["text"]]
            entries[entry["name"]] = lines
        else:
            lines.append(line)
    return {name: " ".join(filter(None, map(str.strip, texts))) for name, texts in entries.items()}


def _described_by(text: str) -> JsonSchema:
    """Return what a parameter's description adds to its schema. It may end in `(choices: [...])`."""
    found = _CHOICES.search(text)
    if not found:
        return {"description": text}
    choices = [x.strip() if isinstance(x, str) else x for x in json.loads(found["json"])]
    return {"enum": choices, "description": text[: found.start()].strip()}


def _type_schema(hint: Any) -> JsonSchema:
    """Convert a type hint to a schema, or raise `TypeError`."""
    origin = typing.get_origin(hint) or hint
    arguments = typing.get_args(hint)
    if hint is Any:
        return {}
    if origin in (typing.Union, types.UnionType):
        return _union_schema(arguments)
    if origin is typing.Literal:
        return _choice_schema(arguments)
    if isinstance(hint, enum.EnumType):
        return _choice_schema([member.value for member in typing.cast(type[enum.Enum], hint)])
    if origin in _CONTAINERS:
        return {"type": _CONTAINERS[origin]} | _contents_schema(origin, arguments)
    name = _SCALARS.get(hint) or _MEDIA.get((getattr(hint, "__module__", ""), getattr(hint, "__name__", "")))
    if name is None:
        raise TypeError(f"JSON has no type for {hint!r}")
    return {"type": name}


def _contents_schema(container: type, arguments: Sequence[Any]) -> JsonSchema:
    if not arguments:
        return {}
    if container is list:
        return {"items": _type_schema(arguments[0])}
    if container is dict:
        return {"additionalProperties": _type_schema(arguments[-1])}
    if len(arguments) == 1 or ... in arguments:
        raise TypeError("a tuple should have two or more items of stated types, and a list serves for any number")
    return {"prefixItems": [_type_schema(argument) for argument in arguments]}


def _union_schema(members: Sequence[Any]) -> JsonSchema:
    options = [_type_schema(member) for member in members if member is not type(None)]
    if len(options) == 1:
        schema = options[0]
    elif all(list(option) == ["type"] for option in options):
        schema = _with_types(sorted(option["type"] for option in options))
    else:
        schema = {"anyOf": options}
    return schema | {"nullable": True} if type(None) in members else schema


def _choice_schema(values: Sequence[Any]) -> JsonSchema:
    if not values or not all(type(value) in _SCALARS for value in values):
        raise TypeError(f"the choices {list(values)} should be one or more numbers, strings, booleans or None")
    return _with_types([_SCALARS[type(value)] for value in values]) | {"enum": list(values)}


def _with_types(names: Sequence[str]) -> JsonSchema:
    distinct = list(dict.fromkeys(names))
    return {"type": distinct if len(distinct) > 1 else distinct[0]}
