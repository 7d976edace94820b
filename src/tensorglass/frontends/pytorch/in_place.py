"""Alias analysis of a traced graph, which finds out whether anything can observe its in-place writes.

It needs a fresh trace, whose fake tensors still share storages.
"""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from tensorglass.frontends.pytorch.sources import operator_name, tensors_in
from tensorglass.frontends.pytorch.storages import STORAGE_READERS

aten = torch.ops.aten
# These give a view if the strides allow it, and otherwise a copy.
_COPY_IF_NEEDED = ("aten.contiguous", "aten.reshape", "aten.reshape_as", "aten.flatten", "aten.ravel")


def is_write(node: fx.Node) -> bool:
    """Whether the schema of the node's operator says that it mutates an argument."""
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def is_opaque(node: fx.Node) -> bool:
    """Whether the node could hide a write, since it runs a subgraph or belongs to a transform such as `vmap`."""
    is_transform = "_functorch" in (getattr(node.target, "__module__", "") or "")
    return is_transform or isinstance(node.target, torch._ops.HigherOrderOperator)


def written_placeholders(graph: fx.Graph) -> list[fx.Node]:
    """Find the placeholders that the graph writes to, directly or through a view. It goes by the operators' schemas."""
    written = []
    for write in filter(is_write, graph.nodes):
        parameters = write.target._schema.arguments
        given = dict(zip((x.name for x in parameters), write.args, strict=False)) | write.kwargs
        targets = [given.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write]
        for node in tree_leaves(targets):
            while isinstance(node, fx.Node) and _may_return_its_operand(node):
                node = node.args[0]
            if isinstance(node, fx.Node) and node.op == "placeholder":
                written.append(node)
    return written


def _may_return_its_operand(node: fx.Node) -> bool:
    if isinstance(node.target, OpOverload):
        return any(result.alias_info for result in node.target._schema.returns)
    return node.target is operator.getitem


def remove_unobserved_writes(module: fx.GraphModule) -> None:
    """Replace the graph's in-place operators by out-of-place ones, if no write shows through another tensor.

    An example is `relu_` on a fresh result. If any write can't be replaced, none is. PyTorch's functionalization
    handles any write, but traces the model again, which takes a third of a compilation.
    """
    if any(str(node.target) in STORAGE_READERS or is_opaque(node) for node in module.graph.nodes):
        return
    variants = {}
    for write, live in _writes_with_live_storages(module):
        variant = _functional_variant(write)
        if variant is None or live & _storages(write):
            return
        variants[write] = variant
    for write, variant in variants.items():
        write.target = variant
    if variants:
        module.recompile()


def copies_that_writes_rely_on(module: fx.GraphModule) -> list[fx.Node]:
    """Find the calls such as `contiguous` that copied, where a view would have let a later write be observed.

    That is so if the input or the result is written to while the other is still live.
    """
    writes = list(_writes_with_live_storages(module))
    if not writes:
        return []
    copies = []
    for node in module.graph.nodes:
        if operator_name(node.target) not in _COPY_IF_NEEDED:
            continue
        input_and_result = _storages(node) | _storages(node.all_input_nodes[0])
        for write, live in writes:
            written = input_and_result & _storages(write)
            unwritten = input_and_result - written
            if node < write and written and unwritten & live:
                copies.append(node)
                break
    return copies


def is_view_at(copy: fx.Node, sizes: Mapping[Any, Any]) -> bool:
    """Whether a call from `copies_that_writes_rely_on` would return a view, and not a copy, at these sizes."""

    def concrete(values: Any) -> list[int]:
        return [size_at(value, sizes) for value in values]

    source = copy.all_input_nodes[0].meta["val"]
    x = torch.empty_strided(concrete(source.shape), concrete(source.stride()), device="meta")
    if copy.target is aten.contiguous.default:
        return x.is_contiguous(**copy.kwargs)  # type: ignore[arg-type]
    return x.reshape(concrete(copy.meta["val"].shape)).untyped_storage() is x.untyped_storage()


def size_at(size: Any, sizes: Mapping[Any, Any]) -> int:
    """Evaluate an int or a `SymInt`, given the value of each SymPy symbol."""
    return int(size.node.expr.xreplace(sizes) if isinstance(size, torch.SymInt) else size)


def _writes_with_live_storages(module: fx.GraphModule) -> Iterator[tuple[fx.Node, set[int]]]:
    """Yield each in-place write, with the storages of the earlier tensors that a later node or the caller reads."""
    nodes = list(module.graph.nodes)
    if not any(map(is_write, nodes)):
        return
    position = {node: n for n, node in enumerate(nodes)}
    live_until: dict[int, int] = {}
    for node in nodes:
        if is_write(node):
            live_until = {storage: end for storage, end in live_until.items() if end > position[node]}
            yield node, set(live_until)
        last_use = max((position[user] for user in node.users), default=0)
        if node.op != "call_function":
            last_use = len(nodes)  # Inputs and weights outlive the call.
        for storage in _storages(node):
            live_until[storage] = max(last_use, live_until.get(storage, 0))


def _storages(node: fx.Node) -> set[int]:
    """Return the ids of the storages under the node's results."""
    return {x.untyped_storage()._cdata for x in tensors_in(node.meta.get("val")) if _is_dense_fake(x)}


def _is_dense_fake(x: Any) -> bool:
    return isinstance(x, torch._subclasses.FakeTensor) and x.layout is torch.strided and not x.is_nested


def _functional_variant(write: fx.Node) -> OpOverload | None:
    """Find the operator that returns what `write` puts in its first argument, with the same type and strides."""
    target: Any = write.target
    written: Any = write.meta.get("val")
    name = target._schema.name.removeprefix("aten::")[:-1]  # Less the trailing underscore.
    variant = getattr(getattr(aten, name, None), target._overloadname, None)
    if not isinstance(variant, OpOverload) or not _is_dense_fake(written):
        return None
    # An overload of the same name may take other parameters: `pow.Scalar` takes the number first.
    if _parameters(variant) != _parameters(target):
        return None
    if variant is aten.dropout.default:
        is_inactive = write.args[2:] == (False,)
        return variant if is_inactive else None
    is_pointwise = torch.Tag.pointwise in variant.tags or variant is aten.hardswish.default
    if not is_pointwise or variant._schema.is_mutable or torch.Tag.nondeterministic_seeded in variant.tags:
        return None
    fakes: Any = fx.node.map_arg((write.args, write.kwargs), lambda x: x.meta["val"])
    args, kwargs = fakes
    try:
        with written.fake_mode, torch.no_grad():
            same_layout = _layout(variant(*args, **kwargs)) == _layout(written)
    except (RuntimeError, TypeError):
        return None
    return variant if same_layout else None


def _parameters(op: OpOverload) -> list[tuple[str, Any]]:
    """List the type and the default of each parameter in the operator's schema."""
    return [(str(argument.type), argument.default_value) for argument in op._schema.arguments]


def _layout(x: Tensor) -> str:
    """Describe a tensor's type and layout for comparison. It is text, since comparing symbolic sizes adds guards."""
    return f"{x.dtype} {x.device} {x.shape} {x.stride()} {x.storage_offset()}"
