"""Generates the code that writes an error's text, of which each thread has its own."""

import itertools
import re

from tensorglass.backends.cpu.builder import Builder, Integer, Pointer, Value
from tensorglass.backends.cpu.builder.symbols import constant_text, thread_local_bytes
from tensorglass.export.interface import MAX_RANK, TENSOR_WORDS, ExportStatus, TensorField
from tensorglass.export.runtime.functions import GeneratedFunction, is_zero
from tensorglass.ir.types import DType
from tensorglass.program.tape import BLANK, NUMBER_BLANK, SHAPE_BLANK, blank

# The size of every buffer of text. What does not fit is cut off.
TEXT_BYTES = 2048
_TEXT_BLANK = "s"
_KINDS = {"number": NUMBER_BLANK, "text": _TEXT_BLANK}
_MAX_DIGITS = 20


def fail(b: Builder, status: ExportStatus, message: str, *values: Integer) -> None:
    """Set the error's text, and return `status`. Each `{number}` or `{text}` in `message` takes the next value."""
    positions = itertools.count()
    with_blanks = re.sub(r"\{(number|text)\}", lambda found: blank(next(positions), _KINDS[found[1]]), message)
    assert next(positions) == len(values)
    words = b.stack_array(DType.I64, max(len(values), 1))
    for position, value in enumerate(values):
        words[position] = value
    set_error(b, constant_text(b, with_blanks), words, 0)
    b.return_early(status)


def system_error(b: Builder) -> Value:
    """Give the C library's words for `errno`."""
    return b.call("strerror", b.convert(b.pointer(b.call("__errno_location"), DType.I32)[0], DType.I64))


@GeneratedFunction
def last_error(b: Builder) -> Value:
    return thread_local_bytes(b, "tensorglass_error", TEXT_BYTES)


@GeneratedFunction
def set_error(b: Builder, message: Value, values: Pointer, inputs: Pointer) -> None:
    """Make `message` the error's text, with its blanks filled in from `values` and from the shapes of `inputs`."""
    buffer = last_error(b)
    cursor = b.stack_array(DType.I64, 1)
    cursor[0] = message
    end = b.variable(0)

    def next_character() -> Value:
        character = b.pointer(cursor[0], DType.U8)[0]
        cursor[0] += 1
        return b.convert(character, DType.I64)

    with b.forever() as break_if:
        character = next_character()
        break_if(is_zero(b, character))
        with b.if_else(b.equal(character, ord(BLANK))) as (at_blank, elsewhere):
            with at_blank:
                index = b.call("strtol", cursor[0], cursor, 10)
                kind = next_character()
                with b.when(b.equal(kind, ord(NUMBER_BLANK))):
                    end.value = append_number(b, buffer, end.value, values[index])
                with b.when(b.equal(kind, ord(_TEXT_BLANK))):
                    end.value = append_text(b, buffer, end.value, values[index])
                with b.when(b.equal(kind, ord(SHAPE_BLANK))):
                    end.value = _append_shape(b, buffer, end.value, inputs + index * TENSOR_WORDS)
            with elsewhere:
                end.value = _append_character(b, buffer, end.value, character)


@GeneratedFunction
def _append_character(b: Builder, buffer: Value, end: Value, character: Value) -> Value:
    """Add a byte to the text in `buffer`, whose length is `end`. Like its relatives, it returns the new length."""
    text = b.pointer(buffer, DType.U8)
    new_end = b.minimum(end + 1, TEXT_BYTES - 1)
    text[end] = b.convert(character, DType.U8)
    text[new_end] = 0
    return new_end


@GeneratedFunction
def append_text(b: Builder, buffer: Value, end: Value, text: Value) -> Value:
    new_end = b.variable(end)
    with b.loop(b.call("strlen", text)) as position:
        character = b.convert(b.pointer(text, DType.U8)[position], DType.I64)
        new_end.value = _append_character(b, buffer, new_end.value, character)
    return new_end.value


@GeneratedFunction
def append_number(b: Builder, buffer: Value, end: Value, number: Value) -> Value:
    digits = b.stack_array(DType.U8, _MAX_DIGITS + 1)
    digits[_MAX_DIGITS] = 0
    first = b.variable(_MAX_DIGITS)
    rest = b.variable(b.where(number < 0, -number, number))
    with b.forever() as break_if:
        first.value -= 1
        digits[first.value] = b.convert(rest.value % 10 + ord("0"), DType.U8)
        rest.value //= 10
        break_if(is_zero(b, rest.value))
    after_sign = append_text(b, buffer, end, b.where(number < 0, constant_text(b, "-"), constant_text(b, "")))
    return append_text(b, buffer, after_sign, digits + first.value)


@GeneratedFunction
def _append_shape(b: Builder, buffer: Value, end: Value, tensor: Pointer) -> Value:
    new_end = b.variable(_append_character(b, buffer, end, ord("[")))
    with b.loop(b.minimum(tensor[TensorField.RANK], MAX_RANK)) as axis:
        with b.when(axis > 0):
            new_end.value = append_text(b, buffer, new_end.value, constant_text(b, ", "))
        new_end.value = append_number(b, buffer, new_end.value, (tensor + TensorField.SHAPE)[axis])
    return _append_character(b, buffer, new_end.value, ord("]"))
