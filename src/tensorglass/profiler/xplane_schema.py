"""The messages of XProf's XSpace format, declared to the protobuf library field by field."""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# For each field: its name, its number and its type. A star means that it repeats, and a bar that it is one of a kind.
_MESSAGES = {
    "XSpace": "planes 1 *XPlane, errors 2 *string, warnings 3 *string, hostnames 4 *string",
    "XPlane": "id 1 int64, name 2 string, lines 3 *XLine, event_metadata 4 *XEventEntry, "
    "stat_metadata 5 *XStatEntry, stats 6 *XStat",
    "XLine": "id 1 int64, name 2 string, timestamp_ns 3 int64, events 4 *XEvent, duration_ps 9 int64",
    "XEvent": "metadata_id 1 int64, offset_ps 2 |int64, duration_ps 3 int64, stats 4 *XStat",
    "XStat": "metadata_id 1 int64, double_value 2 |double, uint64_value 3 |uint64, int64_value 4 |int64, "
    "str_value 5 |string, bytes_value 6 |bytes, ref_value 7 |uint64",
    "XMetadata": "id 1 int64, name 2 string",
    # On the wire, a map is a list of these.
    "XEventEntry": "key 1 int64, value 2 XMetadata",
    "XStatEntry": "key 1 int64, value 2 XMetadata",
}


@functools.cache
def xspace_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="tensorglass/xplane.proto", package="xplane", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        if "|" in fields:
            message.oneof_decl.add(name="chosen")
        for field_name, number, spelled in map(str.split, fields.split(",")):
            field, kind = message.field.add(name=field_name, number=int(number)), spelled.lstrip("*|")
            field.label = field.LABEL_REPEATED if spelled[0] == "*" else field.LABEL_OPTIONAL
            field.type = field.TYPE_MESSAGE if kind in _MESSAGES else getattr(field, f"TYPE_{kind.upper()}")
            if kind in _MESSAGES:
                field.type_name = f".xplane.{kind}"
            if spelled[0] == "|":
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("xplane.XSpace"))
