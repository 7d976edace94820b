"""Turns the graph that Dynamo hands a backend into a functional ATen graph, with AOTAutograd if it must."""

import functools
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._export.utils import _is_preservable_cia_op
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from tensorglass.frontends.pytorch.decompositions import DECOMPOSITIONS
from tensorglass.frontends.pytorch.float_settings import specialize_float_settings
from tensorglass.frontends.pytorch.lowerings import LOWERINGS
from tensorglass.frontends.pytorch.policy import Policy, find_operator
from tensorglass.frontends.pytorch.recurrent import RecurrentCasts
from tensorglass.frontends.pytorch.roles import Roles
from tensorglass.frontends.pytorch.single_trace import trace_once
from tensorglass.frontends.pytorch.sources import operator_name, plain_path, shorten_stack_traces, tensors_in
from tensorglass.frontends.pytorch.workarounds import (
    inactive_dropout_as_alias,
    margin_loss_as_in_eager,
    splits_as_views,
)
from tensorglass.runtime.pytorch.tensors import DTYPES
from tensorglass.runtime.runner import NeedsHost

# What an assignment to a tensor's `.data` is traced as. PyTorch 2.14 has the second.
_REBINDING = ("aten.set_.source_Tensor", "aten.shallow_copy_data_.default")

# If kept whole, instance norm would hide its update of the running statistics, and `type_as` a write to its result.
_MUST_DECOMPOSE = (torch.ops.aten.instance_norm.default, torch.ops.aten.type_as.default)

# A function from a sequence of a graph's inputs to a list of its outputs.
BoxedFunction = Callable[[Sequence[Any]], list[Any]]
Compiler = Callable[[fx.GraphModule, Roles], BoxedFunction]

# PyTorch 2.11 has the second name.
_mark_dynamic = (
    vars(runtime_wrappers).get("mark_dynamo_propagated_dynamic_indices")
    or vars(runtime_wrappers)["maybe_mark_dynamic_helper"]
)


def functionalize(
    module: fx.GraphModule,
    examples: Sequence[Any],
    policy: Policy,
    compiler: Compiler,
    on_gradients: Callable[[], None],
) -> Callable[..., Any]:
    """Trace Dynamo's graph to a functional one, compile that with `compiler`, and return the callable.

    A graph that needs gradients is left to PyTorch, after a call to `on_gradients`.
    """
    shape_env = getattr(detect_fake_mode(examples), "shape_env", None)
    if shape_env is not None:
        specialize_float_settings(module, shape_env)
    shorten_stack_traces(module)
    # Autograd, and a subclass such as DTensor, have rules only for the operators that PyTorch splits others into.
    must_decompose = _differentiates(module) or any(map(is_traceable_wrapper_subclass, examples))
    # Dynamo has the graph compiled again for each specialization.
    is_specialized = getattr(shape_env, "specializations", None)
    functional = None
    if not (must_decompose or is_specialized):
        with _tracing_patches(module, _preserved_operators(policy)):
            functional = trace_once(module, examples)
    if functional is None:
        preserved = [] if must_decompose else _preserved_operators(policy)
        compiled = _through_aot_autograd(module, examples, preserved, compiler, on_gradients)
    else:
        origins = [(number, "") for number in range(len(examples))]
        compiled = _unboxed(_compile(functional, _roles(functional, origins, module, examples), compiler), functional)
    if not is_specialized:
        _forget_metadata(module)
    return compiled


def _tracing_patches(module: fx.GraphModule, preserved: Sequence[OpOverload]) -> ExitStack:
    """Keep the `preserved` operators whole, and work around tracing's differences from eager mode, until closed."""
    with ExitStack() as patches:
        patches.enter_context(_override_composite_implicit_decomp(dict.fromkeys(preserved, _decline_to_decompose)))
        patches.enter_context(inactive_dropout_as_alias())
        patches.enter_context(margin_loss_as_in_eager())
        patches.enter_context(splits_as_views(module))
        return patches.pop_all()


