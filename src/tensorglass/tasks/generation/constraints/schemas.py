"""Checks a JSON schema for what llguidance would enforce only in part, or take too long over.

llguidance itself refuses the keywords that it lacks, by name. It has no code that could fetch a `$ref`.
"""

import json
import math
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from tensorglass.errors import OptionError

# For a schema as compact JSON, a regular expression or a grammar. Larger ones may take seconds to compile.
MAX_CHARACTERS = 100_000
# llguidance's JSON parser stops at 128 levels.
MAX_DEPTH = 100
# llguidance holds numbers as doubles, which beyond this skip whole numbers.
MAX_EXACT_INTEGER = 2**53
# The time to compile grows with the square of an object's names, and with the divisor of its numbers.
MAX_NAMES = {"properties": 1000, "required": 1000, "patternProperties": 64}
MAX_DIVISOR = 10_000
# How far a whole exclusive bound is moved inward: this, or for a large one this part of it.
BOUND_MARGIN = 1e-9
# These replace any options in the schema, by which llguidance could be told to skip keywords.
_OPTIONS = {
    # With no bound on whitespace, a model may write nothing else until its tokens run out.
    "whitespace_pattern": r" |\n[ \t]{0,32}",
}
# With these values the keywords ask for nothing, but llguidance would refuse them. Zod writes the second for a record.
_NEUTRAL = {"uniqueItems": False, "propertyNames": {"type": "string"}}
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples", "example")
_LOWER = ("minimum", "exclusiveMinimum")
_UPPER = ("maximum", "exclusiveMaximum")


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
    check_schema(schema, name)
    for part in subschemas(schema):
        _narrow_bounds(part)
        for keyword, neutral in _NEUTRAL.items():
            if part.get(keyword) == neutral:
                del part[keyword]
    return "%json " + json.dumps(schema | {"x-guidance": _OPTIONS})


def check_schema(schema: Any, name: str) -> None:
    """Refuse a schema that llguidance would accept, and then break or take too long over."""
    divisor = 1
    for part in subschemas(schema):
        _check_keywords(part, name)
        multiple = part.get("multipleOf", 0)
        if type(multiple) in (int, float) and 0 < multiple < math.inf:
            digits = Decimal(repr(multiple)).normalize()
            # llguidance divides by the number without its decimal point, and by several at once under allOf.
            divisor = math.lcm(divisor, int(digits.scaleb(max(-int(digits.as_tuple().exponent), 0))))
        if divisor > MAX_DIVISOR:
            raise OptionError(f"{name} is too large: its multipleOf may need a divisor of at most {MAX_DIVISOR:,}.")


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """Yield `schema` and each schema inside it, or those of a list. A `$ref` may point under any keyword."""
    if isinstance(schema, list):
        for member in schema:
            yield from subschemas(member)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _SCHEMA_MAPS and isinstance(value, dict):
                yield from subschemas(list(value.values()))
            elif keyword not in _DATA:
                yield from subschemas(value)


def _check_keywords(schema: dict[str, Any], name: str) -> None:
    for keyword, most in MAX_NAMES.items():
        if isinstance(schema.get(keyword), dict | list) and len(schema[keyword]) > most:
            raise OptionError(f"{name} is too large: an object may have {most:,} names under {keyword}.")
    for keywords, sign in (_LOWER, 1), (_UPPER, -1):
        for keyword in keywords:
            if isinstance(schema.get(keyword), int | float) and schema[keyword] * sign > MAX_EXACT_INTEGER:
                raise OptionError(f"{name} can't be enforced: its {keyword} asks for numbers beyond 2**53.")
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
    """Move a number's bounds inward to where llguidance keeps to them. All that is then allowed is still valid."""
    for (inclusive, exclusive), inward in (_LOWER, 1), (_UPPER, -1):
        if schema.get(exclusive) is True and inclusive in schema:  # As draft 4 spells it.
            schema[exclusive] = schema.pop(inclusive)
        for keyword in inclusive, exclusive:
            if type(schema.get(keyword)) not in (int, float):
                continue
            if abs(schema[keyword]) > MAX_EXACT_INTEGER:  # Such as those of int64.
                schema[keyword] = -inward * MAX_EXACT_INTEGER
            elif keyword == exclusive and schema.get("type") != "integer" and schema[keyword] % 1 == 0:
                # It allows a whole exclusive bound itself, if the other bound is less than 1 away.
                schema[keyword] += inward * BOUND_MARGIN * max(abs(schema[keyword]), 1)
