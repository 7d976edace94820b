"""Converts a chat's messages and variables to the plain data that a template may see."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorglass.errors import InputError

Message = dict[str, Any]
# The names under which clients pass an assistant's reasoning, in order of precedence.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Return the fields of a mapping, a dataclass or a Pydantic model, and None for anything else."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.model_dump() if callable(getattr(value, "model_dump", None)) else None


def plain_data(value: Any) -> Any:
    """Copy `value` into built-in types. An object that has no such form becomes its type's name, as in "<ndarray>".

    A template comes with the model, and its sandbox would let it call an object's methods, such as an array's `tofile`.
    """
    if value is None or isinstance(value, bool):
        return value
    # The base class's own method gives the value of an enum or of any other subclass, whatever that overrides.
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, np.generic):
        return plain_data(value.item())
    if isinstance(value, list):
        return [plain_data(item) for item in value]
    if isinstance(value, tuple):
        return tuple(plain_data(item) for item in value)
    fields = fields_of(value)
    if fields is None:
        return f"<{type(value).__name__}>"
    return {plain_data(key): plain_data(item) for key, item in fields.items()}


def plain_messages(chat: Sequence[Any]) -> list[Message]:
    """Copy a chat's messages as plain data, in the form that templates are written for."""
    messages = []
    for number, given in enumerate(plain_data(chat)):
        if not isinstance(given, dict) or given.get("role") is None:
            raise InputError(f"Each message of a chat should be a dict with a 'role', and message {number} is not.")
        # Templates expect a field to be absent where clients set it to None.
        message = {name: value for name, value in given.items() if value is not None}
        messages.append(_with_reasoning_aliases(message))
    return messages


def _with_reasoning_aliases(message: Message) -> Message:
    """Offer a message's reasoning under both names that templates read. The order of the keys shows in `tojson`."""
    reasoning = [message[name] for name in REASONING_FIELDS if name in message]
    if not reasoning:
        return message
    return {"thinking": reasoning[0]} | message | {"reasoning_content": reasoning[0]}
