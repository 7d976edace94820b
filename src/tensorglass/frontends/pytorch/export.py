"""Captures a model as a functional ATen graph with `torch.export`, for `tg.compile`."""

import linecache
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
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
from tensorglass.frontends.pytorch.examples import (
    as_module,
    copy_examples,
    hiding_constants,
    named_constants,
    positional_names,
)
from tensorglass.frontends.pytorch.export_patches import (
    generating_python_lazily,
    ignoring_buffer_assignments,
    reusing_result_types,
    skipping_needless_steps,
    sparing_other_threads,
    sparing_real_tensors,
    tracking_tensors_quickly,
)
from tensorglass.frontends.pytorch.functionalization import functionalize_program
from tensorglass.frontends.pytorch.graph_signature import read_outputs, read_parameters, read_roles, user_inputs
from tensorglass.frontends.pytorch.in_place import copies_that_writes_rely_on, remove_unobserved_writes
from tensorglass.frontends.pytorch.probe import EagerProbe
from tensorglass.frontends.pytorch.recurrent import RecurrentCasts, recurrent_layers_as_shapes
from tensorglass.frontends.pytorch.result_hooks import flattening_results
from tensorglass.frontends.pytorch.roles import Roles
from tensorglass.frontends.pytorch.sandbox import Sandbox
from tensorglass.frontends.pytorch.sources import annotating
from tensorglass.frontends.pytorch.state import (
    Change,
    StateSlot,
    carrying,
    find_state,
    is_read,
    keeps_type,
    recording_changes,
    unsupported_state,
)
from tensorglass.frontends.pytorch.stray_writes import without_stray_writes
from tensorglass.frontends.pytorch.streaming import agreeing_calls, run_stream
from tensorglass.frontends.pytorch.workarounds import (
    attention_as_on_the_cpu,
    inactive_dropout_as_alias,
    margin_loss_as_in_eager,
)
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
    with (
        TRACING.held,
        sparing_other_threads(),
        sparing_real_tensors(),
        tracking_tensors_quickly(),
        recurrent_layers_as_shapes(),
        inactive_dropout_as_alias(),
        margin_loss_as_in_eager(),
        attention_as_on_the_cpu((args, kwargs)),
        _discarding_generated_source(),
    ):
        if isinstance(model, ExportedProgram):
            if dynamic_shapes is not None:
                raise CaptureError(
                    "An ExportedProgram's shapes are already decided. Give dynamic_shapes to torch.export."
                )
            names = getattr(model.module_call_graph[0].signature, "forward_arg_names", None)
            program = without_stray_writes(model)
            return _traced_model(_Export(program), functionalize_program(model, program), names, dynamic_shapes=None)
        if not callable(model):
            raise CaptureError(
                "The model should be an nn.Module, a function, an ExportedProgram or an ONNX model's path, "
                f"not a {type(model).__name__}."
            )
        uncompiled = getattr(model, "_orig_mod", model)  # What `torch.compile` wrapped, if it did.
        examples = copy_examples(args, kwargs)
        sandbox = Sandbox(uncompiled)
        try:
            return _ModelTracer(sandbox, examples, dynamic_shapes).run()
        except CaptureError:
            if not (sandbox.has_aliases or sandbox.reached_original):
                raise
        # The model's code also reaches it by another name, such as a global, and may not work on a replica.
        return _ModelTracer(Sandbox(uncompiled, in_place=True), examples, dynamic_shapes).run()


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


@dataclass(frozen=True)
class _Export:
    """What one run of `torch.export` gave, and what was seen of the model meanwhile."""

    program: ExportedProgram
    # The pytree of the model's result, or None to use the one that export recorded.
    result: PyTree | None = None
    # The tests of sizes that the model's own code made.
    size_tests: Guards = field(default_factory=dict)
    changes: Sequence[Change] = ()
    # The user's name for each buffer that was added to carry state.
    state_names: Mapping[str, str] = field(default_factory=dict)
    # The example's leaves that export was not shown, by position.
    constants: Mapping[int, Any] = field(default_factory=dict)


