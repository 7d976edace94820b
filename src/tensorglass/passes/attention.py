"""Fuses attention that a model writes out as two matmuls and a softmax, so that the scores are never stored."""

import functools
from dataclasses import dataclass

from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.control import Control
from tensorglass.ir.graph import Graph, Node, merged_sources
from tensorglass.ir.operators import Attention, Input, MatMul, NanPolicy, Softmax, State, ViewOp
from tensorglass.ir.sizes import product, typical
from tensorglass.ir.types import DType
from tensorglass.passes.matching import ConstantValue, Matcher, either_way, literal_value

# The kernel has one query in each lane. Over 512 keys, two plain matmuls take less than half its time for one query,
# and about the same for eight.
MIN_QUERIES = 8


def fuse_attention(graph: Graph) -> Graph:
    """Replace each `softmax(scale * (q @ k) + mask) @ v` with `Attention`. The scale and the mask are optional.

    This follows the checkpoint, so the debugger still sees the operators that the model's author wrote.
    """
    matcher = AttentionMatcher(graph, literal_value, MIN_QUERIES)
    result = rewrite(graph, matcher.rule)
    return result if matcher.has_matched else graph


@dataclass(frozen=True)
class _AttentionMatch:
    """The parts of `softmax(scale * (q @ k) + mask) @ v` in the old graph.

    `qk` is the first matmul, and `steps` are all the nodes from there to the softmax, in order.
    """

    qk: Node
    scale: float
    masks: tuple[Node, ...]
    softmax: Node
    undefined: NanPolicy
    steps: tuple[Node, ...]


class AttentionMatcher(Matcher):
    """Matches attention at its last matmul, where it typically has at least `min_queries` queries."""

    # How many tensors may be added to the scores. Several are added to each other first, which rounds differently.
    max_masks = 1

    def __init__(self, graph: Graph, constant_value: ConstantValue, min_queries: int = 0) -> None:
        super().__init__(graph, constant_value)
        self._min_queries = min_queries
        self._varying: set[Node] = set()
        for node in graph.nodes:
            if isinstance(node.op, Input | State | Control) or not self._varying.isdisjoint(node.inputs):
                self._varying.add(node)

    def replacement(self, g: GraphBuilder, node: Node) -> Node | None:
        found = self._match(node) if node.rank >= 3 and self._is_batched_matmul(node) else None
        if found is None or typical(node.shape[-2]) < self._min_queries:
            return None
        g.sources = merged_sources([*found.steps, node])
        q_scale, q = self.scaled_operand(g, found.qk.inputs[0])
        k_scale, k_transposed = self.scaled_operand(g, found.qk.inputs[1])
        k = g.move_axis(k_transposed, -1, -2)
        v = self.new[node.inputs[1]]
        batch_and_heads = (product(node.shape[:-3]), node.shape[-3])
        operands = [g.reshape(x, (*batch_and_heads, *x.shape[-2:])) for x in (q, k, v)]
        if found.masks:
            addends = (g.reshape(self.new[x], found.softmax.shape) for x in found.masks)
            mask = functools.reduce(functools.partial(g.add, pw.ADD), addends)
            # Simplifying shrinks this copy to the axes along which the mask really varies.
            by_key = g.add(pw.Copy(), g.move_axis(mask, -1, -2))
            operands.append(g.reshape(by_key, (*batch_and_heads, *by_key.shape[-2:])))
        op = Attention(scale=found.scale * q_scale * k_scale, causal=False, undefined=found.undefined)
        result = g.add(op, *operands)
        return g.reshape(g.permute(result, (0, 2, 1, 3)), node.shape)

    def scaled_operand(self, g: GraphBuilder, x: Node) -> tuple[float, Node]:
        """Split the queries or the keys into a factor for the kernel's scale, and the rest in the new graph.

        A model may scale them first so that the dot product can't overflow, and so by default they keep their factor.
        """
        return 1, self.new[x]

    def softmax_behind(self, probabilities: Node) -> tuple[Node, NanPolicy]:
        """Give the node that must be the softmax, and what `probabilities` holds where that is NaN."""
        return probabilities, "nan"

    def _is_batched_matmul(self, x: Node) -> bool:
        """Tell whether `x` is a float32 matmul with no bias, and with a right operand for each entry of its batch."""
        if x.op != MatMul("float32") or x.dtype is not DType.F32 or len(x.inputs) > 2 or x.rank < 2:
            return False
        right = x.inputs[1]
        # A batch of one is lowered with a right operand of rank 2. So is a linear layer, whose weight is best packed.
        return right.rank > 2 or (product(x.shape[:-2]) == 1 and right in self._varying)

    def _match(self, node: Node) -> _AttentionMatch | None:
        """Find the parts of an attention whose last matmul is `node`, provided that nothing else needs its scores."""
        probabilities = _skip_batch_reshape(node.inputs[0])
        softmax, undefined = self.softmax_behind(probabilities)
        if not isinstance(softmax.op, Softmax):
            return None

        masked_scores = _skip_batch_reshape(softmax.inputs[0])
        sums, masks = self._split_masks(masked_scores, self.max_masks)
        scores = sums[0]
        scale, qk = self._split_score_scale(scores)
        if not self._is_batched_matmul(qk):
            return None
        is_empty = 0 in (*qk.inputs[1].shape, *node.shape)
        if is_empty or not all(map(self.is_internal, (probabilities, *sums, qk))):
            return None
        steps = (qk, *sums, softmax)
        return _AttentionMatch(qk=qk, scale=scale, masks=masks, softmax=softmax, undefined=undefined, steps=steps)

    def _split_masks(self, x: Node, most: int) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
        """Take up to `most` masks off `x`, if that leaves a possibly scaled matmul.

        Returns the partial sums, from that matmul to `x`, and the masks. With none to take, `x` is the only sum.
        """
        for addend, mask in either_way(x, pw.ADD) if most else ():
            sums, masks = self._split_masks(_skip_batch_reshape(addend), most - 1)
            _, unscaled = self._split_score_scale(sums[0])
            if isinstance(unscaled.op, MatMul):
                return (*sums, x), (*masks, mask)
        return (x,), ()

    def _split_score_scale(self, scores: Node) -> tuple[float, Node]:
        """Take a constant factor off `scores`, and then any reshape of the batch axes."""
        scale, unscaled = self.split_scale(scores)
        return scale, _skip_batch_reshape(unscaled)


def _skip_batch_reshape(x: Node) -> Node:
    """Return the node that `x` is a reshape of, if the reshape leaves the last two axes alone. Otherwise return `x`."""
    is_reshape = isinstance(x.op, ViewOp) and x.op.keeps_order(x.base.type)
    return x.base if is_reshape and x.shape[-2:] == x.base.shape[-2:] else x
