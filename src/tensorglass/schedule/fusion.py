"""Operator fusion: decides which values are stored in memory, and which are computed in the kernel that uses them."""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field, replace

from tensorglass.ir.builder import MAX_FUSED_PIECES
from tensorglass.ir.control import Control, LoopVariable, Marker, Next
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.indexing import Index, along, identity, nests_too_deeply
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
    Scan,
    Scatter,
    ViewOp,
)
from tensorglass.ir.pointwise import Cast, Copy, Elementwise
from tensorglass.ir.quantization import BYTES, Dequantize
from tensorglass.ir.reductions import PartialReduce
from tensorglass.ir.sizes import Axis, Size, axes_in, product, typical
from tensorglass.schedule.operands import DEDICATED_OPERATORS, MATMUL_OPERATORS, bias_of, operands_of
from tensorglass.schedule.terms import Guards

# Bounds a kernel's compile time and the depth of the recursion that lowers it.
MAX_FUSED_NODES = 96
# A reduction of this many elements is stored rather than nested in another, where its lanes would have to gather.
MIN_UNNESTED_REDUCTION = 16
# A value with fewer elements stays in the cache, so that storing it costs no more than computing it again.
MIN_RECOMPUTED_ELEMENTS = 1 << 15

_NEVER_FUSED = (Leaf, HostCall, Adopt, Scatter, Copy, Choice, Scan, PartialReduce, *DEDICATED_OPERATORS)


class GatherAxis(Axis):
    """A position in a gather's table that is read from an index tensor, and so is unknown until run time."""

    def __init__(self, extent: Size) -> None:
        # Atoms compare by key, and the caches in `ir/` return any equal atom. No plain `Axis` has a key that ends like
        # this, so a cache can't swap one type for the other.
        super().__init__("lookup", extent, key_suffix="?")


@dataclass(eq=False)
class LoopNest:
    """The loops of one kernel, which run over `index`."""

    index: Index
    # Whether reductions may be fused into the kernel. An epilogue or a scatter takes none.
    allows_reductions: bool
    # How many nodes have been fused into the kernel so far.
    node_count: int = 0
    # Whether a reduction along the kernel's own last axis has been fused into it.
    reduces_rows: bool = False
    # Whether the kernel's loops nominally run past the end of its operand, as those of a `PartialReduce` do.
    overhangs: bool = False


@dataclass(frozen=True)
class Read:
    """One use of a value: the kernel with the loops `nest` reads it at `index`, wherever `guards` hold."""

    nest: LoopNest
    index: Index
    guards: Guards = ()
    # Whether the read is inside a reduction that runs anew for each column.
    per_column: bool = False


@dataclass(frozen=True)
class Fusion:
    """The fusion decisions for a graph."""

    # The nodes whose values are written to memory. Each is computed by its own launches, unless it is a leaf.
    stored: set[Node]
    # For each stored node that ends a matmul's epilogue, that matmul.
    matmuls: dict[Node, Node]
    # The concatenations that are written by one kernel per operand.
    piecewise: set[Node] = field(default_factory=set)
    # For each key of `matmuls` that is written straight into a concatenation, that concatenation.
    destinations: dict[Node, Node] = field(default_factory=dict)


def reduction_axis(loops: Index, index: Index, node: Node) -> Axis:
    """Choose the loop axis for the reduction `node`, which a kernel over `loops` reads at `index`.

    It is the kernel's own last axis where it can be. Then a row that is both reduced and rescaled, as in a norm,
    is read at one index throughout, and whatever computes the row is fused once.
    """
    assert isinstance(node.op, Reduce)
    extent = node.op.extent(node.inputs[0].shape)
    taken = axes_in(*index)
    for axis in axes_in(*loops[-1:]):
        if axis.extent == extent and axis not in taken:
            return axis
    fresh_axes = (Axis(f"r{n}", extent) for n in range(len(taken) + 1))
    return next(axis for axis in fresh_axes if axis not in taken)


