"""Finds the inputs behind the values that a program checks, so that an error can name them."""

import functools
from collections.abc import Iterable

from tensorglass.ir.control import ReadSize
from tensorglass.ir.graph import Graph, Node, Source
from tensorglass.ir.operators import Indexed
from tensorglass.ir.pointwise import Elementwise
from tensorglass.ir.sizes import Size, variables


class InputBlame:
    """Says which of a graph's inputs, whose `names` are given, a checked value is computed from."""

    def __init__(self, graph: Graph, names: Iterable[str]) -> None:
        self._graph = graph
        self._names = dict(zip(graph.inputs, names, strict=True))

    def for_check(self, source: Source) -> str:
        """Give the sentence for the index or the divisor that an operator checks."""
        return self._sentence(self._checked_operands.get(source, ()))

    def for_size(self, size: Size) -> str:
        """Give the sentence for the late sizes in `size`."""
        symbols = variables(size)
        return self._sentence(x for x in self._graph.nodes if isinstance(x.op, ReadSize) and x.op.symbol in symbols)

    @functools.cached_property
    def _checked_operands(self) -> dict[Source, list[Node]]:
        found: dict[Source, list[Node]] = {}
        for node in self._graph.nodes:
            if isinstance(node.op, Indexed):
                checked = node.inputs[len(node.inputs) - len(node.op.lookups) :]
            elif isinstance(node.op, Elementwise) and node.op.can_fail:
                checked = node.inputs[-1:]
            else:
                continue
            for source in node.sources:
                found.setdefault(source, []).extend(checked)
        return found

    @functools.cached_property
    def _inputs_behind(self) -> dict[Node, frozenset[Node]]:
        behind = {node: frozenset([node]) for node in self._names}
        for node in self._graph.nodes:
            if node not in behind:
                behind[node] = frozenset[Node]().union(*(behind[operand] for operand in node.inputs))
        return behind

    def _sentence(self, values: Iterable[Node]) -> str:
        """Name the inputs behind `values`, after a space. It is empty if they come from weights and state alone."""
        found = frozenset[Node]().union(*(self._inputs_behind[value] for value in values))
        names = " or ".join(f"'{name}'" for node, name in self._names.items() if node in found)
        return f" Check the values of input {names}." if names else ""
