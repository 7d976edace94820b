"""Parses a JSON body into a checked record, within the limits on nesting."""

import asyncio
from typing import Annotated, Any, ClassVar, Self, TypeVar

import pydantic
import pydantic_core

from tensorglass.server.limits import ServerLimits
from tensorglass.server.refusals import HttpRefusal, over_limit

# A larger body takes over 10 ms to check, for which it should not hold up the event loop.
SMALL_BODY_BYTES = 1 << 16

_Collection = TypeVar("_Collection")
# A list or a dict that is checked only up to its first fault. To describe millions of those would take seconds.
FailFast = Annotated[_Collection, pydantic.Field(fail_fast=True)]


class RequestFields(pydantic.BaseModel):
    """A request's fields, or a record among them.

    A null counts as absent. An unknown field is refused, since to pass over it would change the answer in silence.
    """

    model_config = pydantic.ConfigDict(strict=True, extra="forbid")
    # Fields that clients send, and that ask nothing of the answer.
    ignored: ClassVar[tuple[str, ...]] = ()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_absent_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None and name not in cls.ignored}

    @classmethod
    async def read(cls, body: bytes, limits: ServerLimits) -> Self:
        """Do what `parse` does, on another thread if the body is large."""
        if len(body) <= SMALL_BODY_BYTES:
            return cls.parse(body, limits)
        return await asyncio.to_thread(cls.parse, body, limits)

    @classmethod
    def parse(cls, body: bytes, limits: ServerLimits) -> Self:
        """Parse a JSON body, or refuse it."""
        return cls.check(parse_json(body, limits, "The body"))

    @classmethod
    def check(cls, fields: Any) -> Self:
        """Make the record from plain data, or refuse the request with the first field that is at fault."""
        if not isinstance(fields, dict):
            raise HttpRefusal(400, "The body should be a JSON object.")
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            # Of a union's members, the one that was meant has the deepest fault, or else one that is not of its type.
            faults = error.errors(include_input=False)
            fault = max(faults, key=lambda x: (len(x["loc"]), not x["type"].endswith("_type")))
        param = _path_in(fields, fault["loc"], is_missing=fault["type"] == "missing")
        problem = "This server does not support this field" if fault["type"] == "extra_forbidden" else fault["msg"]
        if fault["type"] == "model_type":  # Pydantic would name the class.
            problem = "Input should be a JSON object"
        raise HttpRefusal(400, f"{param}: {problem}.", param=param)


def parse_json(text: bytes | str, limits: ServerLimits, subject: str) -> Any:
    """Parse JSON that a client sent. The parser refuses broken Unicode, and nesting that would overflow a stack."""
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise HttpRefusal(400, f"{subject} is not valid JSON: {error}.") from None
    if _is_deeper(value, limits.max_json_depth):
        raise over_limit(400, f"{subject} is nested too deeply", "max_json_depth", limits.max_json_depth)
    return value


def _is_deeper(value: Any, depth: int) -> bool:
    """Tell whether more than `depth` arrays and objects lie inside each other."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(depth):
        members = (x.values() if type(x) is dict else x for x in level)
        level = [x for items in members for x in items if type(x) in (dict, list)]
        if not level:
            return False
    return True


def _path_in(fields: Any, location: tuple[int | str, ...], is_missing: bool) -> str:
    """Write where a fault lies, as `messages[0].role`. Pydantic's location also names the members of unions."""
    path = ""
    for key in location:
        if isinstance(fields, list) and isinstance(key, int):
            path += f"[{key}]"
        elif isinstance(fields, dict) and key in fields:
            path += f".{key}"
        else:
            continue
        fields = fields[key]
    if is_missing and not path.endswith(f".{location[-1]}"):
        path += f".{location[-1]}"
    return path.removeprefix(".")
