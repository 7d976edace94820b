"""Checks a JSON schema for what llguidance would enforce only in part, or take too long over.

llguidance itself refuses the keywords that it lacks, by name. It has no code that could fetch a `$ref`.
"""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from tensorglass.errors import OptionError

# For a schema as compact JSON, a regular expression or a grammar. Larger ones may take seconds to compile.
MAX_CHARACTERS = 100_000
# llguidance's JSON parser stops at 128 levels.
MAX_DEPTH = 100
# llguidance holds numbers as doubles, which beyond this skip whole numbers.
MAX_EXACT_INTEGER = 2**53
# These replace any options in the schema, by which llguidance could be told to skip keywords.
_OPTIONS = {
    # With no bound on whitespace, a model may write nothing else until its tokens run out.
    "whitespace_pattern": r" |\n[ \t]{0,32}",
}
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS_OR_LISTS = ("additionalProperties", "items", "additionalItems", "prefixItems", "allOf", "anyOf", "oneOf")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


def plain_json(value: Any, name: str) -> Any:
    """Copy the JSON data of the setting `name`. The time to refuse a huge one does not depend on its size."""
    room = MAX_CHARACTERS

    def copy(item: Any, depth: int) -> Any:
        nonlocal room
        room -= len(item) + 3 if isinstance(item, str) else 2
        if room < 0:
            raise OptionError(f"{name} is too large: it may have about {MAX_CHARACTERS:,} characters.")
        if depth > MAX_DEPTH:
            raise OptionError(f"{name} is nested more than {MAX_DEPTH} levels deep.")
        if isinstance(item, Mapping) and all(isinstance(key, str) for key in item):
            return {copy(key, depth): copy(member, depth + 1) for key, member in item.items()}
        if isinstance(item, list | tuple):
            return [copy(member, depth + 1) for member in item]
        if item is None or isinstance(item, str) or (isinstance(item, int | float) and abs(item) < math.inf):
            return item
        raise OptionError(f"{name} should hold only JSON data, and has {item!r:.60}.")

    return copy(value, 0)


def json_rule(schema: Any, name: str) -> str:
    """Write the body of a Lark rule that matches only JSON which is valid under `schema`."""
    schema = plain_json(schema, name)
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise OptionError(f"{name} should be a JSON schema in a dict, not {schema!r:.60}.")
    for part in subschemas(schema):
        _check(part, name)
        _narrow_bounds(part)
        if part.get("uniqueItems") is False:  # It asks for nothing, but llguidance would refuse it.
            del part["uniqueItems"]
    return "%json " + json.dumps(schema | {"x-guidance": _OPTIONS})


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """Yield `schema` and each schema inside it, or those of a list."""
    if isinstance(schema, list):
        for member in schema:
            yield from subschemas(member)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _SCHEMA_MAPS and isinstance(value, dict):
                yield from subschemas(list(value.values()))
            elif keyword in _SCHEMAS_OR_LISTS:
                yield from subschemas(value)


def _check(schema: dict[str, Any], name: str) -> None:
    """Refuse the keywords of one schema that llguidance accepts, and might then break."""
    reference = schema.get("$ref", "#")
    if not (isinstance(reference, str) and reference.startswith("#")):
        raise OptionError(f"{name} has the $ref {reference!r:.100}, and nothing is ever fetched. Put it under $defs.")
    for keyword in "const", "enum":
        if _has_inexact_integer(schema.get(keyword)):
            raise OptionError(f"{name} can't be enforced: its {keyword} has a whole number beyond 2**53.")
    least = schema.get("minProperties")
    required = schema.get("required")
    certain = len(required) + 1 if isinstance(required, list) else 1
    is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    if isinstance(least, int | float) and least > certain and not is_closed:
        raise OptionError(f"{name} can't be enforced: minProperties would count a name that is written twice.")


def _has_inexact_integer(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(map(_has_inexact_integer, value))
    return isinstance(value, int) and abs(value) > MAX_EXACT_INTEGER


def _narrow_bounds(schema: dict[str, Any]) -> None:
    """Move wide bounds, such as those of int64, inward to where they are exact. What is then allowed is still valid."""
    for keyword in _BOUNDS:
        bound = schema.get(keyword)
        if not isinstance(bound, int | float) or abs(bound) <= MAX_EXACT_INTEGER:
            continue
        if (bound > 0) != keyword.endswith("aximum"):
            raise OptionError(f"The schema can't be enforced: its {keyword} asks for numbers beyond 2**53.")
        schema[keyword] = MAX_EXACT_INTEGER if bound > 0 else -MAX_EXACT_INTEGER
