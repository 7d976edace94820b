"""Mends the places where PyTorch's tracing gives a graph that is not what eager does."""

import operator

import torch
from torch import fx

aten = torch.ops.aten


def is_mistaken_bound(node: fx.Node) -> bool:
    """Export asserts that `masked_select` gives no more than its input holds, which a broadcast input breaks."""
    match node.target is aten._assert_scalar.default and node.args[0]:
        case fx.Node(
            target=operator.le, args=(fx.Node(args=(fx.Node(target=aten.masked_select.default) as x, 0)), most)
        ):
            return bool(most == x.all_input_nodes[0].meta["val"].numel())
    return False


def unfolded_base(node: fx.Node) -> fx.Node | None:
    """The tensor written to, if `node` stands for a write through `unfold`.

    Functionalization rebuilds that tensor from the windows alone, and so zeroes what lies between and after them.
    """
    if node.target is not aten.unfold_backward.default or "unfold_backward" in str(node.meta.get("torch_fn")):
        return None
    earlier = node.args[0]
    while isinstance(earlier, fx.Node) and earlier.args:
        if earlier.target is aten.unfold.default and earlier.args[1:] == node.args[2:]:
            base = earlier.all_input_nodes[0]
            if str(base.meta["val"].shape) == str(node.meta["val"].shape):
                return base
        earlier = earlier.args[0]
    return None
