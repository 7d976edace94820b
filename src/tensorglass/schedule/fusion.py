"""Decides which values are stored. Every other value is computed inside the kernel that uses it."""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field, replace

from tensorglass.ir.builder import MAX_FUSED_PIECES
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.indexing import Index, along, identity
from tensorglass.ir.operators import (
    Adopt,
    Choice,
    Concat,
    Full,
    Gather,
    HostCall,
    Iota,
    Leaf,
    Reduce,
    Scatter,
    ViewOp,
)
from tensorglass.ir.pointwise import Cast, Copy, Elementwise
from tensorglass.ir.sizes import Axis, axes_in, product, typical
from tensorglass.schedule.operands import PRODUCTS, WHOLE_OPERATORS, operands_of
from tensorglass.schedule.terms import Guards

# Bounds a kernel's compile time and the depth of the recursion that writes it.
MAX_FUSED_NODES = 96


@dataclass(eq=False)
class LoopNest:
    """The loops of one kernel, over `index`. Folds may be fused into it unless it is an epilogue or a scatter."""

    index: Index
    takes_folds: bool
    nodes: int = 0


@dataclass(frozen=True)
class Read:
    """A kernel wants a value at `index`, wherever `guards` hold."""

    nest: LoopNest
    index: Index
    guards: Guards = ()
    # Whether this is inside a fold that runs anew for each column.
    per_column: bool = False


@dataclass(frozen=True)
class Fusion:
    stored: set[Node]
    # For each stored node that ends a matmul's epilogue, that matmul.
    matmuls: dict[Node, Node]
    # The concatenations that are written piece by piece, and for the matmuls that write their own piece, which.
    piecewise: set[Node] = field(default_factory=set)
    destinations: dict[Node, Node] = field(default_factory=dict)


def fold_axis(loops: Index, index: Index, node: Node) -> Axis:
    """The axis along which `node`, a reduction read at `index`, runs inside a kernel over `loops`.

    It is the kernel's own last axis where it can be. Then a row that is both reduced and rescaled, as in a norm,
    is read at one index throughout, and whatever computes the row is fused once.
    """
    extent = node.inputs[0].shape[-1]
    taken = axes_in(*index)
    for axis in axes_in(*loops[-1:]):
        if axis.extent == extent and axis not in taken:
            return axis
    return next(axis for n in range(len(taken) + 1) if (axis := Axis(f"r{n}", extent)) not in taken)


def fuse(graph: Graph) -> Fusion:
    """Walk from the results back to the inputs, passing on the index at which each kernel reads each value."""
    epilogues = _epilogues(graph)
    matmuls = {region[-1]: region[0] for region in epilogues}
    in_epilogue = {node for region in epilogues for node in region[:-1]}
    stored = {*graph.results(), *matmuls}
    fusion, users, results = Fusion(stored, matmuls), graph.users(), set(graph.results())
    reads: dict[Node, dict[Read, None]] = defaultdict(dict)
    for node in reversed(graph.nodes):
        wanted = list(reads.pop(node, ()))
        if not wanted and node not in stored:
            continue
        if node in stored or (node not in in_epilogue and not _can_fuse(node, wanted)):
            stored.add(node)
            wanted = [Read(LoopNest(identity(node.shape), node not in matmuls), identity(node.shape))]
        if isinstance(node.op, Concat) and node in stored:
            own = [x for x in node.inputs if x in matmuls and users[x] == [node] and x not in results]
            own = [x for x in own if node.inputs.count(x) == 1]
            if own or len(node.inputs) > MAX_FUSED_PIECES:
                fusion.piecewise.add(node)
                fusion.destinations.update(dict.fromkeys(own, node))
                for x in node.inputs:
                    reads[x][Read(LoopNest(identity(x.shape), takes_folds=True), identity(x.shape))] = None
                continue
        if isinstance(node.op, HostCall | Adopt):
            stored.update(node.inputs)
        elif isinstance(node.op, Choice):
            stored.add(node.inputs[0])
        elif isinstance(node.op, WHOLE_OPERATORS):
            for operand in operands_of(node):
                direct = operand.node not in stored and operand.offset_in_base() is not None
                stored.add(operand.node.base if direct else operand.node)
        for read in wanted:
            read.nest.nodes += not isinstance(node.op, Full)
            for operand_node, inner in _operand_reads(node, read):
                reads[operand_node][inner] = None
    return fusion