def fuse(graph: Graph) -> Fusion:
    """Decide which nodes of `graph` are stored, and which are fused into the kernels that use them.

    The walk goes from the results back to the inputs, passing on the index at which each kernel reads each value.
    """
    epilogues = _find_epilogues(graph)
    matmuls = {region[-1]: region[0] for region in epilogues}
    in_epilogue = {node for region in epilogues for node in region[:-1]}
    stored = {*graph.results(), *matmuls, *(node for node in graph.nodes if isinstance(node.op, Control))}
    fusion = Fusion(stored, matmuls)
    users = graph.users()
    results = set(graph.results())
    has_loops = any(isinstance(node.op, LoopVariable) for node in graph.nodes)
    reads_of: dict[Node, dict[Read, None]] = defaultdict(dict)  # Each value is an ordered set.
    overwritten_at = _overwritten_at(graph)
    runs_at: dict[LoopNest, int] = {}  # The position in the graph of the node that each kernel computes.

    def delays_a_read(node: Node, reads: list[Read]) -> bool:
        """Whether fusing `node` would read a small part of a table only after a scatter could have overwritten it.

        The scatter would then have to copy the whole table, which makes a loop of writes to rows quadratic.
        """
        if not isinstance(node.op, ViewOp | Gather) or (table := node.inputs[0]) not in overwritten_at:
            return False
        if 2 * typical(node.type.count) > typical(table.type.count):
            return False
        return any(runs_at[read.nest] >= overwritten_at[table] for read in reads)

    def can_write_into(concatenation: Node, piece: Node) -> bool:
        """Whether `piece` comes from a matmul, and its only use is as one operand of `concatenation`."""
        if piece not in matmuls or piece in results:
            return False
        # The concatenation has no buffer before its size is known, and in a loop it is made anew each time.
        if has_loops or not concatenation.late_symbols <= piece.late_symbols:
            return False
        return users[piece] == [concatenation] and concatenation.inputs.count(piece) == 1

    def is_assembled_in_place(node: Node) -> bool:
        """Whether `node` concatenates several matmuls' results and at most constants, so that storing it is free."""
        if not isinstance(node.op, Concat):
            return False
        pieces = [piece for piece in node.inputs if not isinstance(piece.op, Full)]
        return len(pieces) > 1 and all(can_write_into(node, piece) for piece in pieces)

    for position, node in reversed(list(enumerate(graph.nodes))):
        reads = list(reads_of.pop(node, ()))
        if not reads and node not in stored:
            continue
        if delays_a_read(node, reads) or is_assembled_in_place(node):
            stored.add(node)
        if node in stored or not (node in in_epilogue or _can_fuse(node, reads) or _can_recompute(node, reads, users)):
            stored.add(node)
            reads = [_read_in_new_kernel(identity(node.shape), allows_reductions=node not in matmuls)]
        if isinstance(node.op, Concat) and node in stored:
            written_directly = [piece for piece in node.inputs if can_write_into(node, piece)]
            if written_directly or len(node.inputs) > MAX_FUSED_PIECES:
                fusion.piecewise.add(node)
                fusion.destinations.update(dict.fromkeys(written_directly, node))
                for piece in node.inputs:
                    piece_read = _read_in_new_kernel(identity(piece.shape), allows_reductions=True)
                    runs_at[piece_read.nest] = position
                    reads_of[piece][piece_read] = None
                continue
        _store_required_operands(node, stored)
        for read in reads:
            if not isinstance(node.op, Full):
                read.nest.node_count += 1
            for operand, operand_read in _operand_reads(node, read):
                runs_at.setdefault(operand_read.nest, position)
                reads_of[operand][operand_read] = None
    return fusion


def _overwritten_at(graph: Graph) -> dict[Node, int]:
    """Find the tables that a scatter may update in place, each with the position of the last such scatter."""
    tables = ((n, node.inputs[0]) for n, node in enumerate(graph.nodes) if isinstance(node.op, Scatter))
    return {table: n for n, table in tables if not isinstance(table.op, Leaf) or table in graph.updates}


def copied_by(node: Node) -> Node:
    """Give the operand that a `LoopVariable` or a `Next` is a copy of."""
    return node.inputs[2 if isinstance(node.op, Next) else 0]


def _read_in_new_kernel(index: Index, *, allows_reductions: bool) -> Read:
    """Start a kernel that loops over `index`, and return its read at that index."""
    return Read(LoopNest(index, allows_reductions), index)


