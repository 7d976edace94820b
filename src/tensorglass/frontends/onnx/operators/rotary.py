"""Lowers ONNX Runtime's rotary embeddings."""

from collections.abc import Sequence

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.frontends.onnx.operators.heads import (
    merge_heads,
    split_heads,
)
from tensorglass.frontends.onnx.operators.indexing import gather
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import Gather
from tensorglass.ir.sizes import Axis, Size
from tensorglass.ir.types import DType


def rotate(g: OnnxLowering, x: Node, positions: Node, tables: Sequence[Node], pairs: Size, interleaved: int) -> Node:
    """Rotate the first `pairs` pairs of each head's features, by the angles of `positions[batch, position]`.

    `tables` are the cosines and the sines. A pair is two neighbours if `interleaved`, and otherwise `pairs` apart.
    If `positions` has a third axis, each pair has its own.
    """
    x = g.move_axis(x, 1, 2)  # Both the projection before and the result lie in this order.

    shape = (*positions.shape[:2], 1, pairs)
    batch, position, _, pair = identity(shape)
    rows = g.view(g.cast(positions, DType.I64), shape, (batch, position, pair)[: positions.rank])

    def look_up(table: Node) -> Node:
        g.require_valid(table.shape[1] - pairs, "its tables have too few angles")
        lookup = Axis("k", table.shape[0])
        return g.add(Gather((lookup.expr, pair), (lookup,), wraps=False), table, rows)

    cosines, sines = map(look_up, tables)
    g.require_valid(x.shape[3] - 2 * pairs, "it rotates more features than a head has")
    first = g.slice(x, 3, 0, pairs, 2 if interleaved else 1)
    second = g.slice(x, 3, 1, pairs, 2) if interleaved else g.slice(x, 3, pairs, pairs)
    rotated = [
        g.apply(pw.SUBTRACT, g.apply(pw.MULTIPLY, first, cosines), g.apply(pw.MULTIPLY, second, sines)),
        g.apply(pw.ADD, g.apply(pw.MULTIPLY, second, cosines), g.apply(pw.MULTIPLY, first, sines)),
    ]
    if interleaved:
        side_by_side = g.concat([g.reshape(half, (*half.shape, 1)) for half in rotated], 4)
        rotated = [g.reshape(side_by_side, (*side_by_side.shape[:3], 2 * pairs))]
    return g.move_axis(g.concat([*rotated, g.slice(x, 3, 2 * pairs, x.shape[3] - 2 * pairs)], 3), 2, 1)


@lowers("com.microsoft.RotaryEmbedding", widened=True)
def rotary_embedding(
    g: OnnxLowering,
    x: Node,
    positions: Node,
    cosines: Node,
    sines: Node,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,
) -> Node:
    """Rotate `x` by each token's position. A single position is the first token's. ONNX Runtime ignores `scale`."""
    pairs = rotary_embedding_dim // 2 or cosines.shape[1]
    heads = x if x.rank == 4 else split_heads(g, x, num_heads or x.shape[2] // (2 * pairs))
    if positions.rank < 2:
        positions = g.apply(pw.ADD, g.reshape(positions, ()), g.positions((1, heads.shape[2]), 1))
    rotated = rotate(g, heads, positions, (cosines, sines), pairs, interleaved)
    return rotated if x.rank == 4 else merge_heads(g, rotated)


@lowers("com.microsoft.MRotaryEmbedding", widened=True)
def multimodal_rotary_embedding(
    g: OnnxLowering,
    x: Node,
    positions: Node,
    cosines: Node,
    sines: Node,
    *,
    mrope_section: list[int],
    mrope_layout: int = 0,
    scale: float = 1,
    **settings: int,
) -> Node:
    """Rotate each pair of features by a token's position in time, in height or in width.

    `mrope_section` counts the pairs of each kind. They follow each other, or take turns if `mrope_layout` is 1.
    """
    g.require_equal(sum(map(abs, mrope_section)), settings.get("rotary_embedding_dim", 0) // 2 or cosines.shape[1])
    if mrope_layout:
        kinds = [n % 3 if n // 3 < mrope_section[n % 3] else 0 for n in range(sum(mrope_section))]
    else:
        kinds = [kind for kind, count in enumerate(mrope_section) for _ in range(count)]
    by_pair = gather(g, g.move_axis(positions, 0, 2), g.constant_from(kinds, DType.I64), axis=2)
    if scale != 1:
        cosines = g.apply(pw.MULTIPLY, cosines, scale)
        sines = g.apply(pw.MULTIPLY, sines, scale)
    return rotary_embedding(g, x, by_pair, cosines, sines, **settings)
