"""Writes the compiler's objects as JSON records, and reads them back. Reading builds only what its schema lists.

The text is `{"records": [...], "root": value}`. A record is `{"$": tag, key: value, ...}`, and `{"@": n}` stands for
the record of that number, which comes earlier. So what is shared is stored once, and no graph nests deeply.
"""

import binascii
import dataclasses
import enum
import json
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorglass.ir.graph import Node
from tensorglass.ir.sizes import Axis, BinaryAtom, Expr, LateSymbol, Symbol


@dataclass(frozen=True)
class RecordType:
    """How one class is stored. `write` gives an object's keys and values, and `read` takes them by keyword."""

    tag: str
    cls: type
    write: Callable[[Any], dict[str, Any]]
    read: Callable[..., Any]
    keys: tuple[str, ...] = ()


Schema = Sequence[RecordType]


def record(
    tag: str, cls: type, keys: Iterable[str] = (), renamed: Mapping[str, str] | None = None, added: Collection[str] = ()
) -> RecordType:
    """Describe a class whose constructor takes its attributes.

    Args:
        keys: The stored keys, in order.
        renamed: The attribute behind each key that is not spelled like it.
        added: Further keys, which a released format lacked. Each is stored only if it is not its default.
    """
    attributes = {key: key for key in (*keys, *added)} | dict(renamed or {})

    def write(x: Any) -> dict[str, Any]:
        values = {key: getattr(x, attribute) for key, attribute in attributes.items()}
        return {key: value for key, value in values.items() if key not in added or value != getattr(cls, key)}

    def read(**stored: Any) -> Any:
        return cls(**{attributes[key]: value for key, value in stored.items()})

    return RecordType(tag, cls, write, read, tuple(attributes))


def enumeration(tag: str, **members: enum.Enum) -> RecordType:
    """Describe an enum, given the stored name of each member."""
    names = {member: name for name, member in members.items()}
    (cls,) = {type(member) for member in names}
    return RecordType(tag, cls, lambda x: {"name": names[x]}, lambda name: members[name])


def read_checked(kind: RecordType, stored: Mapping[str, Any]) -> Any:
    """Build a dataclass from a flat JSON object, and check each field's type. Unknown keys are ignored."""
    made = kind.read(**{key: value for key, value in stored.items() if key in kind.keys})
    for field in dataclasses.fields(made):
        if type(getattr(made, field.name)) is not (typing.get_origin(field.type) or field.type):
            raise ValueError(f"its {field.name} has the wrong type")
    return made


def reflected(cls: Any) -> RecordType:
    """Describe a dataclass or an enum by its present names. That suits the cache, which no other build reads."""
    if issubclass(cls, enum.Enum):
        return enumeration(cls.__name__, **cls.__members__)
    # A field that takes no part in equality, such as a formula's function, follows from the others.
    return record(cls.__name__, cls, [field.name for field in dataclasses.fields(cls) if field.compare])


class _List(list[Any]):
    """A list that was stored as one. JSON's own arrays stand for tuples."""


def _base64(data: bytes) -> dict[str, Any]:
    return {"base64": binascii.b2a_base64(data, newline=False).decode()}


# Every schema includes these, so their tags and keys are part of the file format.
_BUILT_IN = (
    RecordType("dict", dict, lambda x: {"items": tuple(x.items())}, lambda items: dict(items)),
    RecordType("list", list, lambda x: {"items": tuple(x)}, lambda items: _List(items)),
    RecordType("bytes", bytes, _base64, lambda base64: binascii.a2b_base64(base64)),
    RecordType("float", float, lambda x: {"text": repr(float(x))}, lambda text: float(text)),
    record("Symbol", Symbol, ["name", "low", "high", "hint"]),
    record("LateSymbol", LateSymbol, ["name", "low", "hint", "bound"]),
    record("Axis", Axis, ["name", "extent"]),
    record("Call", BinaryAtom, ["function", "left", "right"]),
    record("Expr", Expr, ["terms"]),
)


# How JSON spells each of these types. `json.dumps` would take several times as long to find that out.
_SCALARS: dict[type, Callable[[Any], str]] = {
    int: str,
    str: json.encoder.encode_basestring_ascii,
    bool: {False: "false", True: "true"}.__getitem__,
    type(None): lambda _: "null",
}


def encode(root: Any, schema: Schema | None = None, merges_sizes: bool = False) -> bytes:
    """Write `root` as JSON. With no schema, every class is `reflected`.

    Whether two equal sizes are one object depends on what the process has computed before. With `merges_sizes`, or no
    schema, they are one record either way, and so equal values give equal bytes. Otherwise what `decode` has read is
    written again byte for byte.
    """
    merges_sizes = merges_sizes or schema is None
    types = {kind.cls: kind for kind in (*_BUILT_IN, *(schema or ()))}
    records: list[str] = []
    by_text: dict[str, str] = {}
    by_identity: dict[int | str, tuple[str, Any]] = {}  # The object too, so that its address is not reused.

    def type_of(x: Any) -> RecordType:
        if type(x) in types:
            return types[type(x)]
        for kind in _BUILT_IN:
            if isinstance(x, kind.cls):
                return kind
        if schema is not None:
            raise TypeError(f"The schema has no record for a {type(x).__name__}.")
        types[type(x)] = reflected(type(x))
        return types[type(x)]

    def text_of(x: Any) -> str:
        if spell := _SCALARS.get(type(x)):
            return spell(x)
        if isinstance(x, tuple):
            return f"[{','.join(map(text_of, x))}]"
        if type(x) is float and x - x == 0:
            return repr(x)
        identity = x.key if merges_sizes and isinstance(x, Expr) else id(x)
        if identity not in by_identity:
            kind = type_of(x)
            items = "".join([f',"{key}":{text_of(value)}' for key, value in kind.write(x).items()])
            text = f'{{"$":"{kind.tag}"{items}}}'
            # A node, a list or a dict has an identity, so two equal ones stay two.
            if text not in by_text or isinstance(x, Node | list | dict):
                by_text[text] = f'{{"@":{len(records)}}}'
                records.append(text)
            by_identity[identity] = by_text[text], x
        return by_identity[identity][0]

    top = text_of(root)
    return ('{"records":[\n' + ",\n".join(records) + f'\n],"root":{top}}}').encode()


def decode(data: bytes, schema: Schema) -> Any:
    """Read what `encode` wrote. Raises `ValueError` for anything that it could not have written."""
    readers = {kind.tag: kind.read for kind in (*_BUILT_IN, *schema)}
    records: list[Any] = []

    def build(items: dict[str, Any]) -> Any:
        if "@" in items:
            return records[items["@"]]
        if "$" not in items:
            return _as_tuples(items["root"])
        read = readers[items.pop("$")]
        records.append(read(**{key: _as_tuples(x) if type(x) is list else x for key, x in items.items()}))
        return None

    try:
        return json.loads(data, object_hook=build)
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from None


def _as_tuples(x: Any) -> Any:
    """Turn JSON's arrays into tuples, at any depth."""
    return tuple([_as_tuples(item) if type(item) is list else item for item in x]) if type(x) is list else x
