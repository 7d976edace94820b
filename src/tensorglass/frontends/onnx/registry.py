"""The registry of lowerings for ONNX's operators."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.ir.graph import Node

Function = TypeVar("Function", bound=Callable[..., Any])

# By operator name, after its domain unless that is the standard one, as in "com.microsoft.Gelu". Each takes an
# `OnnxLowering`, then the inputs by position, with None for one that is left out, and the attributes by name.
LOWERINGS: dict[str, Callable[..., Any]] = {}
# The lowerings of operators' earlier forms: by name, and then by the first opset that no longer has that form.
_EARLIER_LOWERINGS: dict[str, dict[int, Callable[..., Any]]] = {}


def lowers(names: str, widened: bool = False, before: int | None = None) -> Callable[[Function], Function]:
    """Register the decorated function as the lowering of the operators in `names`, separated by spaces.

    If `widened`, 16-bit floats arrive as float32, and float results get the first input's type back.
    With `before`, the lowering serves only the opsets before that one.
    """

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def in_float32(g: OnnxLowering, *inputs: Any, **attributes: Any) -> list[Any]:
            wide = (x and g.cast(x, x.dtype.arithmetic) for x in inputs)
            results = function(g, *wide, **attributes)
            listed = [results] if isinstance(results, Node) else results
            return [g.cast(x, inputs[0].dtype) if x.dtype.is_float else x for x in listed]

        lowering = in_float32 if widened else function
        for name in names.split():
            if before is None:
                LOWERINGS[name] = lowering
            else:
                _EARLIER_LOWERINGS.setdefault(name, {})[before] = lowering
        return function

    return register


def find_lowering(name: str, opset: int) -> Callable[..., Any] | None:
    """Find the lowering of the operator `name` in a model whose standard operator set is `opset`."""
    earlier = _EARLIER_LOWERINGS.get(name, {})
    later_opsets = [before for before in earlier if opset < before]
    return earlier[min(later_opsets)] if later_opsets else LOWERINGS.get(name)
