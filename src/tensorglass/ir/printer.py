"""Prints a graph, one node to a line."""

from pathlib import PurePath

from tensorglass.ir.graph import Graph
from tensorglass.ir.operators import HostCall


def format_graph(graph: Graph) -> str:
    numbers = {node: f"%{n}" for n, node in enumerate(graph.nodes)}
    lines = []
    for node in graph.nodes:
        arguments = [numbers[x] for x in node.inputs] + [f"{k}={v}" for k, v in node.op.attributes().items()]
        kind = "object" if isinstance(node.op, HostCall) else node.type
        source = node.sources[0]
        origin = [source.module, f"{PurePath(source.file).name}:{source.line}" if source.file else ""]
        origin.append(f"and {len(node.sources) - 1} more" if len(node.sources) > 1 else "")
        comment = "  # " + " ".join(filter(None, origin)) if any(origin) else ""
        lines.append(f"{numbers[node]}: {kind} = {node.op.label}({', '.join(arguments)}){comment}")
    lines += [f"update {numbers[target]} = {numbers[value]}" for target, value in graph.updates.items()]
    lines.append("return " + ", ".join(numbers[node] for node in graph.outputs))
    return "\n".join(lines)
