"""Small graphs built by hand, for tests that run one pass with no tracing and no code generation."""

from tensorglass.ir.builder import GraphBuilder
from tensorglass.ir.convolution import Convolution, Window
from tensorglass.ir.graph import Alias, Graph, Source
from tensorglass.ir.operators import Adopt, HostCall, Input, Leaf, MatMul, Weight
from tensorglass.ir.printer import format_graph
from tensorglass.ir.types import DType, TensorType
from tensorglass.ir.verifier import verify


class HandBuilder(GraphBuilder):
    """A `GraphBuilder` with shorthands for leaves and layers, which can finish its nodes as a `Graph`."""

    def __init__(self):
        super().__init__()
        self.in_module("")

    def in_module(self, path):
        self.sources = (Source("test", path),)

    def input(self, name, *shape, dtype=DType.F32):
        return self.add(Input(name, TensorType(shape, dtype)))

    def weight(self, name, *shape, dtype=DType.F32):
        return self.add(Weight(name, TensorType(shape, dtype)))

    def linear(self, path, x, columns, precision="float32"):
        """Multiply by a new weight, in the module `path`, which the nodes that follow are in as well."""
        self.in_module(path)
        return self.add(MatMul(precision), x, self.weight(f"{path}.weight", x.shape[-1], columns))

    def convolve(self, x, size, stride=1, padding=0):
        """Convolve `x[batch, height, width, channel]` with a new square kernel that keeps the channel count."""
        channels = x.shape[-1]
        counts = [(extent + 2 * padding - size) // stride + 1 for extent in x.shape[1:-1]]
        windows = tuple(Window(count, size, stride, 1, padding) for count in counts)
        return self.add(Convolution(windows), x, self.weight("kernel", 1, size, size, channels, channels))

    def fallback(self, name, x, has_effects=False):
        call = self.add(HostCall(name, 0, "there is no kernel for it", has_effects), x)
        return self.add(Adopt(x.type), call)

    def finish(self, *outputs, updates=None):
        graph = Graph(
            nodes=list(self.nodes),
            inputs=[node for node in self.nodes if isinstance(node.op, Input)],
            outputs=list(outputs),
            updates=updates or {},
            weights={node.op.name: Alias.of(node) for node in self.nodes if isinstance(node.op, Weight)},
        )
        verify(graph, blame="building it")
        return graph


def run(graph_pass, graph, **arguments):
    """Run a pass, and verify its result."""
    result = graph_pass(graph, **arguments)
    verify(result, blame="the pass")
    return result


def live(graph, kind):
    """List the nodes of one class of operator that the graph's results need."""
    return [node for node in graph.needed_by(graph.results()) if isinstance(node.op, kind)]


def expression(node):
    """Spell out how a node is computed, such as `add(relu(x), view(w))`."""
    if isinstance(node.op, Leaf):
        return node.op.name
    if not node.inputs:
        return node.op.label
    return f"{node.op.label}({', '.join(map(expression, node.inputs))})"


def assert_unchanged(graph_pass, graph, **arguments):
    def structure(graph):
        numbers = {node: number for number, node in enumerate(graph.nodes)}
        nodes = [(node.op, node.type, [numbers[x] for x in node.inputs]) for node in graph.nodes]
        return nodes, [numbers[node] for node in graph.outputs]

    result = run(graph_pass, graph, **arguments)
    assert structure(result) == structure(graph), f"{format_graph(graph)}\nbecame\n{format_graph(result)}"
