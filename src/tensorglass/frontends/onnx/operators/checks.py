"""Checks of a node's operands and attributes, whose errors name what is wrong."""

from collections.abc import Mapping
from typing import TypeVar

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Shape

Meaning = TypeVar("Meaning")


def choose(attribute: str, value: str, meanings: Mapping[str, Meaning]) -> Meaning:
    """Look up what the `value` of an attribute means."""
    if value not in meanings:
        raise ValueError(f"its {attribute} is '{value}', and should be one of {', '.join(meanings)}")
    return meanings[value]


def require_shape(g: OnnxLowering, name: str, x: Node | None, shape: Shape) -> None:
    """Guard that the operand called `name` has `shape`, if it is given."""
    if x is None:
        return
    try:
        for size, wanted in zip(x.shape, shape, strict=True):
            g.require_equal(size, wanted)
    except ValueError:
        raise ValueError(f"its {name} has the shape {list(x.shape)}, and should have {list(shape)}") from None
