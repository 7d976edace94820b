"""Generates the code that keeps frames. A call takes an idle one, with its step table and its arena, or makes one."""

from tensorglass.backends.cpu.builder import Builder, Integer, Pointer, Value
from tensorglass.export.runtime.functions import (
    GeneratedFunction,
    is_zero,
    length_of,
    locked,
    return_if,
    return_if_failed,
)
from tensorglass.export.runtime.mappings import map_zeros, unmap
from tensorglass.export.runtime.records import FrameField, MappingField, ModelField, RegionField, VariantField
from tensorglass.ir.types import DType
from tensorglass.program.abi import WORD


class FrameParts:
    """Pointers to the parts of a frame, and to the model and the variant that it serves."""

    def __init__(self, b: Builder, frame: Pointer) -> None:
        self.model = b.pointer(frame[FrameField.MODEL])
        self.variant = b.pointer(self.model[ModelField.VARIANT])
        self.call = b.pointer(frame[FrameField.CALL])
        self.table = b.pointer(frame[FrameField.TABLE])
        self._mappings = b.pointer(frame[FrameField.MAPPINGS])

    def mapping(self, slot: Integer) -> Pointer:
        """Find the frame's own block for a slot of the call's record."""
        return self._mappings + slot * len(MappingField)


@GeneratedFunction
def take_frame(b: Builder, model: Pointer) -> Value:
    """Give a frame that no other call is using, or null if there is no memory for one."""
    with locked(b, model + ModelField.FRAMES_MUTEX):
        idle = b.pointer(model[ModelField.IDLE_FRAMES])
        with b.when(~is_zero(b, idle)):
            model[ModelField.IDLE_FRAMES] = idle[FrameField.NEXT]
    return_if(b, ~is_zero(b, idle), idle.address)

    variant = b.pointer(model[ModelField.VARIANT])
    outputs = length_of(b, variant[VariantField.OUTPUTS])
    part_words = {
        FrameField.CALL: variant[VariantField.CALL_WORDS],
        FrameField.TABLE: length_of(b, variant[VariantField.TABLE]),
        FrameField.SHAPE_REGISTERS: length_of(b, variant[VariantField.SHAPE_REGISTERS]),
        FrameField.MAPPINGS: variant[VariantField.CALL_WORDS] * len(MappingField),
        FrameField.REGIONS: (length_of(b, variant[VariantField.INPUTS]) + outputs + 1) * len(RegionField),
        FrameField.ALLOCATED: outputs,
    }
    frame = b.pointer(b.call("calloc", sum(part_words.values(), b.constant(len(FrameField))), WORD))
    return_if(b, is_zero(b, frame))
    frame[FrameField.MODEL] = model.address
    part = frame + len(FrameField)
    for field, words in part_words.items():
        frame[field] = part.address
        part += words
    return frame.address


@GeneratedFunction
def give_back_frame(b: Builder, frame: Pointer) -> None:
    model = b.pointer(frame[FrameField.MODEL])
    with locked(b, model + ModelField.FRAMES_MUTEX):
        frame[FrameField.NEXT] = model[ModelField.IDLE_FRAMES]
        model[ModelField.IDLE_FRAMES] = frame.address


@GeneratedFunction
def free_frames(b: Builder, model: Pointer) -> None:
    with b.forever() as break_if:
        frame = b.pointer(model[ModelField.IDLE_FRAMES])
        break_if(is_zero(b, frame))
        model[ModelField.IDLE_FRAMES] = frame[FrameField.NEXT]
        free_blocks(b, frame)
        b.call("free", frame)


@GeneratedFunction
def free_blocks(b: Builder, frame: Pointer) -> None:
    """Give all of a frame's blocks back to the system, and clear the call's record, which points to them."""
    parts = FrameParts(b, frame)
    with b.loop(parts.variant[VariantField.CALL_WORDS]) as slot:
        unmap(b, parts.mapping(slot))
        parts.call[slot] = 0


@GeneratedFunction
def reserve_block(b: Builder, mapping: Pointer, size: Value) -> Value:
    """See that a block has at least `size` bytes. It may lose its contents. Returns a status."""
    return_if(b, ~is_zero(b, mapping[MappingField.START]) & (mapping[MappingField.BYTES] >= size))
    unmap(b, mapping)  # The old block goes first, so that the two never add up.
    return map_zeros(b, mapping, size)


@GeneratedFunction
def grow_block(b: Builder, mapping: Pointer, size: Value) -> None:
    """Move a block's contents to a new one of `size` bytes. Returns a status."""
    larger = b.stack_array(DType.I64, len(MappingField))
    return_if_failed(b, map_zeros(b, larger, size))
    b.call("memcpy", larger[MappingField.START], mapping[MappingField.START], mapping[MappingField.BYTES])
    unmap(b, mapping)
    for field in MappingField:
        mapping[field] = larger[field]


def attach_block(parts: FrameParts, slot: Integer) -> None:
    """Point the call's record at the frame's own arena or loop variable. Its capacity is in the word before."""
    mapping = parts.mapping(slot)
    parts.call[slot] = mapping[MappingField.START]
    parts.call[slot - 1] = mapping[MappingField.BYTES]
