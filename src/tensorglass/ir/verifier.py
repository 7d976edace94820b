"""Checks a graph against the IR's rules."""

from tensorglass.errors import InvalidGraph
from tensorglass.ir.blocks import QuantizeBlockActivations, QuantizeBlocks
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import Adopt, HostCall, Input, State, ViewOp, Weight


def verify(graph: Graph, blame: str) -> None:
    """Raise `InvalidGraph` if `graph` breaks a rule of the IR. The message names `blame`, the last pass that ran."""
    try:
        defined: set[Node] = set()
        operands_of = graph.dependencies()
        for node in graph.nodes:
            _verify_node(node, defined)
            if not defined.issuperset(operands_of(node)):
                raise InvalidGraph(f"{node.op.label} (from {node.sources[0]}) uses a late size before it is read")
            defined.add(node)
        _verify_interface(graph, defined)
    except InvalidGraph as error:
        raise InvalidGraph(f"The graph is broken after {blame}: {error}.") from None


def _verify_node(node: Node, defined: set[Node]) -> None:
    """Check one node's sources, operands and type, given the nodes that are `defined` before it."""
    if not node.sources:
        raise InvalidGraph(f"{node.op.label} has lost its source")
    what = f"{node.op.label} (from {node.sources[0]})"
    if node in defined:
        raise InvalidGraph(f"{what} is listed twice")
    if not defined.issuperset(node.inputs):
        raise InvalidGraph(f"{what} uses a value before it is defined")
    inferred = node.op.infer(*(x.type for x in node.inputs))
    if inferred != node.type:
        raise InvalidGraph(f"{what} is marked {node.type} but computes {inferred}")
    if isinstance(node.op, ViewOp) and isinstance(node.base.op, ViewOp):
        raise InvalidGraph(f"{what} is a view of a view")
    if node.type.scales and not isinstance(node.op, Weight | QuantizeBlocks | QuantizeBlockActivations):
        raise InvalidGraph(f"{what} has block scales but is not a weight or quantized activations")
    if not isinstance(node.op, HostCall | Adopt) and any(isinstance(x.op, HostCall) for x in node.inputs):
        raise InvalidGraph(f"{what} reads a host value that was not adopted")


def _verify_interface(graph: Graph, defined: set[Node]) -> None:
    """Check that the graph's inputs, outputs, updates and names refer to suitable nodes of the graph."""
    aliases = [alias.node for alias in (*graph.names.values(), *graph.weights.values())]
    if not defined.issuperset([*graph.inputs, *graph.outputs, *graph.updates, *graph.updates.values(), *aliases]):
        raise InvalidGraph("an input, an output, an update or a name is not produced by any node")
    if set(graph.inputs) != {node for node in graph.nodes if isinstance(node.op, Input)}:
        raise InvalidGraph("the list of inputs differs from the input nodes")
    for target, value in graph.updates.items():
        if not isinstance(target.op, Input | State) or target.type != value.type:
            raise InvalidGraph(f"{target.op.label} {target.type} can't be updated with {value.type}")
