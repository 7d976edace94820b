"""Generates the code that checks and maps the weights' file. `export/weights_file.py` gives its format."""

import mmap
import os

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.backends.cpu.builder.symbols import address_of
from tensorglass.export.interface import ExportStatus
from tensorglass.export.runtime.functions import GeneratedFunction, call_for_int, is_set
from tensorglass.export.runtime.mappings import MAP_FAILED
from tensorglass.export.runtime.messages import fail, system_error
from tensorglass.export.runtime.records import EXPORT, ExportField, MappingField
from tensorglass.export.weights_file import MAGIC, STAMP_BYTES
from tensorglass.ir.types import DType
from tensorglass.program.abi import WORD


@GeneratedFunction
def map_weights(b: Builder, mapping: Pointer, path: Value, verifies: Value) -> Value:
    """Map the file at `path`, if it is this export's and is whole. Returns a status."""
    # Opening a pipe would otherwise wait for a writer.
    file = call_for_int(b, "open", path, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
    with b.when(file < 0):
        _fail_to_read(b, path)
    status = b.variable(_map_open_file(b, mapping, path, file))
    b.call("close", file)
    with b.when(b.equal(status.value, ExportStatus.OK) & is_set(b, verifies)):
        status.value = _verify(b, mapping, path)
    return status.value


@GeneratedFunction
def _map_open_file(b: Builder, mapping: Pointer, path: Value, file: Value) -> None:
    """Check a file by its size and its two stamps, which reads none of the weights, and map it."""
    export = b.pointer(address_of(b, EXPORT))
    needed = export[ExportField.FILE_BYTES]
    stamp = b.stack_array(DType.U8, STAMP_BYTES)

    def stamp_differs(length: Value) -> Value:
        return is_set(b, call_for_int(b, "memcmp", stamp, export[ExportField.STAMP], length))

    length = b.call("pread", file, stamp, STAMP_BYTES, 0)
    with b.when(length < 0):
        _fail_to_read(b, path)
    with b.when(stamp_differs(b.minimum(length, len(MAGIC)))):
        fail(b, ExportStatus.BAD_WEIGHTS, "'{text}' is not a file of weights that tensorglass export wrote.", path)
    with b.when(stamp_differs(length)):
        message = "'{text}' has the weights of another model or another export. Use those written with this library."
        fail(b, ExportStatus.BAD_WEIGHTS, message, path)
    size = b.call("lseek", file, 0, os.SEEK_END)
    with b.when(size < needed):
        message = "'{text}' is truncated: it has {number} bytes, and needs {number}. Copy it again."
        fail(b, ExportStatus.BAD_WEIGHTS, message, path, size, needed)
    length = b.call("pread", file, stamp, STAMP_BYTES, needed - STAMP_BYTES)
    with b.when((size > needed) | (length < STAMP_BYTES) | stamp_differs(b.constant(STAMP_BYTES))):
        fail(b, ExportStatus.BAD_WEIGHTS, "'{text}' is damaged: it does not end as it should. Copy it again.", path)

    start = b.call("mmap", 0, size, mmap.PROT_READ, mmap.MAP_SHARED, file, 0)
    with b.when(b.equal(start, MAP_FAILED)):
        fail(b, ExportStatus.OUT_OF_MEMORY, "Can't map '{text}': {text}.", path, system_error(b))
    mapping[MappingField.START] = mapping[MappingField.MAPPED_START] = start
    mapping[MappingField.BYTES] = mapping[MappingField.MAPPED_BYTES] = size


@GeneratedFunction
def _verify(b: Builder, mapping: Pointer, path: Value) -> None:
    """Test the checksum of all that lies between the stamps, as `WeightsWriter` computed it."""
    words = b.pointer(mapping[MappingField.START])
    checksum = b.variable(0)
    with b.loop((mapping[MappingField.BYTES] - STAMP_BYTES) // WORD, start=STAMP_BYTES // WORD) as position:
        word = words[position]
        checksum.value += (word ^ (word >> 32 & 0xFFFFFFFF)) * (2 * position + 1)
    with b.when(~b.equal(checksum.value, b.pointer(address_of(b, EXPORT))[ExportField.CHECKSUM])):
        fail(b, ExportStatus.BAD_WEIGHTS, "'{text}' is damaged: the checksum differs. Copy it again.", path)


def _fail_to_read(b: Builder, path: Value) -> None:
    fail(b, ExportStatus.BAD_WEIGHTS, "Can't read '{text}': {text}.", path, system_error(b))
