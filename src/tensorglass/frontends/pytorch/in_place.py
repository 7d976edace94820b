"""Removes the in-place writes that nothing can observe, such as `relu_` on a fresh result.

PyTorch's functionalization handles every write, but traces the model again, which takes a third of a compilation.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from tensorglass.frontends.pytorch.sources import tensors_in
from tensorglass.frontends.pytorch.storages import READERS

aten = torch.ops.aten


def remove_unobserved_writes(module: fx.GraphModule) -> None:
    """All of them or none. `module` must be freshly traced, since only then do its fake tensors share storages."""
    nodes = list(module.graph.nodes)
    order = {node: n for n, node in enumerate(nodes)}
    # For each storage, the last reader of the tensors that it has held so far.
    needed_until: dict[int, int] = {}
    twins: dict[fx.Node, OpOverload] = {}
    for node in nodes:
        if str(node.target) in READERS or isinstance(node.target, torch._ops.HigherOrderOperator):
            return
        if isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
            twin = _functional_twin(node, node.target)
            if twin is None or any(needed_until[key] > order[node] for key in _storages(node.all_input_nodes[0])):
                return
            twins[node] = twin
        is_given = node.op != "call_function"
        last = len(nodes) if is_given else max(map(order.__getitem__, node.users), default=0)
        for key in _storages(node):
            needed_until[key] = max(last, needed_until.get(key, 0))
    for node, twin in twins.items():
        node.target = twin
    if twins:
        module.recompile()


def _storages(node: fx.Node) -> list[int]:
    return [x.untyped_storage()._cdata for x in tensors_in(node.meta.get("val")) if x.layout is torch.strided]


def _functional_twin(node: fx.Node, target: OpOverload) -> OpOverload | None:
    """The operator that returns what `target` writes to its first argument, with the same type and strides."""
    name = target._schema.name.removeprefix("aten::")
    written: Any = node.meta.get("val")
    twin = getattr(getattr(aten, name.removesuffix("_"), None), target._overloadname, None)
    if not isinstance(twin, OpOverload) or twin._schema.is_mutable or _settings(twin) != _settings(target):
        return None
    if twin is aten.dropout.default:
        return twin if node.args[2:] == (False,) else None
    is_pointwise = torch.Tag.pointwise in twin.tags or twin is aten.hardswish.default
    if not is_pointwise or torch.Tag.nondeterministic_seeded in twin.tags or not _is_dense(written):
        return None
    fakes: Any = fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    with written.fake_mode, torch.no_grad():
        result = twin(*fakes[0], **fakes[1])
    return twin if _layout(result) == _layout(written) else None


def _is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested and hasattr(x, "fake_mode")


def _settings(operator: OpOverload) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in operator._schema.arguments[1:]]


def _layout(x: Tensor) -> str:
    """As text, since comparing symbolic sizes would add guards."""
    return f"{x.dtype} {x.device} {x.shape} {x.stride()} {x.storage_offset()}"
