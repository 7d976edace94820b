"""Formats a graph as text, one node to a line."""

from pathlib import PurePath

from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import HostCall


def format_graph(graph: Graph) -> str:
    """Format each node as `%n: type = operator(operands, attributes)`, and then the updates and the outputs."""
    numbers = {node: f"%{n}" for n, node in enumerate(graph.nodes)}
    lines = []
    for node in graph.nodes:
        arguments = [numbers[x] for x in node.inputs]
        arguments += [f"{name}={value}" for name, value in node.op.attributes().items()]
        kind = "object" if isinstance(node.op, HostCall) else node.type
        lines.append(f"{numbers[node]}: {kind} = {node.op.label}({', '.join(arguments)}){_source_comment(node)}")
    lines += [f"update {numbers[target]} = {numbers[value]}" for target, value in graph.updates.items()]
    lines.append("return " + ", ".join(numbers[node] for node in graph.outputs))
    return "\n".join(lines)


def _source_comment(node: Node) -> str:
    """Format a trailing comment with the module and the line that `node` came from, if any of that is known."""
    source = node.sources[0]
    parts = []
    if source.module:
        parts.append(source.module)
    if source.file:
        parts.append(f"{PurePath(source.file).name}:{source.line}")
    if len(node.sources) > 1:
        parts.append(f"and {len(node.sources) - 1} more")
    return "  # " + " ".join(parts) if parts else ""
