"""Mends the places where PyTorch's tracing gives a graph that is not what eager does."""

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from tensorglass.frontends.pytorch.overrides import overriding

aten = torch.ops.aten


def idle_dropout_as_alias() -> AbstractContextManager[None]:
    """Dropout that is off returns its input, but is traced as a copy, which a later write to either would miss."""

    def dropout(original: Callable[..., Any], x: Tensor, p: float, train: bool | None) -> Any:
        return original(x, p, train) if train and p != 0 else aten.alias.default(x)

    return overriding([aten.dropout.default], dropout)


def _spellings(name: str, overload: str) -> tuple[Any, ...]:
    """As a graph may hold an operator: a method's name, a function, the operator itself, or its overload."""
    return name, getattr(torch._C._VariableFunctions, name), getattr(aten, name), getattr(getattr(aten, name), overload)


_SAFE_SPLITS = {
    unsafe: safe
    for name, overload in (("chunk", "default"), ("split", "Tensor"), ("split_with_sizes", "default"))
    for unsafe, safe in zip(_spellings(f"unsafe_{name}", overload), _spellings(name, overload), strict=True)
}


@contextmanager
def splits_as_views(module: fx.GraphModule) -> Iterator[None]:
    """Functionalization takes the parts of an `unsafe_split` for copies, and loses what is written to them."""
    calls = (node for node in module.graph.nodes if node.op in ("call_function", "call_method"))
    unsafe = {node: node.target for node in calls if node.target in _SAFE_SPLITS}

    def retarget(targets: dict[fx.Node, Any]) -> None:
        for node, target in targets.items():
            node.target = target
        if targets:
            module.recompile()

    retarget({node: _SAFE_SPLITS[target] for node, target in unsafe.items()})
    try:
        yield
    finally:
        retarget(unsafe)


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
