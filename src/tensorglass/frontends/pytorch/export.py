"""Captures a model with `torch.export`, for `tg.compile`."""

import functools
import inspect
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tensorglass.errors import CaptureError, InputError
from tensorglass.frontends.pytorch.importer import Roles
from tensorglass.frontends.pytorch.sources import annotating, operator_name, users_line
from tensorglass.frontends.pytorch.tensors import from_numpy
from tensorglass.program.nests import Nest, Parameters

_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION)
# These update their running statistics when they train, though their schemas don't say so.
_NORMS_WITH_STATE = ("aten.batch_norm", "aten.instance_norm", "aten.native_batch_norm", "aten._batch_norm_impl_index")


@dataclass(frozen=True)
class Capture:
    """`module` is functional. Its arguments are the tensors of `parameters`, in order."""

    module: fx.GraphModule
    roles: Roles
    parameters: Parameters
    result: Nest
    replay: "Replay"


def capture(model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any) -> Capture:
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise CaptureError("An ExportedProgram's shapes are already decided. Give dynamic_shapes to torch.export.")
        return _describe(model, None, getattr(model.module_call_graph[0].signature, "forward_arg_names", None))
    if not callable(model):
        raise CaptureError(
            f"The model should be an nn.Module, a function or an ExportedProgram, not a {type(model).__name__}."
        )
    model = getattr(model, "_orig_mod", model)
    args, kwargs = _examples(args, kwargs)
    forward = model.forward if isinstance(model, nn.Module) else model
    names = _positional_names(forward, args, kwargs)
    module = model if isinstance(model, nn.Module) else _as_module(model)
    results: list[Nest] = []

    def flatten_result(module: nn.Module, args: Any, result: Any) -> tuple[Any, ...]:
        """Export knows only registered containers. Given just the tensors, it needs to know none."""
        found: list[Any] = []
        results.append(Nest.of(result, _is_traced, found))
        return tuple(found)

    hook = module.register_forward_hook(flatten_result)
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            annotating(module, _tensors_in),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore", FutureWarning)
            program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:
        raise _explain(error) from error
    finally:
        hook.remove()
    return _describe(program, results[-1], names)


