"""Which in-place writes can be observed. It needs a fresh trace, whose fake tensors still share storages."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from tensorglass.frontends.pytorch.sources import operator_name, tensors_in
from tensorglass.frontends.pytorch.storages import READERS

aten = torch.ops.aten
_COPY_IF_NEEDED = ("aten.contiguous", "aten.reshape", "aten.reshape_as", "aten.flatten", "aten.ravel")


def is_write(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def is_opaque(node: fx.Node) -> bool:
    """Whether it runs a graph of its own or belongs to a transform such as `vmap`."""
    is_transform = "_functorch" in (getattr(node.target, "__module__", "") or "")
    return is_transform or isinstance(node.target, torch._ops.HigherOrderOperator)


def remove_unobserved_writes(module: fx.GraphModule) -> None:
    """All of them or none, such as `relu_` on a fresh result.

    PyTorch's functionalization handles any write, but traces the model again, which takes a third of a compilation.
    """
    if any(str(node.target) in READERS or is_opaque(node) for node in module.graph.nodes):
        return
    twins = {}
    for write, read_later in _writes(module):
        twins[write] = _functional_twin(write)
        if twins[write] is None or read_later & _storages(write):
            return
    for write, twin in twins.items():
        write.target = twin or write.target
    if twins:
        module.recompile()


def copies_that_writes_rely_on(module: fx.GraphModule) -> list[fx.Node]:
    """Calls such as `contiguous` that copied, where a write to one side would show in the other if they had not."""
    writes, found = list(_writes(module)), []
    for node in module.graph.nodes if writes else ():
        if operator_name(node.target) in _COPY_IF_NEEDED:
            sides = _storages(node) | _storages(node.all_input_nodes[0])
            if any(node < x and sides & _storages(x) and (sides - _storages(x)) & later for x, later in writes):
                found.append(node)
    return found


def is_view_at(copy: fx.Node, sizes: Mapping[Any, Any]) -> bool:
    """Whether one of `copies_that_writes_rely_on` copies nothing at these sizes."""

    def at(values: Any) -> list[int]:
        return [int(n.node.expr.xreplace(sizes) if isinstance(n, torch.SymInt) else n) for n in values]

    source, result = copy.all_input_nodes[0].meta["val"], copy.meta["val"]
    x = torch.empty_strided(at(source.shape), at(source.stride()), device="meta")
    if copy.target is aten.contiguous.default:
        return x.is_contiguous(**copy.kwargs)  # type: ignore[arg-type]
    return x.reshape(at(result.shape)).untyped_storage() is x.untyped_storage()


def _writes(module: fx.GraphModule) -> Iterator[tuple[fx.Node, set[int]]]:
    """Each write, with the storages of the earlier tensors that a later node or the caller reads."""
    nodes = list(module.graph.nodes)
    order = {node: n for n, node in enumerate(nodes)}
    needed_until: dict[int, int] = {}
    for node in nodes if any(map(is_write, nodes)) else ():
        if is_write(node):
            needed_until = {key: last for key, last in needed_until.items() if last > order[node]}
            yield node, set(needed_until)
        last = max(map(order.__getitem__, node.users), default=0) if node.op == "call_function" else len(nodes)
        for key in _storages(node):
            needed_until[key] = max(last, needed_until.get(key, 0))


def _storages(node: fx.Node) -> set[int]:
    return {x.untyped_storage()._cdata for x in tensors_in(node.meta.get("val")) if _is_plain(x)}


def _is_plain(x: Any) -> bool:
    return isinstance(x, torch._subclasses.FakeTensor) and x.layout is torch.strided and not x.is_nested


def _functional_twin(write: fx.Node) -> OpOverload | None:
    """The operator that returns what `write` puts in its first argument, with the same type and strides."""
    target: Any = write.target
    written: Any = write.meta.get("val")
    twin = getattr(getattr(aten, target._schema.name.removeprefix("aten::")[:-1], None), target._overloadname, None)
    if not isinstance(twin, OpOverload) or not _is_plain(written) or _parameters(twin) != _parameters(target):
        return None
    if twin is aten.dropout.default:
        return twin if write.args[2:] == (False,) else None
    is_pointwise = torch.Tag.pointwise in twin.tags or twin is aten.hardswish.default
    if not is_pointwise or twin._schema.is_mutable or torch.Tag.nondeterministic_seeded in twin.tags:
        return None
    fakes: Any = fx.node.map_arg((write.args, write.kwargs), lambda x: x.meta["val"])
    try:
        with written.fake_mode, torch.no_grad():
            return twin if _layout(twin(*fakes[0], **fakes[1])) == _layout(written) else None
    except (RuntimeError, TypeError):
        return None


def _parameters(operator: OpOverload) -> list[tuple[str, Any]]:
    """A twin's overload of the same name may differ: `pow.Scalar` takes the number first."""
    return [(str(argument.type), argument.default_value) for argument in operator._schema.arguments]


def _layout(x: Tensor) -> str:
    """As text, since comparing symbolic sizes would add guards."""
    return f"{x.dtype} {x.device} {x.shape} {x.stride()} {x.storage_offset()}"
