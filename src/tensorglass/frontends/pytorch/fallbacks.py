"""Builds the graph nodes that call back into PyTorch at run time, for whatever has no kernel."""

import operator
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx.node import map_aggregate

from tensorglass.frontends.pytorch.lowerings import Lowering
from tensorglass.frontends.pytorch.sources import operator_name
from tensorglass.frontends.pytorch.symbols import LateCondition, Symbols
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir.control import is_late
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import Adopt, HostCall
from tensorglass.ir.sizes import Expr
from tensorglass.ir.types import DType
from tensorglass.runtime.pytorch.host import HostFunction, HostOperand, TorchHost


class TorchFallbacks:
    """A builder of `HostCall` nodes, which collects the Python functions that they call in `host`."""

    def __init__(self, g: Lowering, symbols: Symbols) -> None:
        self.g = g
        self.symbols = symbols
        self.host = TorchHost()

    def call(self, target: Any, args: Any, kwargs: Any, reason: str = "") -> Node:
        """Add a node that calls `target` in Python. The nodes within `args` and `kwargs` become its operands.

        `reason` tells the report why no kernel does this. It is empty for plumbing that the report leaves out.
        """
        operands: dict[Node, int] = {}

        def to_operand(x: Any) -> Any:
            if isinstance(x, LateCondition):
                x = self.call(operator.ge, [x.slack, 0], {})
            elif isinstance(x, Expr) and is_late(x):
                x = self.call(Tensor.item, [self.g.scalar(x, DType.I64)], {})
            if not isinstance(x, Node):
                return x
            operand = x.inputs[0] if isinstance(x.op, Adopt) else x  # The host still has the original object.
            return HostOperand(operands.setdefault(operand, len(operands)))

        template: Any = map_aggregate((args, kwargs), to_operand)
        number = len(self.host.functions)
        self.host.functions.append(HostFunction(target, template[0], dict(template[1])))
        return self.g.add(HostCall(operator_name(target), number, reason, _has_effects(target)), *operands)

    def adopt(self, result: Node, fake: Any) -> Node:
        """Wrap a host call's result in an `Adopt` node, so that kernels can read it.

        `fake` is its traced value. If that is no tensor that kernels can hold, `result` is returned as it is.
        So it is if its shape is late: tracing guesses that such a size is not 1, as for `squeeze`, and may be wrong.
        """
        if not isinstance(fake, Tensor):
            return result
        try:
            tensor_type = self.symbols.type(fake)
        except Unsupported:
            return result
        return result if any(map(is_late, tensor_type.shape)) else self.g.add(Adopt(tensor_type), result)


def is_tensor(value: Any) -> TypeGuard[Node]:
    """Whether `value` is a node that kernels can read, as opposed to a constant or an object on the host."""
    return isinstance(value, Node) and not isinstance(value.op, HostCall)


def _has_effects(target: Any) -> bool:
    """Whether a call must run even if nothing uses its result: it is random, returns nothing, or runs a subgraph."""
    if isinstance(target, OpOverload):
        return torch.Tag.nondeterministic_seeded in target.tags or not target._schema.returns
    return isinstance(target, torch._ops.HigherOrderOperator)