def _operand_reads(node: Node, read: Read) -> list[tuple[Node, Read]]:
    op, nest, index, guards = node.op, read.nest, read.index, read.guards
    if isinstance(op, Elementwise):
        return [(x, read) for x in node.inputs]
    if isinstance(op, ViewOp):
        return [(node.base, replace(read, index=op.source_index(index)))]
    if isinstance(op, Concat):
        pieces = zip(node.inputs, op.pieces(index, [x.type for x in node.inputs]), strict=True)
        return [(x, replace(read, index=inner, guards=guards + bounds)) for x, (inner, bounds) in pieces]
    if isinstance(op, Gather):
        anywhere = op.table_index(node.shape, index, [Axis("lookup", a.extent).expr for a in op.lookups])
        return [(node.inputs[0], Read(nest, anywhere)), *((x, read) for x in node.inputs[1:])]
    if isinstance(op, Scatter):
        updates = identity(node.inputs[1].shape)
        writing = Read(LoopNest(updates, takes_folds=False), updates)
        return [(node.inputs[0], read), *((x, writing) for x in node.inputs[1:])]
    if isinstance(op, Choice):
        return [(x, Read(LoopNest(index, takes_folds=True), index)) for x in node.inputs[1:]]
    if isinstance(op, Reduce):
        axis = fold_axis(nest.index, index, node)
        per_column = read.per_column or bool(axes_in(*nest.index[-1:]) & axes_in(*index))
        return [(node.inputs[0], Read(nest, (*index, along(axis.text, axis.extent)), per_column=per_column))]
    if isinstance(op, PRODUCTS):
        return [(bias, Read(nest, index[-1:])) for bias in node.inputs[2:]]
    return []


def _can_fuse(node: Node, wanted: list[Read]) -> bool:
    op = node.op
    if isinstance(op, ViewOp | Full | Iota) or (isinstance(op, Cast) and isinstance(node.inputs[0].op, Full)):
        return True
    if isinstance(op, (Leaf, HostCall, Adopt, Scatter, Copy, Choice, *WHOLE_OPERATORS)) or len(wanted) > 1:
        return False
    if isinstance(op, Concat) and len(node.inputs) > MAX_FUSED_PIECES:
        return False
    (read,) = wanted
    # Where a guard fails a kernel computes on zeros, which must not trip a check or start a loop of reads.
    if read.guards and (isinstance(op, Gather | Reduce) or (isinstance(op, Elementwise) and op.can_fail)):
        return False
    if (isinstance(op, Reduce) and not read.nest.takes_folds) or read.nest.nodes >= MAX_FUSED_NODES:
        return False
    # What does not change along a row is computed once per row. Any other repetition is wasted work.
    repeated = read.nest.index if read.per_column and isinstance(op, Reduce) else read.nest.index[:-1]
    loops = axes_in(*repeated, *read.index)
    looked_up = any(axis.text == "lookup" for axis in loops)
    # A piece of a concatenation is computed for the other pieces' elements too, which beats a pass if it is cheap.
    repeats = MAX_FUSED_PIECES if read.guards and isinstance(op, Elementwise) and op.cost == 1 else 1
    return not looked_up and typical(product(axis.extent for axis in loops)) <= repeats * typical(node.type.count)


def _epilogues(graph: Graph) -> list[list[Node]]:
    """For each matmul: itself, then the longest run of pointwise nodes after it whose only way out is the last."""
    users, results = graph.users(), set(graph.results())
    order = {node: n for n, node in enumerate(graph.nodes)}
    claimed: set[Node] = set()
    regions = []
    for matmul in graph.nodes:
        if not isinstance(matmul.op, PRODUCTS):
            continue
        region, length = [matmul], 1
        waiting = sorted(order[user] for user in users[matmul])
        while waiting and region[-1] not in results and len(region) < MAX_FUSED_NODES // 2:
            node = graph.nodes[heapq.heappop(waiting)]
            if node in claimed or not _stays_on_tile(node, matmul):
                break
            region.append(node)
            if not waiting and (node in results or not isinstance(node.op, ViewOp)):
                length = len(region)
            for user in users[node]:
                if order[user] not in waiting:
                    heapq.heappush(waiting, order[user])
        regions.append(region[:length])
        claimed.update(region[:length])
    return regions


def _stays_on_tile(node: Node, matmul: Node) -> bool:
    if isinstance(node.op, ViewOp):
        return node.shape[-1:] == matmul.shape[-1:] and node.op.keeps_order(node.base.type)
    return isinstance(node.op, Elementwise)
