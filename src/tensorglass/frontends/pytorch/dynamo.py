"""Turns the graph that Dynamo hands a backend into a functional ATen graph, with AOTAutograd."""

import functools
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._export.utils import _is_preservable_cia_op
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._ops import OpOverload
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from tensorglass.frontends.pytorch.decompositions import DECOMPOSITIONS
from tensorglass.frontends.pytorch.lowerings import LOWERINGS
from tensorglass.frontends.pytorch.policy import Policy, find_operator
from tensorglass.frontends.pytorch.repairs import idle_dropout_as_alias, splits_as_views
from tensorglass.frontends.pytorch.roles import Roles
from tensorglass.frontends.pytorch.sources import plain_path
from tensorglass.runtime.pytorch.tensors import DTYPES
from tensorglass.runtime.runner import NeedsHost

_REBINDING = (torch.ops.aten.set_.source_Tensor,)

# Whole, the first's update of the running statistics would go unseen, and so would a write to the second's result.
_HIDE_WRITES = (torch.ops.aten.instance_norm.default, torch.ops.aten.type_as.default)

Compiler = Callable[[fx.GraphModule, Roles], Callable[[list[Any]], list[Any]]]


def functionalize(
    module: fx.GraphModule,
    examples: Sequence[Any],
    policy: Policy,
    compiler: Compiler,
    on_gradients: Callable[[], None],
) -> Callable[..., Any]:
    """AOTAutograd also mends the edges: arguments that share memory, and outputs that are views of inputs."""
    originals = list(zip(module.graph.find_nodes(op="placeholder"), examples, strict=True))

    def for_inference(functional: fx.GraphModule, fakes: Sequence[Any]) -> Any:
        keeping_whole.close()
        roles = _roles(functional, originals)
        if any(node.target in _REBINDING for node in functional.graph.nodes):
            return make_boxed_func(_refuse_rebinding)
        # Dynamo's fake mode and tracing context are still active, and compiling works on real tensors.
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            return compiler(functional, roles)

    def for_training(functional: fx.GraphModule, fakes: Sequence[Any]) -> Any:
        """A graph can turn gradients on for itself."""
        on_gradients()
        return make_boxed_func(functional.forward)

    compile_ = aot_autograd(
        fw_compiler=for_training, inference_compiler=for_inference, keep_inference_input_mutations=True
    )
    with ExitStack() as keeping_whole:
        # A subclass such as DTensor has rules only for the operators that PyTorch splits the others into.
        whole = [] if any(map(is_traceable_wrapper_subclass, examples)) else _kept_whole(policy)
        keeping_whole.enter_context(_override_composite_implicit_decomp(dict.fromkeys(whole, _keep)))
        keeping_whole.enter_context(idle_dropout_as_alias())
        keeping_whole.enter_context(splits_as_views(module))
        compiled: Callable[..., Any] = compile_(module, examples)
    return compiled


def _refuse_rebinding(*_: Any) -> Any:
    raise NeedsHost("the model assigns to a tensor's .data")


def _keep(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented


@functools.lru_cache(maxsize=8)
def _kept_whole(policy: Policy) -> list[OpOverload]:
    """AOTAutograd would split these up, and some not as eager does. Whole, they also have the names that users know."""
    overloads: list[OpOverload] = []
    for name in (*LOWERINGS, *DECOMPOSITIONS, *policy.deny, *(policy.allow or ())):
        if (found := find_operator(name.split("."))) is not None:
            overloads += [found] if isinstance(found, OpOverload) else [getattr(found, o) for o in found.overloads()]
    return [op for op in dict.fromkeys(overloads) if _is_preservable_cia_op(op) and op not in _HIDE_WRITES]


def _roles(module: fx.GraphModule, originals: list[tuple[fx.Node, Any]]) -> Roles:
    placeholders = module.graph.find_nodes(op="placeholder")
    copies = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    updates = {node.args[0]: node.args[1] for node in copies if node.args[0] in placeholders}
    names, weights = {node: node.name for node in placeholders}, dict[fx.Node, Any]()
    origins = [_origin(node.meta.get("desc")) for node in placeholders]
    # AOTAutograd merges arguments that share memory. Then nothing can be matched up, and all are plain arguments.
    matched = {number for number, _ in origins} == set(range(len(originals)))
    for node, (number, attribute) in zip(placeholders, origins, strict=True) if matched else ():
        original, example = originals[number]
        path, held = _path_of(original), getattr(example, attribute, None) if attribute else example
        names[node] = path if path not in names.values() else node.name
        if node not in updates and _can_pack(held, node.meta.get("val")) and _is_weight(original, example):
            weights[node] = held
    arguments = [node for node in placeholders if node not in weights]
    outputs: Any = module.graph.output_node().args[0]
    return Roles(names, arguments, weights, {}, updates, list(outputs))


def _path_of(node: fx.Node) -> str:
    source = getattr(node, "_dynamo_source", None)
    spelled = getattr(source, "name", None)
    spelled = spelled() if callable(spelled) else spelled
    return plain_path(re.sub(r"\._(parameters|buffers)(?=\[)", "", spelled or "")) or str(node.target).strip("L_")


def _origin(description: Any) -> tuple[int, str]:
    """Which of Dynamo's arguments it is, or -1, and for a part of a subclass such as DTensor, which attribute."""
    if hasattr(description, "base"):
        return getattr(description.base, "idx", -1), getattr(description, "attr", "shape")
    return getattr(description, "idx", -1), ""


def _can_pack(x: Any, fake: Any) -> bool:
    plain = type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and x.layout is torch.strided
    return plain and x.dtype in DTYPES and all(isinstance(size, int) for size in fake.shape)


def _is_weight(node: fx.Node, example: Any) -> bool:
    # A buffer that was made in inference mode has no version to watch, so it is read afresh on each call.
    is_buffer = "._buffers[" in str(getattr(getattr(node, "_dynamo_source", None), "name", ""))
    return isinstance(example, torch.nn.Parameter) or (is_buffer and not example.is_inference())