class _ModelTracer:
    """Traces a model on one example, and again if the first trace shows state that is not yet in buffers."""

    def __init__(self, sandbox: Sandbox, examples: tuple[Any, Any], dynamic_shapes: Any) -> None:
        self.sandbox = sandbox
        self.examples = examples
        self.dynamic_shapes = dynamic_shapes
        model = sandbox.model
        self.positional = positional_names(model.forward if isinstance(model, nn.Module) else model, *examples)

    def run(self) -> TracedModel:
        """Trace until all state is in buffers. If the model changes anything, check the graph over several calls."""
        slots: list[StateSlot] = []
        first = exported = self._export(slots)
        # Two slots that start with one tensor may seem unchanged until one of them has its own.
        while found := find_state(self.sandbox, exported.program, exported.changes, slots):
            slots += found
            exported = self._export(slots)
        traced, probe = self._finish(exported, slots)
        # A tensor that is replaced by its like without being read, as by `weight_norm`, is only a record of the call.
        if not slots and all(map(keeps_type, first.changes)):
            return traced

        stream = run_stream(probe)
        agreeing = agreeing_calls(probe, stream)
        # If even the first call differs, the cause is another, unless tracing has left a global counter moved on.
        is_inconclusive = agreeing == 0 and all(change.is_private for change in first.changes)
        if agreeing == len(stream.results) or is_inconclusive:
            return traced
        if stream.late_state:
            slots = [*slots, *stream.late_state]
            traced, probe = self._finish(self._export(slots), slots)
            if agreeing_calls(probe, stream) == len(stream.results):
                return traced
        carried = {slot.path for slot in slots if slot not in stream.late_state}
        forgotten = [path for path in stream.changed if path not in carried]
        raise unsupported_state(map(self.sandbox.name, forgotten or carried))

    def _export(self, slots: Sequence[StateSlot]) -> _Export:
        """Run `torch.export`, with a buffer for each tensor in `slots`."""
        sandbox = self.sandbox
        try:
            with sandbox.tracing():
                exported = self._export_in_sandbox(slots)
        except CaptureError:
            raise
        except Exception as error:
            raise capture_error(error, sandbox.model) from error
        program = exported.program
        reads_original = sandbox.has_aliases and any(is_read(program, self._initial(slot)) for slot in slots)
        if sandbox.reached_original or reads_original:
            raise CaptureError("The model reaches its own attributes by a way that tracing can't follow.")
        return exported

    def _initial(self, slot: StateSlot) -> Any:
        """Return what the model itself holds in a slot, if anything."""
        with suppress(KeyError):
            return self.sandbox.read(slot.path)
        return None

    def _export_in_sandbox(self, slots: Sequence[StateSlot]) -> _Export:
        model = self.sandbox.model
        module = model if isinstance(model, nn.Module) else as_module(model, len(self.examples[0]))
        # Export interprets a graph module, and so runs none of our hooks on it.
        runs_hooks = not isinstance(module, fx.GraphModule)
        constants = named_constants(self.examples) if runs_hooks else {}
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            RecurrentCasts(),
            flattening_results(module) as results,
            annotating(module),
            recording_changes(module, self.sandbox) as changes,
            carrying(module, self.sandbox, slots if runs_hooks else ()) as state_names,
            ignoring_buffer_assignments(module) if runs_hooks else nullcontext(),
            hiding_constants(module, self.examples, constants) as (args, kwargs),
            recording_size_tests() as size_tests,
            reusing_result_types(),
            skipping_needless_steps(),
            generating_python_lazily(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
            program = torch.export.export(module, args, kwargs, dynamic_shapes=self.dynamic_shapes, strict=False)
        return _Export(
            program=program,
            result=results[-1] if results else None,
            size_tests=size_tests,
            changes=changes,
            state_names=state_names,
            constants=constants,
        )

    def _finish(self, exported: _Export, slots: Sequence[StateSlot]) -> tuple[TracedModel, EagerProbe]:
        """Functionalize the program, then run the model eagerly to find the sizes and strides that the trace misses."""
        program = exported.program
        copies = copies_that_writes_rely_on(program.graph_module)
        # The fake of a plain tensor attribute shares no storage with its views, so a write to it would seem unobserved.
        if not any(spec.kind is InputKind.CONSTANT_TENSOR for spec in program.graph_signature.input_specs):
            remove_unobserved_writes(program.graph_module)
        functional = functionalize_program(self.sandbox.model, program)
        traced = _traced_model(exported, functional, self.positional, self.dynamic_shapes)

        roles = traced.roles
        fakes = [node.meta["val"] for node in user_inputs(program)]
        probe = EagerProbe(
            sandbox=self.sandbox,
            slots=slots,
            examples=self.examples,
            fakes=fakes,
            parameters=traced.parameters,
            roles=roles,
            eager_graph=traced.eager_graph,
        )
        if shape_environment(fakes) is not None:
            # In the functional graph, a call that copied while tracing behaves as a copy at every size.
            functional_probe = replace(probe, eager_graph=eager_graph_of(functional, functional, roles))
            guards = small_size_guards(exported.size_tests, fakes, probe.agrees_at)
            guards |= copy_guards(copies, fakes, functional_probe.agrees_at)
            roles = replace(roles, guards={**roles.guards, **guards})
        if any(node in roles.updates for node in roles.arguments):
            roles = replace(roles, row_major=probe.inputs_whose_strides_matter())
        return replace(traced, roles=roles), probe


def _traced_model(
    exported: _Export, functional: ExportedProgram, positional: Sequence[str] | None, dynamic_shapes: Any
) -> TracedModel:
    """Build the `TracedModel` for an exported program and its functionalized form."""
    parameters, arguments = read_parameters(functional, positional or (), exported.constants)
    result, outputs = read_outputs(functional, exported.result)
    roles = read_roles(functional, parameters, arguments, outputs)
    names = _renamed(roles.names, exported.state_names)
    roles = replace(roles, names=names, minimums=stated_minimums(exported.program, dynamic_shapes))
    return TracedModel(
        module=functional.graph_module,
        roles=roles,
        parameters=parameters,
        result=result,
        eager_graph=eager_graph_of(exported.program, functional, roles),
    )


def _renamed(names: Mapping[fx.Node, str], new_names: Mapping[str, str]) -> dict[fx.Node, str]:
    """Replace the names that `new_names` lists, where the new one is still free."""
    renamed = dict(names)
    for node, name in names.items():
        if name in new_names and new_names[name] not in renamed.values():
            renamed[node] = new_names[name]
    return renamed
