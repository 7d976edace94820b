"""Reads the calls at the start of a text, in whichever of the formats they are written.

The text may be the start of a longer one. Whatever is read from it, or found to be no call, stays so as it grows.
"""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorglass.tasks.generation.tool_calls.formats import ARGS, CALL_ID
from tensorglass.tasks.generation.tool_calls.offer import NAME

Parameters = Mapping[str, Mapping[str, Any]]  # The schema of each tool's arguments, by its name.

# A whole string, a bracket, a comma, or the quote of a string that does not end.
_PUNCTUATION = re.compile(r"""(?s)"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[][(){},"']""")
_NAMED_JSON = re.compile(rf"({NAME})(?:{re.escape(CALL_ID)}\w*)?(?:{re.escape(ARGS)})?\s*(?=\{{)")
_PYTHON_CALL = re.compile(rf"(?s)({NAME})\s*\((.*)\)")
_PYTHON_ARGUMENT = re.compile(rf"(?s)({NAME})\s*=(.*)")
_XML_FUNCTION = re.compile(rf"<function=({NAME})>")
_XML_PARAMETER = re.compile(r"\s*<parameter=([^>]+)>\n?")
_XML_PARAMETER_END = re.compile(r"\n?</parameter>")
_XML_FUNCTION_END = re.compile(r"\s*</function>")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Incomplete(Exception):
    """More text may yet make a call of it."""


def read_calls(text: str, tools: Parameters) -> tuple[list[Call], int]:
    """Read one call or one list of them, and return where that ends. Raises `Incomplete`, or else `ValueError`."""
    if text.startswith(("{", "[")):
        items, end = _bracketed(text)
        items = items if text.startswith("[") else [text[:end]]
        calls = [_json_call(item) if item.startswith("{") else _python_call(item) for item in items]
    elif function := _XML_FUNCTION.match(text):
        arguments, end = _xml_arguments(text, function.end(), tools.get(function[1], {}))
        calls = [Call(function[1], arguments)]
    elif named := _NAMED_JSON.match(text):
        end = named.end() + _bracketed(text[named.end() :])[1]
        calls = [Call(named[1], _json(text[named.end() : end]))]
    elif any(x.startswith(text) or text.startswith(x) for x in ("<function=", *tools)):
        raise Incomplete
    else:
        raise ValueError("it is in no format")
    if not calls or not all(name in tools and isinstance(arguments, dict) for name, arguments in calls):
        raise ValueError("it is no call of a tool that was offered")
    return calls, end


def is_raw_text(schema: Any) -> bool:
    """Tell whether XML has a parameter's value as it is. Values of other types are written as JSON."""
    return isinstance(schema, dict) and schema.get("type") == "string"


def _bracketed(text: str) -> tuple[list[str], int]:
    """Split what the opening bracket of `text` encloses at its commas, and return where it closes."""
    items = []
    depth = 0
    item_start = 1
    for found in _PUNCTUATION.finditer(text):
        mark = found[0]
        if mark in ("'", '"'):
            break
        if mark in ("(", "[", "{"):
            depth += 1
        elif mark in (")", "]", "}"):
            depth -= 1
        if depth == 0 or (depth == 1 and mark == ","):
            items.append(text[item_start : found.start()].strip())
            item_start = found.end()
        if depth == 0:
            return [item for item in items if item], found.end()
    raise Incomplete


def _json_call(text: str) -> Call:
    fields = _json(text)
    arguments = fields.get("arguments", fields.get("parameters"))
    if isinstance(arguments, str):
        arguments = _json(arguments)
    elif fields.keys() == {"name"}:
        arguments = {}
    return Call(str(fields.get("name")), arguments)


def _python_call(text: str) -> Call:
    call = _PYTHON_CALL.fullmatch(text)
    if call is None:
        raise ValueError("it is no call")
    arguments = {}
    for item in _bracketed(f"({call[2]})")[0]:
        argument = _PYTHON_ARGUMENT.fullmatch(item)
        if argument is None:
            raise ValueError("an argument has no name")
        arguments[argument[1]] = _literal(argument[2])
    return Call(call[1], arguments)


def _xml_arguments(text: str, at: int, schema: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    properties = schema.get("properties")
    arguments = {}
    while parameter := _XML_PARAMETER.match(text, at):
        wanted = properties.get(parameter[1]) if isinstance(properties, dict) else None
        at = parameter.end()
        # A string inside JSON may hold the closing tag.
        if not is_raw_text(wanted) and text.startswith(("{", "["), at):
            at += _bracketed(text[at:])[1]
        elif not is_raw_text(wanted) and text.startswith('"', at) and (string := _PUNCTUATION.match(text, at)):
            if string[0] == '"':
                raise Incomplete
            at = string.end()
        end = _XML_PARAMETER_END.search(text, at)
        if end is None:
            raise Incomplete
        arguments[parameter[1]] = _xml_value(text[parameter.end() : end.start()], wanted)
        at = end.end()
    if closing := _XML_FUNCTION_END.match(text, at):
        return arguments, closing.end()
    raise Incomplete


def _xml_value(text: str, schema: Any) -> Any:
    """Convert a parameter's text to the type that its schema asks for. XML does not say which it has."""
    if is_raw_text(schema):
        return text
    try:
        value = _literal(text)
    except ValueError:
        return text
    return text if _is_optional_text(schema) and not isinstance(value, str | None) else value


def _is_optional_text(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    options = schema.get("anyOf")
    kinds = [x.get("type") for x in options if isinstance(x, dict)] if isinstance(options, list) else schema.get("type")
    return kinds in (["string", "null"], ["null", "string"])


def _literal(text: str) -> Any:
    """Read a value in JSON, or else a Python literal that JSON can hold. Nothing is executed."""
    try:
        return _json(text)
    except ValueError:
        pass
    try:
        return _json(json.dumps(ast.literal_eval(text.strip())))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from None


def _json(text: str) -> Any:
    try:
        return json.loads(text, strict=False, parse_constant=_refuse_constant)
    except RecursionError as error:
        raise ValueError(str(error)) from None


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")