def _store_required_operands(node: Node, stored: set[Node]) -> None:
    """Add to `stored` the operands that `node` can read only from memory."""
    if isinstance(node.op, HostCall | Adopt | Marker):
        stored.update(node.inputs)
    elif isinstance(node.op, Choice):
        stored.add(node.inputs[0])
    elif isinstance(node.op, DEDICATED_OPERATORS):
        for operand in operands_of(node):
            reads_through_view = operand.node not in stored and operand.offset_in_base() is not None
            stored.add(operand.node.base if reads_through_view else operand.node)


def _operand_reads(node: Node, read: Read) -> list[tuple[Node, Read]]:
    """List the operands that might be fused into `node`, each with the read of it that a `read` of `node` causes."""
    op = node.op
    nest = read.nest
    index = read.index
    if isinstance(op, Elementwise):
        return [(x, read) for x in node.inputs]
    if isinstance(op, ViewOp):
        return [(node.base, replace(read, index=op.source_index(index)))]
    if isinstance(op, Concat):
        pieces = zip(node.inputs, op.pieces(index, [x.type for x in node.inputs]), strict=True)
        return [(x, replace(read, index=inner, guards=read.guards + bounds)) for x, (inner, bounds) in pieces]
    if isinstance(op, Gather):
        table, *indices = node.inputs
        positions = [GatherAxis(lookup.extent).expr for lookup in op.lookups]
        table_read = Read(nest, op.table_index(node.shape, index, positions))
        return [(table, table_read), *((x, read) for x in indices)]
    if isinstance(op, Scatter):
        update_read = _read_in_new_kernel(identity(node.inputs[1].shape), allows_reductions=False)
        return [(node.inputs[0], read), *((x, update_read) for x in node.inputs[1:])]
    if isinstance(op, Scan):
        return [(node.inputs[0], _read_in_new_kernel(index, allows_reductions=False))]
    if isinstance(op, LoopVariable | Next):
        return [(copied_by(node), read)]
    if isinstance(op, Choice):
        return [(x, _read_in_new_kernel(index, allows_reductions=True)) for x in node.inputs[1:]]
    if isinstance(op, Reduce):
        axis = reduction_axis(nest.index, index, node)
        varies_with_column = bool(axes_in(*nest.index[-1:]) & axes_in(*index))
        row_index = op.operand_index(index, along(axis.text, axis.extent))
        nest.reduces_rows |= axis in axes_in(*nest.index[-1:])
        nest.overhangs |= isinstance(op, PartialReduce)
        return [(node.inputs[0], Read(nest, row_index, per_column=read.per_column or varies_with_column))]
    if isinstance(op, MATMUL_OPERATORS):
        return [(bias, Read(nest, index[-1:])) for bias in bias_of(node)]
    return []


def _can_fuse(node: Node, reads: list[Read]) -> bool:
    """Whether `node` should be computed inside the kernels that make these `reads`, instead of being stored."""
    op = node.op
    if isinstance(op, ViewOp):
        return not any(op.nests_too_deeply(node.base.type, read.index) for read in reads)
    if isinstance(op, Iota):
        return not any(nests_too_deeply(op.value, op.shape, read.index) for read in reads)
    if isinstance(op, Full) or (isinstance(op, Cast) and isinstance(node.inputs[0].op, Full)):
        return True
    if isinstance(op, _NEVER_FUSED) or len(reads) > 1:
        return False
    if isinstance(op, Concat) and len(node.inputs) > MAX_FUSED_PIECES:
        return False
    (read,) = reads
    # Where a guard fails a kernel computes on zeros, which must not trip a check or start a loop of reads.
    if read.guards and (isinstance(op, Gather | Reduce) or (isinstance(op, Elementwise) and op.can_fail)):
        return False
    if isinstance(op, Reduce) and not read.nest.allows_reductions:
        return False
    if isinstance(op, Reduce) and typical(node.inputs[0].shape[-1]) >= MIN_UNNESTED_REDUCTION and _is_reduced(read):
        return False
    return read.nest.node_count < MAX_FUSED_NODES and not _repeats_work(node, read)


def _is_reduced(read: Read) -> bool:
    """Whether the index of `read` moves along an axis that its kernel reduces."""
    axes = axes_in(*read.index)
    is_along_row = read.nest.reduces_rows and not axes.isdisjoint(axes_in(*read.nest.index[-1:]))
    return is_along_row or not axes <= axes_in(*read.nest.index)


