"""Writes the grammar of valid calls of a request's tools, in the format that its model was trained on."""

import re
from collections.abc import Callable
from typing import Any

from tensorglass.tasks.generation.constraints.grammar import Grammar
from tensorglass.tasks.generation.constraints.schemas import subschemas
from tensorglass.tasks.generation.tool_calls.bodies import is_raw_text
from tensorglass.tasks.generation.tool_calls.formats import ARGS, CallSyntax, Format
from tensorglass.tasks.generation.tool_calls.offer import NAME, Offer

Schema = dict[str, Any]

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_DEFINITIONS = ("$defs", "definitions")
# An object with no other keywords is valid if each of its properties is.
_SEPARABLE = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}


class CallGrammar:
    """Adds the rules for `offer`'s calls to `grammar`. Its public methods return Lark expressions."""

    def __init__(self, grammar: Grammar, offer: Offer, form: Format) -> None:
        self._grammar = grammar
        self._offer = offer
        self._form = form

    def calls(self) -> str:
        """Match an answer that is one or more calls, and nothing else."""
        return f"{self._grammar.text(self._form.opening)} {self._after_opening()}"

    def text_or_calls(self) -> str:
        """Match any text, in which a call that is begun must be valid, and ends the answer."""
        grammar = self._grammar
        if self._form.opening:
            return f"{grammar.any_text()} | {grammar.text_through(self._form.opening)} {self._after_opening()}"
        return rf"/(\s*[^\s\[{{](?s:.*))?/ | {self.calls()}"

    def _after_opening(self) -> str:
        form = self._form
        text = self._grammar.text
        call = self._grammar.rule(" | ".join(self._call(*tool) for tool in self._offer.parameters.items()))
        if form.is_list:
            more = f'(", " {call})*' if self._offer.is_parallel else ""
            return f'("[" | " [") {call} {more} "]" {text(form.closing)}'
        enclosed = f"{text(form.padding)} {call} {text(form.padding)} {text(form.closing)}"
        if form.is_single or not self._offer.is_parallel:
            return enclosed
        return f"{enclosed} ({text(form.padding)} {text(form.opening)} {enclosed})*"

    def _call(self, name: str, parameters: Schema) -> str:
        """Match one tool's call. If its format can't hold the arguments to their schema, the call is in JSON."""
        text = self._grammar.text
        schema = _closed(parameters)
        label = f"The schema of the tool {name!r}"
        syntax = self._form.syntax
        if syntax is CallSyntax.XML and _is_separable(schema) and all(map(_suits_xml, schema["properties"].values())):
            arguments = self._arguments(schema, label, self._xml_argument, separator="")
            opening = text(f"<function={name}>\n")
            return f'{opening} {arguments} "</function>"'
        if syntax is CallSyntax.PYTHON and _is_separable(schema):
            return f'{text(f"{name}(")} {self._arguments(schema, label, self._python_argument, ", ")} ")"'
        arguments = self._grammar.json(schema, label)
        if syntax is CallSyntax.NAMED_JSON:
            return f"{text(name)} {text(ARGS)} {arguments}"
        opening = text(f'{{"name": "{name}", "{self._form.arguments_key}": ')
        return f'{opening} {arguments} "}}"'

    def _arguments(self, schema: Schema, label: str, write: Callable[[str, Any, str], str], separator: str) -> str:
        """Match the properties in their order, of which those that are not required may be left out."""
        rule = self._grammar.rule
        definitions = {keyword: schema[keyword] for keyword in _DEFINITIONS if keyword in schema}
        # What may remain if no argument has been written yet, and if one has.
        from_start = ""
        after_another = ""
        for key, wanted in reversed(schema["properties"].items()):
            argument = rule(write(key, wanted | definitions, label))
            separated = f"{self._grammar.text(separator)} {argument}"
            if key in schema.get("required", ()):
                from_start = rule(f"{argument} {after_another}")
                after_another = rule(f"{separated} {after_another}")
            else:
                either = f"{argument} {after_another}"
                from_start = rule(f"{either} | {from_start}" if from_start else f"({either})?")
                after_another = rule(f"({separated})? {after_another}")
        return from_start

    def _python_argument(self, key: str, schema: Schema, label: str) -> str:
        return f"{self._grammar.text(f'{key}=')} {self._grammar.json(schema, label)}"

    def _xml_argument(self, key: str, schema: Schema, label: str) -> str:
        grammar = self._grammar
        opening = grammar.text(f"<parameter={key}>\n")
        if not is_raw_text(schema):
            value = grammar.json(schema, label)
        elif "enum" in schema:
            value = grammar.rule(" | ".join(map(grammar.text, schema["enum"])))
        else:
            return rf'{opening} {grammar.text_through("</parameter>")} "\n"'
        return rf'{opening} {value} "\n</parameter>\n"'


def _closed(parameters: Schema) -> Schema:
    """Allow only the arguments that a tool lists, unless it says otherwise. A function would refuse any other."""
    schema: Schema = {"type": "object"} | (parameters or {"properties": {}})
    return {"additionalProperties": False} | schema if _lists_its_properties(schema) else schema


def _lists_its_properties(schema: Schema) -> bool:
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not (schema.keys() <= _SEPARABLE and isinstance(properties, dict) and isinstance(required, list)):
        return False
    return all(isinstance(key, str) and key in properties for key in required)


def _is_separable(schema: Schema) -> bool:
    """Tell whether each argument can be written by itself, under its own schema and the shared definitions."""
    if not _lists_its_properties(schema) or schema["additionalProperties"] is not False:
        return False
    for key, wanted in schema["properties"].items():
        if not (re.fullmatch(NAME, key) and isinstance(wanted, dict) and wanted.keys().isdisjoint(_DEFINITIONS)):
            return False
    definitions = tuple(f"#/{keyword}/" for keyword in _DEFINITIONS)
    return all(str(part["$ref"]).startswith(definitions) for part in subschemas(schema) if "$ref" in part)


def _suits_xml(schema: Schema) -> bool:
    """Tell whether a value can be held to its schema in XML, where a string has no quotes and no escapes."""
    if not is_raw_text(schema):
        return True
    choices = schema.get("enum", ["any"])
    if not (choices and isinstance(choices, list) and schema.keys() <= {"type", "enum", *_ANNOTATIONS}):
        return False
    return all(isinstance(choice, str) and choice and "<" not in choice for choice in choices)
