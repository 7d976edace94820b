"""Finds the pointwise nodes after a layer that are the same at every pixel, and describes them as `PostOps`."""

from collections.abc import Mapping, Sequence

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder
from tensorglass.ir.fused_depthwise import PostOp, PostOps
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Full, ViewOp
from tensorglass.ir.sizes import axes_in
from tensorglass.ir.types import DType, TensorType

# A microkernel has a copy of its post-ops for each accumulator, so this bounds its compile time.
MAX_NODES = 24


class PostOpFinder:
    """Follows the uses of a graph's layers."""

    def __init__(self, graph: Graph) -> None:
        self._users = graph.users()
        self._results = set(graph.results())
        self._order = {node: n for n, node in enumerate(graph.nodes)}

    def only_user(self, node: Node) -> Node | None:
        """Give the one node that reads `node`, if nothing else needs it."""
        users = self._users[node]
        return users[0] if len(users) == 1 and node not in self._results else None

    def run_after(self, layer: Node) -> list[Node]:
        """List `layer` and the longest run of post-ops after it of which only the last is used elsewhere."""
        run = [layer]
        valid_length = 1
        outside_users = set(self._users[layer])
        while outside_users and run[-1] not in self._results and len(run) < MAX_NODES:
            node = min(outside_users, key=self._order.__getitem__)
            if not _is_post_op(node, run):
                break
            run.append(node)
            outside_users.remove(node)
            if not outside_users and node.dtype is DType.F32:
                valid_length = len(run)
            outside_users.update(self._users[node])
        return run[:valid_length]


def _is_post_op(node: Node, run: list[Node]) -> bool:
    """Tell whether `node` reshapes the pixels of a node of `run`, or is pointwise in those and in parameters."""
    op = node.op
    if isinstance(op, ViewOp):
        return node.shape[-1:] == node.base.shape[-1:] and op.keeps_order(node.base.type)
    if not isinstance(op, pw.Elementwise) or isinstance(op, pw.Copy) or op.can_fail:
        return False
    return all(x in run or (x.dtype is DType.F32 and _is_same_at_every_pixel(x)) for x in node.inputs)


def _is_same_at_every_pixel(x: Node) -> bool:
    if isinstance(x.op, ViewOp):
        return axes_in(*x.op.index) <= axes_in(identity(x.shape)[-1])
    return isinstance(x.op, Full)


def as_post_ops(
    g: GraphBuilder, run: list[Node], new_inputs: Mapping[Node, list[Node]], bias: Sequence[Node] = ()
) -> tuple[PostOps, list[Node]]:
    """Describe a result of `run_after` as post-ops, and list their parameters.

    Args:
        new_inputs: Each node's operands in the graph that `g` is building.
        bias: The layer's own bias in that graph, if it has one.
    """
    layer, *nodes = run
    outside = {x: y for node in nodes for x, y in zip(node.inputs, new_inputs[node], strict=True) if x not in run}
    by_channel = [x for x in outside if not isinstance(x.op, Full)]
    parameters = [*bias, *(_first_pixel(g, outside[x]) for x in by_channel)]
    numbers = {x: n for n, x in enumerate(by_channel, 1 + len(bias))}
    steps: list[PostOp] = []

    def add(step: PostOp) -> int:
        steps.append(step)
        return len(parameters) + len(steps)

    for x in outside:
        if isinstance(x.op, Full):
            numbers[x] = add(PostOp(Full(x.op.literal, TensorType((), x.dtype))))
    numbers[layer] = add(PostOp(pw.ADD, (0, 1))) if bias else 0
    for node in nodes:
        operands = tuple(numbers[x] for x in node.inputs)
        numbers[node] = add(PostOp(node.op, operands)) if isinstance(node.op, pw.Elementwise) else operands[0]
    return PostOps(len(parameters), tuple(steps)), parameters


def _first_pixel(g: GraphBuilder, x: Node) -> Node:
    channels = x.shape[-1:]
    return g.view(x, channels, (*(0 for _ in x.shape[:-1]), *identity(channels)))