def _can_recompute(node: Node, reads: list[Read], users: dict[Node, list[Node]]) -> bool:
    """Whether a cheap value that a reduction and other loops read should be computed in each, as `x - mean` should.

    It must come from one large operand that has other users, and so is in memory anyway. Reading that costs the same
    as reading the value would, and nothing is written.
    """
    count = typical(node.type.count)
    if not isinstance(node.op, Elementwise) or node.op.cost > 1 or count < MIN_RECOMPUTED_ELEMENTS:
        return False
    large = {x.base for x in node.inputs if not isinstance(x.op, Full) and typical(x.base.type.count) >= count}
    if len(large) != 1 or not all(isinstance(x.op, Leaf) or len(users[x]) > 1 for x in large):
        return False
    if len(reads) > MAX_FUSED_PIECES or not any(map(_is_reduced, reads)):
        return False
    return all(not read.guards and _can_fuse(node, [read]) for read in reads)


def _repeats_work(node: Node, read: Read) -> bool:
    """Whether fusing `node` at `read` might evaluate it for more elements than storing it would."""
    op = node.op
    # What does not change along a row is computed once per row. Any other repetition is wasted work.
    enclosing = read.nest.index if read.per_column and isinstance(op, Reduce) else read.nest.index[:-1]
    axes = axes_in(*enclosing, *read.index)
    if any(isinstance(axis, GatherAxis) for axis in axes):
        return True  # A gather may read one element any number of times.
    # A piece of a concatenation is computed for the other pieces' elements too, which beats a pass if it is cheap.
    is_cheap = isinstance(op, Concat) or (isinstance(op, Elementwise) and op.cost == 1)
    allowed_repeats = MAX_FUSED_PIECES if read.guards and is_cheap else 1
    evaluations = typical(product(axis.extent for axis in axes))
    if read.nest.overhangs:
        return evaluations >= 2 * allowed_repeats * typical(node.type.count)
    return evaluations > allowed_repeats * typical(node.type.count)


def _find_epilogues(graph: Graph) -> list[list[Node]]:
    """List each matmul followed by the nodes of its epilogue.

    An epilogue is the longest run of pointwise nodes after the matmul of which only the last is used elsewhere.
    """
    users = graph.users()
    results = set(graph.results())
    order = {node: n for n, node in enumerate(graph.nodes)}
    claimed: set[Node] = set()
    regions = []
    for matmul in graph.nodes:
        if not isinstance(matmul.op, MATMUL_OPERATORS):
            continue
        region = [matmul]
        valid_length = 1  # Of the longest prefix of `region` that can be an epilogue.
        outside_users = sorted(order[user] for user in users[matmul])  # A heap of positions in the graph.
        while outside_users and region[-1] not in results and len(region) < MAX_FUSED_NODES // 2:
            node = graph.nodes[heapq.heappop(outside_users)]
            if node in claimed or not _fits_epilogue(node, matmul):
                break
            region.append(node)
            if not outside_users and (node in results or _is_worth_storing(node, users[node])):
                valid_length = len(region)
            for user in users[node]:
                if order[user] not in outside_users:
                    heapq.heappush(outside_users, order[user])
        regions.append(region[:valid_length])
        claimed.update(region[:valid_length])
    return regions


def _is_worth_storing(node: Node, users: list[Node]) -> bool:
    """Whether an epilogue should end at `node`, rather than leave it to the kernels that read it.

    A view costs those nothing, and a pointwise reader is better off with a quantized tensor than with its floats.
    """
    if isinstance(node.op, Dequantize) and node.inputs[0].dtype in BYTES:
        return len(users) != 1 or not isinstance(users[0].op, Elementwise)
    return not isinstance(node.op, ViewOp)


def _fits_epilogue(node: Node, matmul: Node) -> bool:
    """Whether `node` can be computed tile by tile: it is pointwise, or a reshape that keeps the matmul's columns."""
    if isinstance(node.op, ViewOp):
        return node.shape[-1:] == matmul.shape[-1:] and node.op.keeps_order(node.base.type)
    return isinstance(node.op, Elementwise)
