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

    def row(self, key: Integer) -> Pointer:
        return self.start + key * self.stride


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
    may_skip = are_finite(b, operands, keys - visible, lambda n: b.where(n < first.value, n, n + visible))
    return b.where(may_skip, first.value, 0), b.where(may_skip, last.value + 1, keys)


def are_finite(b: Builder, operands: Sequence[KeyRows], count: Integer, key_of: Callable[[Value], Value]) -> Value:
    """Tell whether the rows of `operands` are finite for the keys `key_of(0)` to `key_of(count - 1)`."""
    differences = b.variable(b.constant(0, DType.I32, b.lanes))
    with b.loop(count) as n:
        key = key_of(n)
        for rows in operands:
            row = rows.row(key)
            for at, mask in b.vectors(rows.length):
                x = row.load(at, mask)
                # `x - x` is zero if `x` is finite, and otherwise NaN. An OR keeps that, with less latency than a sum.
                differences.value |= b.reinterpret(x - x, DType.I32)
    return ~b.any(~b.equal(b.reinterpret(differences.value, DType.F32), 0))
