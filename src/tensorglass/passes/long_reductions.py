"""Splits long reductions into chunks, which threads reduce side by side.

The chunks' edges follow from the reduced axis alone, so a result depends neither on the thread count nor on the batch.
"""

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.indexing import axes_of, identity
from tensorglass.ir.operators import Reduce
from tensorglass.ir.pointwise import Copy
from tensorglass.ir.reductions import PartialReduce
from tensorglass.ir.sizes import typical
from tensorglass.ir.types import DType
from tensorglass.passes.constants import constant_nodes
from tensorglass.passes.memory_walk import WalkFinder

# A contiguous row up to this length stays in L2 between the passes of a softmax or a norm, which splitting would undo.
MAX_WHOLE_ROW = 1 << 18
# About a microsecond of work, and the shortest row that is split has 32 of them.
ROW_CHUNK = 8192
# A reduction down columns is split sooner, since otherwise only narrow strips of columns could be tasks.
MAX_WHOLE_COLUMN = 768
# The partial results are too few to add to the memory traffic, and a kernel still sums this many in float64.
COLUMN_CHUNK = 256


def split_long_reductions(graph: Graph) -> Graph:
    """Replace each long `Reduce` with a `PartialReduce`, and a reduction of its results."""
    constants = constant_nodes(graph)
    finder = WalkFinder(graph)

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if not isinstance(node.op, Reduce) or node in constants:
            return None
        (x,) = inputs
        *kept, last = axes_of(x.shape)
        if typical(last.extent) <= MAX_WHOLE_COLUMN:
            return None
        walk = finder.walk(node.inputs[0], identity(x.shape))
        # The chunks' axis goes outside the axes that lie within the reduced one in memory.
        axis = len(kept)
        while axis and (kept[axis - 1].extent == 1 or 0 < walk.stride(kept[axis - 1]) < walk.stride(last)):
            axis -= 1
        has_columns = any(column.extent != 1 for column in kept[axis:])
        if not has_columns and typical(last.extent) <= MAX_WHOLE_ROW:
            return None
        if node.op.combine == "prod" and x.dtype is DType.F32:
            x = g.cast(x, DType.F64)  # Many short products near 1 would all round the same way.
        partials = g.add(PartialReduce(node.op.combine, COLUMN_CHUNK if has_columns else ROW_CHUNK, axis), x)
        total = g.add(node.op, g.move_axis(partials, axis, -1))
        # Fused into a kernel that rescales the row, the total would keep that whole row in one task.
        return g.add(Copy(), g.cast(total, node.dtype))

    return rewrite(graph, rule)
