"""Builds the graph nodes that call back into PyTorch at run time, for whatever has no kernel."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx.node import map_aggregate

from tensorglass.frontends.pytorch.lowerings import Lowering
from tensorglass.frontends.pytorch.sources import operator_name
from tensorglass.frontends.pytorch.symbols import Symbols
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import Adopt, HostCall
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
        """
        if not isinstance(fake, Tensor):
            return result
        try:
            return self.g.add(Adopt(self.symbols.type(fake)), result)
        except Unsupported:
            return result


def _has_effects(target: Any) -> bool:
    """Whether a call must run even if nothing uses its result: it is random, returns nothing, or runs a subgraph."""
    if isinstance(target, OpOverload):
        return torch.Tag.nondeterministic_seeded in target.tags or not target._schema.returns
    return isinstance(target, torch._ops.HigherOrderOperator)
