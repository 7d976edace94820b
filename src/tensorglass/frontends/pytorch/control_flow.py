"""Translates `torch.cond` and `torch.while_loop` to our branches and loops."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from tensorglass.frontends.pytorch.fallbacks import is_tensor
from tensorglass.frontends.pytorch.lowerings import Lowering
from tensorglass.frontends.pytorch.symbols import LateCondition
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.control import BodyResults, build_loop, choose
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import HostCall
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import DType
from tensorglass.program.abi import MAX_TAPE_VALUE

# Imports a subgraph, given its number among the call's subgraphs and its operands. Returns its flattened results.
Inline = Callable[[fx.GraphModule, int, Sequence[Any]], list[Any]]


def import_cond(
    g: Lowering,
    inline: Inline,
    predicate: Any,
    then: fx.GraphModule,
    otherwise: fx.GraphModule,
    operands: Sequence[Any],
) -> list[Node]:
    """Inline both branches of a `torch.cond`, and return a `Choice` between them for each result."""
    holds = _flag(g, predicate)
    node_count = len(g.nodes)
    outer_path = g.path

    def branch(module: fx.GraphModule, side: bool) -> list[Any]:
        g.path = (*outer_path, (holds, side))
        try:
            return inline(module, 0 if side else 1, operands)
        finally:
            g.path = outer_path

    if_true = branch(then, True)
    if_false = branch(otherwise, False)
    for call in _host_calls(g.nodes[node_count:]):
        if call.has_effects:
            raise Unsupported(f"{call.name} has effects, and is in a branch")
    if not all(map(is_tensor, (*if_true, *if_false))):
        raise Unsupported("its branches do not give tensors of the same shapes")
    return [choose(g, holds, x, y) for x, y in zip(if_true, if_false, strict=True)]


def import_while_loop(
    g: Lowering,
    inline: Inline,
    condition: fx.GraphModule,
    body: fx.GraphModule,
    initial: Sequence[Any],
    captured: Sequence[Any],
) -> list[Node | Size]:
    """Translate a `torch.while_loop`. Its condition is inlined twice: before the loop, and at the end of the body.

    A carried int is held in a tensor, and read back as a late size.
    """
    g.require_control("there is no kernel for it")
    node_count = len(g.nodes)

    def to_tensors(values: Sequence[Any]) -> list[Node]:
        if not all(is_tensor(x) or isinstance(x, Size) for x in values):
            raise Unsupported(_why_on_host(g.nodes[node_count:]))
        return [x if isinstance(x, Node) else g.scalar(x, DType.I64) for x in values]

    def from_tensors(tensors: Sequence[Node]) -> list[Node | Size]:
        pairs = zip(tensors, initial, strict=True)
        return [x if isinstance(first, Node) else g.late_symbol(x, low=-MAX_TAPE_VALUE).expr for x, first in pairs]

    def goes_on(values: Sequence[Any]) -> Node:
        return _flag(g, *inline(condition, 0, [*values, *captured]))

    def iterate(_: Size, carried: list[Node]) -> BodyResults:
        following = inline(body, 1, [*from_tensors(carried), *captured])
        return BodyResults(values=to_tensors(following), goes_on=goes_on(following))

    loop = build_loop(g, iterate, to_tensors(initial), starts=goes_on(initial), limit=None)
    if _host_calls(g.nodes[node_count:]):
        raise Unsupported(_why_on_host(g.nodes[node_count:]))
    return from_tensors(loop.values)


def _flag(g: Lowering, predicate: Any) -> Node:
    """Convert the condition of a branch or a loop to a scalar bool."""
    if isinstance(predicate, LateCondition):
        return g.apply(pw.GREATER_EQUAL, g.scalar(predicate.slack, DType.I64), 0)
    if isinstance(predicate, Node) and not is_tensor(predicate):
        raise Unsupported("its condition is computed in Python")
    return g.reshape(g.tensor(predicate, DType.BOOL), ())


def _host_calls(nodes: Sequence[Node]) -> list[HostCall]:
    return [node.op for node in nodes if isinstance(node.op, HostCall)]


def _why_on_host(loop_nodes: Sequence[Node]) -> str:
    """Word the reason why PyTorch has to run a loop, by its first fallback."""
    for call in _host_calls(loop_nodes):
        if call.reason:
            return f"it calls {call.name}, and {call.reason}"
    return "a value in it is computed in Python"