def _is_traced(x: Any) -> bool:
    return isinstance(x, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def _tensors_in(value: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(value) if isinstance(x, Tensor)]


def _examples(args: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Fresh, row-major copies, so that tracing assumes nothing of their strides or of which share memory."""
    args = (args,) if isinstance(args, Tensor | np.ndarray) else () if args is None else args
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        wrong = args if isinstance(kwargs, Mapping | None) else kwargs
        raise InputError(
            f"The example should be a tuple of arguments and a dict of keyword arguments, not a {type(wrong).__name__}."
        )

    def fresh(path: Any, x: Any) -> Any:
        if isinstance(x, Mapping):  # One that PyTorch doesn't know, such as a tokenizer's result.
            return pytree.tree_map_with_path(fresh, dict(x))
        x = from_numpy(x.astype(x.dtype.newbyteorder("="))) if isinstance(x, np.ndarray) else x
        if not isinstance(x, Tensor):
            return x
        if not x.is_cpu:
            name = ("args", "kwargs")[path[0].idx] + pytree.keystr(path[1:]) if hasattr(path[0], "idx") else path
            raise InputError(f"The example {name} should be on the CPU, but is on {x.device}. Move it with .cpu().")
        return x.detach().clone(memory_format=torch.contiguous_format) if x.layout is torch.strided else x

    with torch.inference_mode(False):
        copies: tuple[tuple[Any, ...], dict[str, Any]] = pytree.tree_map_with_path(
            fresh, (tuple(args), dict(kwargs or {}))
        )
    return copies


def _positional_names(forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    try:
        signature = inspect.signature(forward)
    except ValueError:  # A built-in function.
        return []
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise InputError(f"The example does not fit the model's parameters ({names}): {error}.") from None
    return [p.name for p in signature.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _as_module(function: Callable[..., Any]) -> nn.Module:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    module = nn.Module()
    # Export reads the signature to match dynamic_shapes with the arguments.
    module.forward = (
        functools.wraps(function)(forward)
        if inspect.isroutine(function) and not inspect.isbuiltin(function)
        else forward
    )
    return module


def _explain(error: Exception) -> CaptureError:
    file, line = users_line("".join(traceback.format_tb(error.__traceback__)))
    cause = "\n".join(str(error).strip().split("\n\n")[0].splitlines()[:8])
    return CaptureError(
        f"The model can't be traced as one graph, at {file}:{line}.\n{type(error).__name__}: {cause}\n"
        "If it runs in PyTorch on this example, use torch.compile(model, backend='tensorglass'), "
        "which handles graph breaks."
    )


def _is_functional(program: ExportedProgram) -> bool:
    for node in program.graph.nodes:
        target = node.target
        if isinstance(target, torch._ops.HigherOrderOperator):
            return False
        if isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable:
            return False
        if operator_name(target) in _NORMS_WITH_STATE and node.args[3] is not None and node.args[5]:
            return False
    return True


def _user_inputs(program: ExportedProgram) -> list[fx.Node]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def _describe(traced: ExportedProgram, result: Nest | None, positional: Sequence[str] | None) -> Capture:
    program = traced
    if not _is_functional(traced):  # This traces again, so only models that need it pay for it.
        try:
            with torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)
                program = traced.run_decompositions({})
        except Exception as error:
            raise _explain(error) from error
        for before, after in zip(_user_inputs(traced), _user_inputs(program), strict=True):
            after.meta["custom"] = before.meta.get("custom", {})  # A module may return an input as it is.
    placeholders = dict(
        zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    )
    given = _user_inputs(program)
    args, kwargs = pytree.tree_unflatten(
        [n if _is_traced(n.meta["val"]) else n.meta["val"] for n in given], program.call_spec.in_spec
    )
    names = [*(positional or ())]
    names += [f"args[{n}]" for n in range(len(names), len(args))]
    arguments: list[fx.Node] = []
    by_name = dict(zip(names, args, strict=False)) | kwargs
    parameters = Parameters(
        {k: Nest.of(v, lambda x: isinstance(x, fx.Node), arguments) for k, v in by_name.items()}, tuple(names)
    )

    labels = dict(zip(arguments, parameters.paths(), strict=True))
    weights = _weights(program, placeholders, labels)
    by_target = {spec.target or node.name: node for node, spec in placeholders.items()}
    outputs, updates = [], {}
    for value, spec in zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True):
        if spec.kind in _MUTATIONS:
            updates[by_target[spec.target]] = value
        elif spec.kind is OutputKind.USER_OUTPUT:
            outputs.append(value)
    if result is None:
        leaves = [x.meta["val"] if isinstance(x, fx.Node) else x for x in outputs]
        result = Nest.of(pytree.tree_unflatten(leaves, program.call_spec.out_spec), _is_traced, [])
        outputs = [x for x in outputs if isinstance(x, fx.Node) and _is_traced(x.meta["val"])]
    fixed = {node: node.meta.get("val") for node in placeholders if node not in labels}
    roles = Roles(labels, arguments, weights, fixed, updates, outputs)
    return Capture(program.graph_module, roles, parameters, result, Replay(traced, program, roles))


def _weights(
    program: ExportedProgram, placeholders: dict[fx.Node, Any], labels: dict[fx.Node, str]
) -> dict[fx.Node, Tensor]:
    """Find the weights, and add their names to `labels`. Tied ones get the same name."""
    weights: dict[fx.Node, Tensor] = {}
    first_names: dict[Any, str] = {}
    for node, spec in placeholders.items():
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
            x = program.state_dict[spec.target] if spec.target in program.state_dict else program.constants[spec.target]
            if not x.is_cpu:
                raise CaptureError(f"The weight '{spec.target}' is on {x.device}. Move the model with .cpu().")
            place = (x.data_ptr(), x.dtype, x.shape, x.stride()) if x.layout is torch.strided else id(x)
            weights[node], labels[node] = x, first_names.setdefault(place, spec.target)
    return weights


class Replay:
    """Runs the traced graph in PyTorch. It keeps no weight: the engine hands its own copies back."""

    def __init__(self, traced: ExportedProgram, functional: ExportedProgram, roles: Roles) -> None:
        self._module, signature = traced.graph_module, traced.graph_signature
        twins = dict(
            zip(
                map(_identify, functional.graph_signature.input_specs),
                functional.graph.find_nodes(op="placeholder"),
                strict=True,
            )
        )
        # For each placeholder: an argument's number, a weight's name, or a value that never changes.
        self._inputs: list[tuple[int | None, str | None, Any]] = []
        for spec in signature.input_specs:
            node = twins.get(_identify(spec))
            number = roles.arguments.index(node) if node in roles.arguments else None
            self._inputs.append((number, roles.names.get(node), roles.fixed.get(node)))  # type: ignore[arg-type]
        targets = [spec.target or spec.arg.name for spec in signature.input_specs]
        self._updates = {
            n: targets.index(s.target) for n, s in enumerate(signature.output_specs) if s.kind in _MUTATIONS
        }
        results = traced.graph.output_node().args[0]
        self._outputs = [
            n
            for n, s in enumerate(signature.output_specs)
            if s.kind is OutputKind.USER_OUTPUT and isinstance(results[n], fx.Node)
        ]

    def __call__(self, arguments: Sequence[Any], weights: Mapping[str, Tensor]) -> list[Any]:
        inputs = [arguments[n] if n is not None else weights.get(name or "", fixed) for n, name, fixed in self._inputs]
        results = self._module(*inputs)
        for result, target in self._updates.items():
            inputs[target].copy_(results[result])
        return [results[n] for n in self._outputs]


def _identify(spec: Any) -> Any:
    return spec.target or spec.arg.name
