"""Captures a model with `torch.export`, for `tg.compile`."""

import inspect
import linecache
import operator
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch._export.utils import _get_decomp_for_cia
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tensorglass.errors import CaptureError, InputError
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.frontends.pytorch.assumptions import (
    copying_conditions,
    guards_of,
    recording_questions,
    shape_environment,
    small_size_conditions,
    stated_minimums,
)
from tensorglass.frontends.pytorch.eager_graph import MUTATIONS, eager_graph_of
from tensorglass.frontends.pytorch.in_place import (
    copies_that_writes_rely_on,
    is_opaque,
    is_write,
    remove_unobserved_writes,
)
from tensorglass.frontends.pytorch.probe import Probe
from tensorglass.frontends.pytorch.recurrent import recurrent_layers_as_shapes
from tensorglass.frontends.pytorch.repairs import idle_dropout_as_alias, splits_as_views
from tensorglass.frontends.pytorch.roles import Roles
from tensorglass.frontends.pytorch.sources import annotating, is_users, operator_name, tensors_in, users_line
from tensorglass.program.pytrees import Parameters, PyTree
from tensorglass.runtime.pytorch.eager_graph import EagerGraph
from tensorglass.runtime.pytorch.tensors import from_numpy
from tensorglass.system.locks import Lock

aten = torch.ops.aten
# Export keeps its state in globals, so one thread traces at a time.
TRACING = Lock()
# These update their running statistics when they train, though their schemas don't say so.
_NORMS_WITH_STATE = ("aten.batch_norm", "aten.instance_norm", "aten.native_batch_norm", "aten._batch_norm_impl_index")
# These may return their argument's memory, though their schemas don't say so.
_GIVE_VIEWS = (aten.type_as.default, aten.meshgrid.default, aten.meshgrid.indexing)


@dataclass(frozen=True)
class TracedModel:
    """`module` is functional. Its arguments are the tensors of `parameters`, in order."""

    module: fx.GraphModule
    roles: Roles
    parameters: Parameters
    result: PyTree
    replay: EagerGraph


@tracing.span(Kind.COMPILE, "trace with torch.export")
def capture(model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any) -> TracedModel:
    with TRACING.held, recurrent_layers_as_shapes(), idle_dropout_as_alias(), _forgetting_generated_source():
        if isinstance(model, ExportedProgram):
            if dynamic_shapes is not None:
                raise CaptureError(
                    "An ExportedProgram's shapes are already decided. Give dynamic_shapes to torch.export."
                )
            names = getattr(model.module_call_graph[0].signature, "forward_arg_names", None)
            return _describe(model, _functionalized(model, model), None, names, None)
        if not callable(model):
            raise CaptureError(
                "The model should be an nn.Module, a function, an ExportedProgram or an ONNX model's path, "
                f"not a {type(model).__name__}."
            )
        return _trace(getattr(model, "_orig_mod", model), *_examples(args, kwargs), dynamic_shapes)


@contextmanager
def _forgetting_generated_source() -> Iterator[None]:
    """FX keeps the text of every graph for ever, for tracebacks. That is megabytes for each large model."""
    sources = fx.graph_module._loader.eval_cache
    before = len(sources)
    yield
    for key in list(sources)[before:]:
        del sources[key]
        linecache.cache.pop(key, None)