def _compile(functional: fx.GraphModule, roles: Roles, compiler: Compiler) -> BoxedFunction:
    # Dynamo's fake mode and tracing context are still active, and compiling works on real tensors.
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        return compiler(functional, roles)


def _unboxed(compiled: BoxedFunction, functional: fx.GraphModule) -> Callable[..., Any]:
    """Make the function that Dynamo calls, which takes the inputs one by one.

    Like AOTAutograd's, it marks the outputs' dynamic axes, so that the graph after a break is not first made static.
    """
    fakes: Any = fx.node.map_arg(functional.graph.output_node().args[0], lambda node: node.meta["val"])
    shapes = {number: fake.shape for number, fake in enumerate(fakes) if isinstance(fake, Tensor)}
    axes = {n: {axis for axis, size in enumerate(shape) if not is_concrete_int(size)} for n, shape in shapes.items()}
    dynamic_axes = {number: axes[number] for number in axes if axes[number]}

    def call(*inputs: Any) -> list[Any]:
        outputs = compiled(inputs)
        for number, dynamic in dynamic_axes.items():
            _mark_dynamic(outputs[number], dynamic)
        return outputs

    return call


def _through_aot_autograd(
    module: fx.GraphModule,
    examples: Sequence[Any],
    preserved: Sequence[OpOverload],
    compiler: Compiler,
    on_gradients: Callable[[], None],
) -> Callable[..., Any]:
    """Have AOTAutograd trace the graph. Its wrapper handles arguments that share memory, and outputs that are views."""

    def for_inference(functional: fx.GraphModule, fakes: Sequence[Any]) -> Any:
        patches.close()
        if any(str(node.target) in _REBINDING for node in functional.graph.nodes):
            return make_boxed_func(_refuse_rebinding)
        origins = [_origin(node.meta.get("desc")) for node in functional.graph.find_nodes(op="placeholder")]
        return _compile(functional, _roles(functional, origins, module, examples), compiler)

    def for_training(functional: fx.GraphModule, fakes: Sequence[Any]) -> Any:
        """Leave the graph to PyTorch. Even under `no_grad`, a graph can turn gradients on for itself."""
        on_gradients()
        return make_boxed_func(functional.forward)

    compile_ = aot_autograd(
        fw_compiler=for_training, inference_compiler=for_inference, keep_inference_input_mutations=True
    )
    with _tracing_patches(module, preserved) as patches:
        patches.enter_context(RecurrentCasts())
        compiled: Callable[..., Any] = compile_(module, examples)
    return compiled


def _forget_metadata(module: fx.GraphModule) -> None:
    """Free the fake tensors and sources of the calls in Dynamo's graph, which is kept only so that it can be run."""
    for node in module.graph.nodes:
        if node.op.startswith("call_"):
            node.meta.clear()


def _differentiates(module: fx.GraphModule) -> bool:
    """Whether autograd follows any tensor in Dynamo's graph, as it does under `enable_grad` or `torch.func.grad`."""
    graphs = [inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule)]
    calls = [node for graph in graphs for node in graph.nodes if node.op.startswith("call_")]
    if any(operator_name(node.target) == "_make_dual" for node in calls):  # Forward mode leaves no mark on a fake.
        return True
    return any(_has_derivative(x) for node in calls for x in tensors_in(node.meta.get("example_value")))


def _has_derivative(x: Tensor) -> bool:
    if torch._C._functorch.is_gradtrackingtensor(x):
        return True
    # A view of a parameter requires grad even under `no_grad`, and reading its `grad_fn` can raise.
    return x.requires_grad and not x._is_view() and x.grad_fn is not None


def _refuse_rebinding(*_: Any) -> Any:
    raise NeedsHost("the model assigns to a tensor's .data")


