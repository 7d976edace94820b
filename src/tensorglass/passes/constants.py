"""Constant folding: moves everything that depends only on the weights into a separate graph, which runs once."""

from dataclasses import dataclass, replace

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.control import Control
from tensorglass.ir.encodings import is_decoder
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.operators import Adopt, Concat, Full, HostCall, Indexed, Input, Iota, MatMul, State, ViewOp, Weight
from tensorglass.ir.pointwise import Cast, Copy
from tensorglass.ir.quantization import LookUp, Unpack
from tensorglass.ir.sizes import typical
from tensorglass.passes.cleanup import drop_dead_nodes

# A result with more elements than this, and than its operands, is computed on each call: keeping it would make
# an engine much larger than its weights.
MAX_GROWN_ELEMENTS = 1 << 20
# An encoded weight up to this size, such as a bias or a norm's gain, is decoded once. A larger one stays encoded.
MAX_DECODED_ELEMENTS = 1 << 13


@dataclass(frozen=True)
class Folded:
    """The two graphs that constant folding produces: `prepare`, which runs once, and `main`, which runs on each call.

    `prepare` takes the model's weights as inputs. Its outputs are the values of the `Weight` nodes in `prepared`, in
    order, which `main` reads.
    """

    prepare: Graph
    main: Graph
    prepared: list[Node]


def constant_nodes(graph: Graph) -> set[Node]:
    """Find the nodes to fold: those that depend on no input, state or dynamic size, and are not too large to store."""
    constants: set[Node] = set()
    for node in graph.nodes:
        if constants.issuperset(node.inputs) and _is_same_in_every_call(node) and not _is_too_large(node):
            constants.add(node)
    return constants


def _is_same_in_every_call(node: Node) -> bool:
    """Tell whether `node` has the same value in every call, supposing that its operands do."""
    op = node.op
    if isinstance(op, Input | State | HostCall | Adopt | Control):
        return False
    sizes = list(node.shape)
    if isinstance(op, Iota):
        sizes.append(op.value)
    elif isinstance(op, ViewOp | Indexed):
        sizes += op.index
    return all(isinstance(size, int) or size.variables == size.axes for size in sizes)


def _is_too_large(node: Node) -> bool:
    """Tell whether storing `node` would take much more memory than storing its operands."""
    if isinstance(node.op, Weight | ViewOp | Concat | Copy | Unpack) or _is_free(node):
        return False
    if isinstance(node.op, LookUp):
        return typical(node.type.count) > MAX_DECODED_ELEMENTS
    operand_elements = sum(typical(x.base.type.count) for x in node.inputs if not _is_free(x.base))
    # A matmul is too costly to repeat for a modest growth, such as that of Winograd's weights.
    allowed_growth = 4 if isinstance(node.op, MatMul) else 1
    return typical(node.type.count) > max(MAX_GROWN_ELEMENTS, operand_elements * allowed_growth)


def _is_free(node: Node) -> bool:
    """Tell whether a kernel can generate this value faster than it could load it, so that it is never stored."""
    return isinstance(node.op, Full | Iota) or (isinstance(node.op, Cast) and isinstance(node.inputs[0].op, Full))


def fold_constants(graph: Graph, keeps_encodings: bool = True) -> Folded:
    """Split `graph` into one that precomputes all that depends only on the weights, and one that reads the results.

    For example, `x @ (w * s)` becomes `p = w * s` in `prepare`, and `x @ p` in `main`, where `p` is a new weight.
    If `keeps_encodings`, a large weight that no kernel reads in its own encoding is decoded on each call.
    """
    frontier = _constant_frontier(graph, keeps_encodings)
    weights_read = {x: x.op.name for x in frontier if isinstance(x.op, Weight)}
    # A quantized weight that something still reads directly must be stored exactly.
    exact = {name: Alias.of(x) for x, name in weights_read.items() if name in graph.quantized}
    quantized = {name: scale for name, scale in graph.quantized.items() if name not in exact}
    graph = replace(graph, weights=graph.weights | exact, quantized=quantized)
    # A weight that was packed is read from its packed copy, so that a tied one is not stored twice.
    locations = {x: graph.weights[name] for x, name in weights_read.items()}
    stored = [locations[x].node if x in locations else x for x in frontier] + graph.weight_nodes()

    prepared: dict[Node, Node] = {}  # For each stored constant, the `Weight` that stands for it in the main graph.
    for number, node in enumerate(dict.fromkeys(stored)):
        name = node.op.name if isinstance(node.op, Weight) else f"{node.sources[0].module}.{node.op.label}#{number}"
        prepared[node] = Node(Weight(name, node.type), (), node.type, node.sources)
    return Folded(
        prepare=_prepare_graph(graph, list(prepared)),
        main=_main_graph(graph, prepared, locations),
        prepared=list(prepared.values()),
    )


def _constant_frontier(graph: Graph, keeps_encodings: bool) -> list[Node]:
    """List the constants that must be stored, because they are results or a node that is not constant reads them."""
    constants = constant_nodes(graph)
    read = [x for node in graph.nodes if node not in constants for x in node.inputs] + graph.results()
    decoded = _decoded_weights(graph, constants) if keeps_encodings else set()
    needed = set(read)
    for node in reversed(graph.nodes):
        if node in decoded and node in needed:
            needed.update(node.inputs)
            read += node.inputs
    return [x.base for x in read if x in constants and x not in decoded and not _is_free(x.base)]


def _decoded_weights(graph: Graph, constants: set[Node]) -> set[Node]:
    """Find the large constants that only decode or rearrange an encoded weight, and so are larger than it."""
    decoded: set[Node] = set()
    for node in graph.nodes:
        decodes = is_decoder(node) or isinstance(node.op, Unpack)
        rearranges = isinstance(node.op, ViewOp | Concat | Copy) and not decoded.isdisjoint(node.inputs)
        if node in constants and (rearranges or (decodes and typical(node.type.count) > MAX_DECODED_ELEMENTS)):
            decoded.add(node)
    return decoded


def _prepare_graph(graph: Graph, outputs: list[Node]) -> Graph:
    """Extract the part of `graph` that computes `outputs`, with the model's weights turned into inputs."""

    def take_as_input(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        return g.add(Input(node.op.name, node.type)) if isinstance(node.op, Weight) else None

    prepare = rewrite(Graph(nodes=graph.needed_by(outputs), inputs=[], outputs=outputs), take_as_input)
    prepare.inputs = [node for node in prepare.nodes if isinstance(node.op, Input)]
    return prepare


def _main_graph(graph: Graph, prepared: dict[Node, Node], locations: dict[Node, Alias]) -> Graph:
    """Replace each constant in `prepared` with its new weight, and each weight in `locations` with a view of one."""
    added: set[Node] = set()

    def read_prepared(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if node in locations:
            location = locations[node]
        elif node in prepared:
            location = Alias.of(node)
        else:
            return None
        if location.node not in added:
            added.add(location.node)
            g.nodes.append(prepared[location.node])
        return g.add(location.view, prepared[location.node])

    return drop_dead_nodes(rewrite(graph, read_prepared))
