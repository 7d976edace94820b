"""Our own plain objects as JSON. Reading builds only the classes that it is given, and runs nothing else.

The text is `{"records": [...], "root": value}`. A record is `{"$": class, field: value, ...}`, and `{"@": n}` stands
for the record of that number, which comes earlier. So what is shared is stored once, and no graph nests deeply.
"""

import binascii
import dataclasses
import enum
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensorglass.ir.graph import Node
from tensorglass.ir.sizes import Axis, Call, Expr, Symbol

Readers = Mapping[str, Callable[..., Any]]


class _List(list[Any]):
    """A list that was stored as one. JSON's own arrays stand for tuples."""


_SIZE_FIELDS: dict[type, Callable[[Any], dict[str, Any]]] = {
    Symbol: lambda x: {"name": x.text, "low": x.low, "high": x.high, "hint": x.hint},
    Axis: lambda x: {"name": x.text, "extent": x.extent},
    Call: lambda x: {"function": x.function, "left": x.left, "right": x.right},
    Expr: lambda x: {"terms": x.terms},
}
_BASICS: Readers = {
    **{kind.__name__: kind for kind in _SIZE_FIELDS},
    "dict": lambda items: dict(items),
    "list": lambda items: _List(items),
    "bytes": lambda base64: binascii.a2b_base64(base64),
    "float": lambda text: float(text),
}


def readers(*classes: Iterable[type]) -> dict[str, Callable[..., Any]]:
    def reader(kind: Any) -> Any:
        return (lambda name: kind[name]) if issubclass(kind, enum.Enum) else kind

    return {_tag(kind): reader(kind) for group in classes for kind in group}


def _tag(kind: type) -> str:
    """A class that is renamed keeps its `stored_as`, so that old files still open."""
    return str(vars(kind).get("stored_as", kind.__name__))


def encode(root: Any) -> bytes:
    """Equal values give equal bytes."""
    records: list[str] = []
    by_text: dict[str, str] = {}
    by_identity: dict[int, tuple[str, Any]] = {}  # The object too, so that its address is not reused.

    def text_of(x: Any) -> str:
        if type(x) is int:
            return str(x)
        if x is None or type(x) in (bool, str) or (type(x) is float and x - x == 0):
            return json.dumps(x)
        if isinstance(x, tuple):
            return f"[{','.join(map(text_of, x))}]"
        if id(x) not in by_identity:
            tag, fields = _fields_of(x)
            text = f'{{"$":"{tag}"' + "".join([f',"{name}":{text_of(value)}' for name, value in fields.items()]) + "}"
            if text not in by_text or isinstance(x, Node | list | dict):
                by_text[text] = f'{{"@":{len(records)}}}'
                records.append(text)
            by_identity[id(x)] = by_text[text], x
        return by_identity[id(x)][0]

    top = text_of(root)
    return ('{"records":[\n' + ",\n".join(records) + f'\n],"root":{top}}}').encode()


def _fields_of(x: Any) -> tuple[str, dict[str, Any]]:
    kind = type(x)
    if kind in _SIZE_FIELDS:
        return kind.__name__, _SIZE_FIELDS[kind](x)
    if isinstance(x, enum.Enum):
        return _tag(kind), {"name": x.name}
    if isinstance(x, dict | list):
        return ("dict", {"items": tuple(x.items())}) if isinstance(x, dict) else ("list", {"items": tuple(x)})
    if isinstance(x, bytes):
        return "bytes", {"base64": binascii.b2a_base64(x, newline=False).decode()}
    if isinstance(x, float):
        return "float", {"text": repr(float(x))}
    # A field that takes no part in equality, such as a formula's function, follows from the others.
    return _tag(kind), {field.name: getattr(x, field.name) for field in dataclasses.fields(x) if field.compare}


def decode(data: bytes, known: Readers) -> Any:
    """Raises `ValueError` for anything that `encode` could not have written."""
    records: list[Any] = []
    makers = {**_BASICS, **known}

    def build(fields: dict[str, Any]) -> Any:
        if "@" in fields:
            return records[fields["@"]]
        if "$" not in fields:
            return _frozen(fields["root"])
        make = makers[fields.pop("$")]
        records.append(make(**{name: _frozen(x) if type(x) is list else x for name, x in fields.items()}))
        return None

    try:
        return json.loads(data, object_hook=build)
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from None


def _frozen(x: Any) -> Any:
    return tuple([_frozen(item) if type(item) is list else item for item in x]) if type(x) is list else x
