"""Finds the keys at either end of a block that attention's mask hides from a whole tile of queries.

Padding, a sliding window, packed sequences and a causal mask that is given as a tensor all hide such runs. A hidden key
has a weight of exactly zero, so leaving it out changes no bit of the result.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorglass.backends.cpu.builder import Builder, Integer, Pointer, Value
from tensorglass.ir.types import DType


class KeyRows(NamedTuple):
    """A block of K or of V, with a contiguous row of `length` floats for each key."""

    start: Pointer
    stride: Integer
    length: Integer


def visible_keys(
    b: Builder, keys: Value, is_visible: Callable[[Value], Value], operands: Sequence[KeyRows]
) -> tuple[Value, Value]:
    """Compute the first of `keys` keys that must be attended to, and one past the last. At least one key is kept.

    All are kept if a hidden row of `operands` is not finite, since that makes the result NaN whatever the mask says.
    """
    last = b.variable(keys - 1)
    with b.forever() as break_if:
        break_if((last.value <= 0) | is_visible(last.value))
        last.value -= 1
    first = b.variable(0)
    with b.forever() as break_if:
        break_if((first.value >= last.value) | is_visible(first.value))
        first.value += 1

    visible = last.value + 1 - first.value
    differences = b.variable(b.constant(0, DType.F32, b.lanes))
    with b.loop(keys - visible) as hidden:
        key = b.where(hidden < first.value, hidden, hidden + visible)
        for rows in operands:
            row = rows.start + key * rows.stride
            for at, mask in b.vectors(rows.length):
                x = row.load(at, mask)
                # `x - x` is zero if `x` is finite, and otherwise NaN. An OR keeps that, with less latency than a sum.
                bits = b.reinterpret(differences.value, DType.I32) | b.reinterpret(x - x, DType.I32)
                differences.value = b.reinterpret(bits, DType.F32)
    keeps_all = b.any(~b.equal(differences.value, 0))
    return b.where(keeps_all, 0, first.value), b.where(keeps_all, keys, last.value + 1)