def _trace(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> TracedModel:
    names = _positional_names(model.forward if isinstance(model, nn.Module) else model, args, kwargs)
    module = model if isinstance(model, nn.Module) else _as_module(model, len(args))
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            _flattening_results(module) as results,
            annotating(module),
            recording_questions() as asked,
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", ".*self.*_flat_weights")  # Every recurrent layer does this, harmlessly.
            program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except CaptureError:
        raise
    except Exception as error:
        raise _explain(error, model) from error
    copies = copies_that_writes_rely_on(program.graph_module)
    # The fake of a plain tensor attribute shares no storage with its views, so a write to it would seem unobserved.
    if not any(spec.kind is InputKind.CONSTANT_TENSOR for spec in program.graph_signature.input_specs):
        remove_unobserved_writes(program.graph_module)
    functional = _functionalized(model, program)
    captured = _describe(program, functional, results[-1] if results else None, names, dynamic_shapes)
    roles, fakes = captured.roles, [node.meta["val"] for node in _user_inputs(program)]
    probe = Probe(module, (args, kwargs), fakes, captured.parameters, roles, captured.replay)
    if shape_environment(fakes) is not None:
        always_copying = replace(probe, replay=eager_graph_of(functional, functional, roles))
        conditions = small_size_conditions(asked, fakes, probe.agrees_at)
        conditions |= copying_conditions(copies, fakes, always_copying.agrees_at)
        roles = replace(roles, assumed={**roles.assumed, **conditions})
    if any(node in roles.updates for node in roles.arguments):
        roles = replace(roles, row_major=probe.inputs_whose_strides_matter())
    return replace(captured, roles=roles)


@contextmanager
def _flattening_results(module: nn.Module) -> Iterator[list[PyTree]]:
    """Export knows only registered containers. Given just the tensors, it needs to know none."""
    results: list[PyTree] = []
    before: list[Any] = []

    def start(module: nn.Module, args: Any, kwargs: Any) -> None:
        before[:] = [_contents((args, kwargs)), _storages(module, args, kwargs)]

    def finish(module: nn.Module, args: Any, kwargs: Any, result: Any) -> tuple[Any, ...]:
        (old_items, old_structure), (items, structure) = before[0], _contents((args, kwargs))
        if structure != old_structure or any(map(operator.is_not, items, old_items)):
            raise CaptureError(
                "The model changes a list or a dict that it is given, which an engine can't do for its caller. "
                "Return the new one, or use torch.compile(model, backend='tensorglass')."
            )
        if any(x.untyped_storage() is not storage for x, storage in before[1]):
            raise CaptureError(
                "The model assigns to a tensor's .data, which tracing can't see. Write to it with .copy_() instead."
            )
        found: list[Any] = []
        results.append(PyTree.of(result, _is_traced, found))
        return tuple(found)

    with (
        module.register_forward_pre_hook(start, with_kwargs=True),
        module.register_forward_hook(finish, with_kwargs=True),
    ):
        yield results


def _storages(module: nn.Module, *arguments: Any) -> list[tuple[Tensor, Any]]:
    tensors = (*module.parameters(), *module.buffers(), *tensors_in(arguments))
    return [(x, x.untyped_storage()) for x in tensors if x.layout is torch.strided]


def _contents(value: Any) -> tuple[list[Any], Any]:
    return pytree.tree_flatten(value, is_leaf=lambda x: not isinstance(x, list | tuple | dict))


def _is_traced(x: Any) -> bool:
    return isinstance(x, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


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
        if not (x.is_cpu or x.is_cuda):
            name = ("args", "kwargs")[path[0].idx] + pytree.keystr(path[1:]) if hasattr(path[0], "idx") else path
            raise InputError(
                f"The example {name} should be on the CPU or a GPU, but is on {x.device}. Move it with .cpu()."
            )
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


def _as_module(function: Callable[..., Any], count: int) -> nn.Module:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # Export reads the signature to match dynamic_shapes with the arguments.
    try:
        signature = inspect.signature(function)
    except ValueError:
        positional = [inspect.Parameter(f"arg{n}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in range(count)]
        signature = inspect.Signature([*positional, inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)])
    vars(forward)["__signature__"] = signature
    module = nn.Module()
    module.forward = forward
    return module


def _explain(error: Exception, model: Any) -> CaptureError:
    file, line = users_line("".join(traceback.format_tb(error.__traceback__)))
    code = getattr(inspect.unwrap(getattr(model, "forward", model)), "__code__", None)
    if code is not None and not is_users(file):  # Export found fault with the graph after the model had returned.
        file, line = code.co_filename, code.co_firstlineno
    cause = "\n".join(str(error).strip().split("\n\n")[0].splitlines()[:8])
    advice = "Narrow the range, or use Dim.AUTO, which serves all the sizes that it can.\n" * (
        "Constraints violated" in cause
    )
    return CaptureError(
        f"The model can't be traced as one graph, at {file}:{line}.\n{type(error).__name__}: {cause}\n{advice}"
        "If it runs in PyTorch on this example, use torch.compile(model, backend='tensorglass'), "
        "which handles graph breaks."
    )


def _updates_statistics(node: fx.Node) -> bool:
    return operator_name(node.target) in _NORMS_WITH_STATE and node.args[3] is not None and bool(node.args[5])


def _splitting_hidden_writes(program: ExportedProgram) -> dict[Any, Any]:
    """Left whole, instance norm would hide its update from functionalization, and the others that they give a view."""
    hiding = (
        node.target
        for node in program.graph.nodes
        if (node.target is aten.instance_norm.default and _updates_statistics(node))
        or (node.target is aten.einsum.default and len(node.args[1]) == 1)
        or node.target in _GIVE_VIEWS
    )
    return {target: _get_decomp_for_cia(target) for target in hiding}


def _is_functional(program: ExportedProgram) -> bool:
    return not any(is_opaque(node) or is_write(node) or _updates_statistics(node) for node in program.graph.nodes)


def _user_inputs(program: ExportedProgram) -> list[fx.Node]:
    pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    return [node for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def _functionalized(model: Any, traced: ExportedProgram) -> ExportedProgram:
    """This traces again, so only models that need it pay for it."""
    if _is_functional(traced):
        return traced
    try:
        with torch.no_grad(), splits_as_views(traced.graph_module), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            program: ExportedProgram = traced.run_decompositions(_splitting_hidden_writes(traced))
    except Exception as error:
        raise _explain(error, model) from error
    for before, after in zip(_user_inputs(traced), _user_inputs(program), strict=True):
        after.meta["custom"] = before.meta.get("custom", {})  # A module may return an input as it is.
    return program


def _describe(
    traced: ExportedProgram,
    program: ExportedProgram,
    result: PyTree | None,
    positional: Sequence[str] | None,
    dynamic_shapes: Any,
) -> TracedModel:
    """`program` is the functional form of `traced`."""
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
        {k: PyTree.of(v, lambda x: isinstance(x, fx.Node), arguments) for k, v in by_name.items()}, tuple(names)
    )

    labels = dict(zip(arguments, parameters.paths(), strict=True))
    weights = _weights(program, placeholders, labels)
    by_target = {spec.target or node.name: node for node, spec in placeholders.items()}
    outputs, updates = [], {}
    for value, spec in zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True):
        if spec.kind in MUTATIONS:
            updates[by_target[spec.target]] = value
        elif spec.kind is OutputKind.USER_OUTPUT:
            outputs.append(value)
    if result is None:
        leaves = [x.meta["val"] if isinstance(x, fx.Node) else x for x in outputs]
        result = PyTree.of(pytree.tree_unflatten(leaves, program.call_spec.out_spec), _is_traced, [])
        outputs = [x for x in outputs if isinstance(x, fx.Node) and _is_traced(x.meta["val"])]
    fixed = {node: node.meta.get("val") for node in placeholders if node not in labels}
    environment = shape_environment([node.meta["val"] for node in arguments])
    assumed = guards_of(environment) if environment else {}
    roles = Roles(labels, arguments, weights, fixed, updates, outputs, assumed, stated_minimums(traced, dynamic_shapes))
    return TracedModel(program.graph_module, roles, parameters, result, eager_graph_of(traced, program, roles))


def _weights(
    program: ExportedProgram, placeholders: dict[fx.Node, Any], labels: dict[fx.Node, str]
) -> dict[fx.Node, Tensor]:
    """Find the weights, and add their names to `labels`. Tied ones get the same name."""
    weights: dict[fx.Node, Tensor] = {}
    first_names: dict[Any, str] = {}
    for node, spec in placeholders.items():
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
            x = program.state_dict[spec.target] if spec.target in program.state_dict else program.constants[spec.target]
            if not (x.is_cpu or x.is_cuda):
                raise CaptureError(f"The weight '{spec.target}' is on {x.device}. Move the model with .cpu().")
            place = (x.data_ptr(), x.dtype, x.shape, x.stride()) if x.layout is torch.strided else id(x)
            weights[node], labels[node] = x, first_names.setdefault(place, spec.target)
    return weights
