"""Finds the arguments whose axes lie in memory in another order than row-major, such as a channels-last image's.

Dynamo guards on strides, so a graph can take such an argument as a row-major tensor with permuted axes, with no copy.
"""

from typing import Any

import torch
from torch import Tensor, fx

from tensorglass.frontends.pytorch.roles import Roles
from tensorglass.frontends.pytorch.storages import STORAGE_READERS
from tensorglass.runtime.pytorch.tensors import DTYPES


def argument_orders(module: fx.GraphModule, roles: Roles) -> dict[fx.Node, tuple[int, ...]]:
    """Give the axes, from the outermost, of each argument that is only read and that permuting makes row-major."""
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule)]
    # These read around an argument, which a call checks for only if the argument is row-major.
    if any(str(node.target) in STORAGE_READERS for graph in graphs for node in graph.nodes):
        return {}
    orders = {node: _dense_order(node.meta.get("val")) for node in roles.arguments if node not in roles.updates}
    return {node: order for node, order in orders.items() if order}


def _dense_order(fake: Any) -> tuple[int, ...] | None:
    """Give the order in which a tensor's axes fill its memory without gaps, unless that is the usual one or none is."""
    if not isinstance(fake, Tensor) or fake.layout is not torch.strided or fake.is_nested or fake.dtype not in DTYPES:
        return None
    # Comparing symbolic sizes would add guards. A call whose strides turn out otherwise is copied.
    hints = [size.node.hint if isinstance(size, torch.SymInt) else size for size in (*fake.shape, *fake.stride())]
    if None in hints or 0 in hints:
        return None
    shape, strides = hints[: fake.dim()], hints[fake.dim() :]
    order = tuple(sorted(range(fake.dim()), key=lambda axis: -strides[axis]))
    if _is_row_major(shape, strides, tuple(range(fake.dim()))) or not _is_row_major(shape, strides, order):
        return None
    return order


def _is_row_major(shape: list[int], strides: list[int], order: tuple[int, ...]) -> bool:
    """Whether a tensor would be contiguous with its axes in this order."""
    expected = 1
    for axis in reversed(order):
        if shape[axis] != 1 and strides[axis] != expected:
            return False
        expected *= shape[axis]
    return True
