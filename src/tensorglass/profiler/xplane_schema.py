"""Declares the messages of XProf's XSpace format to the protobuf library, field by field."""

import functools
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# No message has more than one `oneof`, and each has this name.
ONEOF_NAME = "chosen"


class _ProtoField(NamedTuple):
    """A field of a protobuf message. Its `type` is the name of a scalar type or of another message."""

    name: str
    number: int
    type: str
    repeated: bool = False
    in_oneof: bool = False


# On the wire, a map is a list of these.
_MAP_ENTRY = (_ProtoField("key", 1, "int64"), _ProtoField("value", 2, "XMetadata"))
_MESSAGES = {
    "XSpace": (
        _ProtoField("planes", 1, "XPlane", repeated=True),
        _ProtoField("errors", 2, "string", repeated=True),
        _ProtoField("warnings", 3, "string", repeated=True),
        _ProtoField("hostnames", 4, "string", repeated=True),
    ),
    "XPlane": (
        _ProtoField("id", 1, "int64"),
        _ProtoField("name", 2, "string"),
        _ProtoField("lines", 3, "XLine", repeated=True),
        _ProtoField("event_metadata", 4, "XEventEntry", repeated=True),
        _ProtoField("stat_metadata", 5, "XStatEntry", repeated=True),
        _ProtoField("stats", 6, "XStat", repeated=True),
    ),
    "XLine": (
        _ProtoField("id", 1, "int64"),
        _ProtoField("name", 2, "string"),
        _ProtoField("timestamp_ns", 3, "int64"),
        _ProtoField("events", 4, "XEvent", repeated=True),
        _ProtoField("duration_ps", 9, "int64"),
    ),
    "XEvent": (
        _ProtoField("metadata_id", 1, "int64"),
        _ProtoField("offset_ps", 2, "int64", in_oneof=True),
        _ProtoField("duration_ps", 3, "int64"),
        _ProtoField("stats", 4, "XStat", repeated=True),
    ),
    "XStat": (
        _ProtoField("metadata_id", 1, "int64"),
        _ProtoField("double_value", 2, "double", in_oneof=True),
        _ProtoField("uint64_value", 3, "uint64", in_oneof=True),
        _ProtoField("int64_value", 4, "int64", in_oneof=True),
        _ProtoField("str_value", 5, "string", in_oneof=True),
        _ProtoField("bytes_value", 6, "bytes", in_oneof=True),
        _ProtoField("ref_value", 7, "uint64", in_oneof=True),
    ),
    "XMetadata": (_ProtoField("id", 1, "int64"), _ProtoField("name", 2, "string")),
    "XEventEntry": _MAP_ENTRY,
    "XStatEntry": _MAP_ENTRY,
}


@functools.cache
def xspace_class() -> Any:
    """Build the protobuf message class of an XSpace, once."""
    file = descriptor_pb2.FileDescriptorProto(name="tensorglass/xplane.proto", package="xplane", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        if any(field.in_oneof for field in fields):
            message.oneof_decl.add(name=ONEOF_NAME)
        for field in fields:
            _declare_field(message, field)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("xplane.XSpace"))


def _declare_field(message: Any, field: _ProtoField) -> None:
    descriptor = message.field.add(name=field.name, number=field.number)
    descriptor.label = descriptor.LABEL_REPEATED if field.repeated else descriptor.LABEL_OPTIONAL
    if field.type in _MESSAGES:
        descriptor.type = descriptor.TYPE_MESSAGE
        descriptor.type_name = f".xplane.{field.type}"
    else:
        descriptor.type = getattr(descriptor, f"TYPE_{field.type.upper()}")
    if field.in_oneof:
        descriptor.oneof_index = 0
