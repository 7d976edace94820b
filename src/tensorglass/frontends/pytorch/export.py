"""Captures a model as a functional ATen graph with `torch.export`, for `tg.compile`."""

import linecache
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from tensorglass.errors import CaptureError
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.frontends.pytorch.assumptions import (
    Guards,
    copy_guards,
    recording_size_tests,
    shape_environment,
    small_size_guards,
    stated_minimums,
)
from tensorglass.frontends.pytorch.capture_errors import capture_error
from tensorglass.frontends.pytorch.eager_graph import eager_graph_of
from tensorglass.frontends.pytorch.examples import as_module, copy_examples, positional_names
from tensorglass.frontends.pytorch.functionalization import functionalize_program
from tensorglass.frontends.pytorch.graph_signature import read_outputs, read_parameters, read_roles, user_inputs
from tensorglass.frontends.pytorch.in_place import copies_that_writes_rely_on, remove_unobserved_writes
from tensorglass.frontends.pytorch.probe import EagerProbe
from tensorglass.frontends.pytorch.recurrent import recurrent_layers_as_shapes
from tensorglass.frontends.pytorch.result_hooks import flattening_results
from tensorglass.frontends.pytorch.roles import Roles
from tensorglass.frontends.pytorch.sources import annotating
from tensorglass.frontends.pytorch.workarounds import inactive_dropout_as_alias
from tensorglass.program.pytrees import Parameters, PyTree
from tensorglass.runtime.pytorch.eager_graph import EagerGraph
from tensorglass.system.locks import Lock

# Export keeps its state in globals, so one thread traces at a time.
TRACING = Lock()


@dataclass(frozen=True)
class TracedModel:
    """A model as a functional ATen graph, with the structure of its arguments and its result."""

    # The graph. Its arguments are the tensors of `parameters`, in order.
    module: fx.GraphModule
    roles: Roles
    parameters: Parameters
    result: PyTree
    # The graph as first traced, which PyTorch can run in the engine's place.
    eager_graph: EagerGraph


@tracing.span(Kind.COMPILE, "trace with torch.export")
def capture(model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any) -> TracedModel:
    """Trace a module or a function on example arguments. An `ExportedProgram` is only functionalized."""
    with TRACING.held, recurrent_layers_as_shapes(), inactive_dropout_as_alias(), _discarding_generated_source():
        if isinstance(model, ExportedProgram):
            if dynamic_shapes is not None:
                raise CaptureError(
                    "An ExportedProgram's shapes are already decided. Give dynamic_shapes to torch.export."
                )
            names = getattr(model.module_call_graph[0].signature, "forward_arg_names", None)
            functional = functionalize_program(model, model)
            return _traced_model(model, functional, result=None, positional=names, dynamic_shapes=None)
        if not callable(model):
            raise CaptureError(
                "The model should be an nn.Module, a function, an ExportedProgram or an ONNX model's path, "
                f"not a {type(model).__name__}."
            )
        uncompiled = getattr(model, "_orig_mod", model)  # What `torch.compile` wrapped, if it did.
        example_args, example_kwargs = copy_examples(args, kwargs)
        return _trace(uncompiled, example_args, example_kwargs, dynamic_shapes)


@contextmanager
def _discarding_generated_source() -> Iterator[None]:
    """On exit, free the Python source that FX generated inside the block.

    FX keeps the text of every graph for ever, for tracebacks. That is megabytes for each large model.
    """
    sources = fx.graph_module._loader.eval_cache
    count_before = len(sources)
    yield
    for key in list(sources)[count_before:]:
        del sources[key]
        linecache.cache.pop(key, None)


def _trace(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> TracedModel:
    """Export and functionalize the model, then run it eagerly to find the sizes and strides that the trace misses."""
    names = positional_names(model.forward if isinstance(model, nn.Module) else model, args, kwargs)
    module = model if isinstance(model, nn.Module) else as_module(model, len(args))
    program, result, size_tests = _export(model, module, args, kwargs, dynamic_shapes)

    copies = copies_that_writes_rely_on(program.graph_module)
    # The fake of a plain tensor attribute shares no storage with its views, so a write to it would seem unobserved.
    if not any(spec.kind is InputKind.CONSTANT_TENSOR for spec in program.graph_signature.input_specs):
        remove_unobserved_writes(program.graph_module)
    functional = functionalize_program(model, program)
    traced = _traced_model(program, functional, result, names, dynamic_shapes)

    roles = traced.roles
    fakes = [node.meta["val"] for node in user_inputs(program)]
    probe = EagerProbe(
        module=module,
        examples=(args, kwargs),
        fakes=fakes,
        parameters=traced.parameters,
        roles=roles,
        eager_graph=traced.eager_graph,
    )
    if shape_environment(fakes) is not None:
        # In the functional graph, a call that copied while tracing behaves as a copy at every size.
        functional_probe = replace(probe, eager_graph=eager_graph_of(functional, functional, roles))
        guards = small_size_guards(size_tests, fakes, probe.agrees_at)
        guards |= copy_guards(copies, fakes, functional_probe.agrees_at)
        roles = replace(roles, guards={**roles.guards, **guards})
    if any(node in roles.updates for node in roles.arguments):
        roles = replace(roles, row_major=probe.inputs_whose_strides_matter())
    return replace(traced, roles=roles)


def _export(
    model: Any, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> tuple[ExportedProgram, PyTree | None, Guards]:
    """Run `torch.export` on `module`, which is `model` or wraps it.

    Returns the program, the pytree of the model's result, and the tests of sizes that the model's own code made.
    """
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            flattening_results(module) as results,
            annotating(module),
            recording_size_tests() as size_tests,
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", ".*self.*_flat_weights")  # Every recurrent layer does this, harmlessly.
            program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except CaptureError:
        raise
    except Exception as error:
        raise capture_error(error, model) from error
    result = results[-1] if results else None
    return program, result, size_tests


def _traced_model(
    original: ExportedProgram,
    functional: ExportedProgram,
    result: PyTree | None,
    positional: Sequence[str] | None,
    dynamic_shapes: Any,
) -> TracedModel:
    """Build the `TracedModel` for an exported program and its functionalized form.

    `result` is the pytree of the model's result, or None to use the one that export recorded.
    """
    parameters, arguments = read_parameters(functional, positional or ())
    result, outputs = read_outputs(functional, result)
    roles = read_roles(functional, parameters, arguments, outputs)
    roles = replace(roles, minimums=stated_minimums(original, dynamic_shapes))
    return TracedModel(
        module=functional.graph_module,
        roles=roles,
        parameters=parameters,
        result=result,
        eager_graph=eager_graph_of(original, functional, roles),
    )