def _decline_to_decompose(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented


@functools.lru_cache(maxsize=8)
def _preserved_operators(policy: Policy) -> list[OpOverload]:
    """List the composite operators that tracing must not decompose: those that we translate or `policy` names.

    Some of its decompositions differ from eager mode, and whole operators have the names that users know.
    """
    overloads: list[OpOverload] = []
    for name in (*LOWERINGS, *DECOMPOSITIONS, *policy.deny, *(policy.allow or ())):
        found = find_operator(name.split("."))
        if isinstance(found, OpOverload):
            overloads.append(found)
        elif found is not None:
            overloads += [getattr(found, overload) for overload in found.overloads()]
    return [op for op in dict.fromkeys(overloads) if _is_preservable_cia_op(op) and op not in _MUST_DECOMPOSE]


def _roles(
    module: fx.GraphModule, origins: Sequence[tuple[int, str]], dynamos: fx.GraphModule, examples: Sequence[Any]
) -> Roles:
    """Name the functional graph's placeholders, and sort them into arguments and weights.

    `dynamos` is Dynamo's graph, whose arguments are `examples`. Each placeholder has an origin, as `_origin` gives it.
    """
    originals = list(zip(dynamos.graph.find_nodes(op="placeholder"), examples, strict=True))
    placeholders = module.graph.find_nodes(op="placeholder")
    copies = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    updates = {node.args[0]: node.args[1] for node in copies if node.args[0] in placeholders}
    names = {node: node.name for node in placeholders}
    weights: dict[fx.Node, Any] = {}
    # AOTAutograd merges arguments that share memory. Then nothing can be matched up, and all are plain arguments.
    if {number for number, _ in origins} == set(range(len(originals))):
        for node, (number, attribute) in zip(placeholders, origins, strict=True):
            original, example = originals[number]
            path = _path_of(original)
            value = getattr(example, attribute, None) if attribute else example
            names[node] = path if path not in names.values() else node.name
            if node not in updates and _can_pack(value, node.meta.get("val")) and _is_weight(original, example):
                weights[node] = value
    outputs: Any = module.graph.output_node().args[0]
    return Roles(
        names=names,
        arguments=[node for node in placeholders if node not in weights],
        weights=weights,
        fixed={},
        updates=updates,
        outputs=list(outputs),
    )


def _path_of(node: fx.Node) -> str:
    """Name a placeholder of Dynamo's graph as the user would, such as `layers.0.weight`."""
    source = getattr(node, "_dynamo_source", None)
    expression = getattr(source, "name", None)
    if callable(expression):
        expression = expression()
    expression = re.sub(r"\._(parameters|buffers)(?=\[)", "", expression or "")
    return plain_path(expression) or str(node.target).strip("L_")


def _origin(description: Any) -> tuple[int, str]:
    """Read from AOTAutograd's descriptor which of Dynamo's arguments a placeholder comes from.

    Returns that argument's position or -1, and for a part of a subclass such as DTensor, the attribute that holds it.
    """
    if hasattr(description, "base"):
        return getattr(description.base, "idx", -1), getattr(description, "attr", "shape")
    return getattr(description, "idx", -1), ""


def _can_pack(x: Any, fake: Any) -> bool:
    """Whether `x` can be packed as a weight: a plain, dense CPU tensor with a supported dtype and a static shape."""
    plain = type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and x.layout is torch.strided
    return plain and x.dtype in DTYPES and all(isinstance(size, int) for size in fake.shape)


def _is_weight(node: fx.Node, example: Any) -> bool:
    """Whether a placeholder of Dynamo's graph is a parameter, or a buffer whose changes can be detected."""
    source = getattr(node, "_dynamo_source", None)
    is_buffer = "._buffers[" in str(getattr(source, "name", ""))
    # A buffer that was made in inference mode has no version to watch, so it is read afresh on each call.
    return isinstance(example, torch.nn.Parameter) or (is_buffer and not example.is_inference())
