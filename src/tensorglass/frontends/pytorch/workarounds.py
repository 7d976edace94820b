"""Workarounds for the cases in which PyTorch's tracing gives a graph that behaves differently from eager mode."""

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorglass.frontends.pytorch.decompositions.losses import margin_loss_and_labels
from tensorglass.frontends.pytorch.overrides import overriding

aten = torch.ops.aten


def inactive_dropout_as_alias() -> AbstractContextManager[None]:
    """Return a context in which dropout that is turned off is traced as an alias of its input.

    Eager mode returns the input itself. Tracing would give a copy, which a later write to either tensor would miss.
    """

    def dropout(original: Callable[..., Any], x: Tensor, p: float, train: bool | None) -> Any:
        return original(x, p, train) if train and p != 0 else aten.alias.default(x)

    return overriding([aten.dropout.default], dropout)


def margin_loss_as_in_eager() -> AbstractContextManager[None]:
    """Return a context in which `multilabel_margin_loss` is traced by our decomposition.

    PyTorch applies its own while it traces, and that gives a single sample's loss another shape than eager mode does.
    """
    return overriding([aten.multilabel_margin_loss_forward.default], lambda _, *args: margin_loss_and_labels(*args))


@contextmanager
def attention_as_on_the_cpu(examples: Any) -> Iterator[None]:
    """If any of `examples` is on a GPU, let the CPU's rules give the shape and strides of each traced attention.

    On a GPU, PyTorch picks one of its kernels and pads the mask for it. That guards on a length's remainder by 8, which
    export refuses for a dynamic length. Export keeps the operator whole, so the copies here never reach its graph.
    """
    op = aten.scaled_dot_product_attention.default
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if key in op.py_kernels or not any(isinstance(x, Tensor) and x.is_cuda for x in tree_leaves(examples)):
        yield
        return

    def attention(q: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (is_fake(q) and q.is_cuda):
            return op._op_dk(key, q, *args, **kwargs)
        on_cpu = tree_map_only(Tensor, lambda x: aten._to_copy(x, device=torch.device("cpu")), (q, *args))
        return aten._to_copy(op._op_dk(key, *on_cpu, **kwargs), device=q.device)

    op.py_impl(key)(attention)
    try:
        yield
    finally:
        del op.py_kernels[key]
        op._dispatch_cache.clear()


def _fx_targets(name: str, overload: str) -> tuple[Any, ...]:
    """List the targets by which an FX node may call an operator: method name, function, packet and overload."""
    packet = getattr(aten, name)
    return name, getattr(torch._C._VariableFunctions, name), packet, getattr(packet, overload)


_SAFE_SPLITS = {
    unsafe: safe
    for name, overload in (("chunk", "default"), ("split", "Tensor"), ("split_with_sizes", "default"))
    for unsafe, safe in zip(_fx_targets(f"unsafe_{name}", overload), _fx_targets(name, overload), strict=True)
}


@contextmanager
def splits_as_views(module: fx.GraphModule) -> Iterator[None]:
    """Replace `unsafe_split` and its relatives in `module` by the ordinary splits, until the block ends.

    Functionalization takes the parts of an `unsafe_split` for copies, and loses what is written to them.
    """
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


def is_masked_select_bound(node: fx.Node) -> bool:
    """Whether `node` is export's assertion that `masked_select` gives no more elements than its input holds.

    The assertion is false when the input is broadcast against the mask, so the importer drops it.
    """
    if node.target is not aten._assert_scalar.default:
        return False
    match node.args[0]:
        case fx.Node(
            target=operator.le, args=(fx.Node(args=(fx.Node(target=aten.masked_select.default) as selected, 0)), bound)
        ):
            return bool(bound == selected.all_input_nodes[0].meta["val"].numel())
    return False


def unfolded_base(node: fx.Node) -> fx.Node | None:
    """If `node` is the functional form of a write through an `unfold` view, return the tensor that was unfolded.

    Functionalization rebuilds that tensor from the windows alone, and so zeroes what lies between and after them.
    """
    if node.target is not aten.unfold_backward.default:
        return None
    if "unfold_backward" in str(node.meta.get("torch_fn")):  # The model called it itself.
        return None
    earlier = node.args[0]
    while isinstance(earlier, fx.Node) and earlier.args:
        if earlier.target is aten.unfold.default and earlier.args[1:] == node.args[2:]:
            base = earlier.all_input_nodes[0]
            if str(base.meta["val"].shape) == str(node.meta["val"].shape):
                return base
        earlier = earlier.args[0]
    return None
