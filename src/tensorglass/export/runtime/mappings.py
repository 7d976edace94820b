"""Generates the code that takes blocks of memory from the system, as `system/pages.py` does for Python."""

import mmap

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.export.interface import ExportStatus
from tensorglass.export.runtime.functions import GeneratedFunction, is_set
from tensorglass.export.runtime.messages import fail
from tensorglass.export.runtime.records import MappingField
from tensorglass.system.pages import HUGE_PAGE

MAP_FAILED = -1
_MADV_HUGEPAGE = 14


def fail_for_memory(b: Builder, size: Value) -> None:
    fail(b, ExportStatus.OUT_OF_MEMORY, "The system refused {number} bytes.", size)


@GeneratedFunction
def map_zeros(b: Builder, mapping: Pointer, size: Value) -> None:
    """Map a zeroed block, on huge pages if it is large. Returns a status."""
    is_huge = size >= HUGE_PAGE
    mapped_bytes = b.where(is_huge, size + HUGE_PAGE, b.maximum(size, 1))
    access = mmap.PROT_READ | mmap.PROT_WRITE
    mapped = b.call("mmap", 0, mapped_bytes, access, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    with b.when(b.equal(mapped, MAP_FAILED)):
        fail_for_memory(b, size)
    start = b.where(is_huge, mapped + (-mapped & (HUGE_PAGE - 1)), mapped)
    with b.when(is_huge):
        b.call("madvise", start, size - size % HUGE_PAGE, _MADV_HUGEPAGE)
    mapping[MappingField.START] = start
    mapping[MappingField.BYTES] = size
    mapping[MappingField.MAPPED_START] = mapped
    mapping[MappingField.MAPPED_BYTES] = mapped_bytes


@GeneratedFunction
def unmap(b: Builder, mapping: Pointer) -> None:
    """Give a block back to the system, if there is one."""
    with b.when(is_set(b, mapping[MappingField.MAPPED_START])):
        b.call("munmap", mapping[MappingField.MAPPED_START], mapping[MappingField.MAPPED_BYTES])
    for field in MappingField:
        mapping[field] = 0
