"""Lowers ONNX Runtime's rotary embedding."""

from collections.abc import Sequence

from tensorglass.frontends.onnx.lowering import OnnxLowering, lowers
from tensorglass.frontends.onnx.operators.heads import (
    merge_heads,
    split_heads,
)
from tensorglass.frontends.shared.selection import advanced
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import Gather
from tensorglass.ir.sizes import Size


def rotate(g: OnnxLowering, x: Node, positions: Node, tables: Sequence[Node], pairs: Size, interleaved: int) -> Node:
    """Rotate the first `pairs` pairs of each head's features, by the angles of `positions[batch, position]`.

    `tables` are the cosines and the sines. A pair is two neighbours if `interleaved`, and otherwise `pairs` apart.
    """
    x = g.move_axis(x, 1, 2)  # Both the projection before and the result lie in this order.

    def look_up(table: Node) -> Node:
        _, index, lookups, indices = advanced(g, table, [positions])
        rows = g.slice(g.add(Gather(index, lookups, wraps=False), table, *indices), 2, 0, pairs)
        return g.reshape(rows, (*positions.shape, 1, pairs))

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
