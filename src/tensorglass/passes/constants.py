"""Constant folding: splits off all that depends only on the weights, as a graph that runs once."""

from dataclasses import dataclass, replace

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.operators import Adopt, Concat, Full, HostCall, Input, Iota, MatMul, State, ViewOp, Weight
from tensorglass.ir.pointwise import Cast, Copy
from tensorglass.ir.sizes import Symbol, typical, variables
from tensorglass.passes.cleanup import drop_dead_nodes

# A result with more elements than this, and than its operands, is computed on each call: keeping it would make
# an engine much larger than its weights.
MAX_GROWN_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class Folded:
    """`prepare` takes the model's weights as inputs. Its outputs are `main`'s weights, in the order of `prepared`."""

    prepare: Graph
    main: Graph
    prepared: list[Node]


def constant_nodes(graph: Graph) -> set[Node]:
    constants: set[Node] = set()
    for node in graph.nodes:
        if constants.issuperset(node.inputs) and _is_fixed(node) and not _grows(node):
            constants.add(node)
    return constants


def _is_fixed(node: Node) -> bool:
    op = node.op
    sizes = (op.value,) if isinstance(op, Iota) else getattr(op, "index", ())
    varies = any(isinstance(variable, Symbol) for variable in variables(*node.shape, *sizes))
    return not varies and not isinstance(op, Input | State | HostCall | Adopt)


def _grows(node: Node) -> bool:
    if isinstance(node.op, Weight | ViewOp | Concat | Copy) or _is_free(node):
        return False
    stored = sum(typical(x.base.type.count) for x in node.inputs if not _is_free(x.base))
    # A product is too costly to repeat for a modest growth, such as that of Winograd's weights.
    return typical(node.type.count) > max(MAX_GROWN_ELEMENTS, stored * (4 if isinstance(node.op, MatMul) else 1))


def _is_free(node: Node) -> bool:
    """Whether a kernel makes this value faster than it could load it."""
    return isinstance(node.op, Full | Iota) or (isinstance(node.op, Cast) and isinstance(node.inputs[0].op, Full))


def fold_constants(graph: Graph) -> Folded:
    constants = constant_nodes(graph)
    read = [x for node in graph.nodes if node not in constants for x in node.inputs] + graph.results()
    frontier = [x.base for x in read if x in constants and not _is_free(x.base)]
    exact = {x.op.name: Alias.of(x) for x in frontier if isinstance(x.op, Weight) and x.op.name in graph.quantized}
    rounded = {name: scale for name, scale in graph.quantized.items() if name not in exact}
    graph = replace(graph, weights=graph.weights | exact, quantized=rounded)
    # A weight that was packed is read where it now lies, so that a tied one is not stored twice.
    homes = {x: graph.weights[x.op.name] for x in frontier if isinstance(x.op, Weight)}
    kept = [homes[x].node if x in homes else x for x in frontier] + graph.weight_nodes()

    prepared: dict[Node, Node] = {}
    for number, node in enumerate(dict.fromkeys(kept)):
        name = node.op.name if isinstance(node.op, Weight) else f"{node.sources[0].module}.{node.op.label}#{number}"
        prepared[node] = Node(Weight(name, node.type), (), node.type, node.sources)
    listed: set[Node] = set()

    def read_prepared(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        home = homes.get(node) or (Alias.of(node) if node in prepared else None)
        if home is None:
            return None
        if home.node not in listed:
            listed.add(home.node)
            g.nodes.append(prepared[home.node])
        return g.add(home.view, prepared[home.node])

    def take_as_input(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        return g.add(Input(node.op.name, node.type)) if isinstance(node.op, Weight) else None

    prepare = rewrite(Graph(graph.needed_by(prepared), [], list(prepared)), take_as_input)
    prepare.inputs = [node for node in prepare.nodes if isinstance(node.op, Input)]
    return Folded(prepare, drop_dead_nodes(rewrite(graph, read_prepared)), list(prepared.values()))
