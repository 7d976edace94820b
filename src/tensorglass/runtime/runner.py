"""Binds a call's arguments: checks the caller's tensors, allocates the outputs, and has a backend launch the program.

Checking is done once for each combination of dtypes and shapes. After that a call is a lookup and a launch.
"""

import abc
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tensorglass.errors import InputError, OutOfMemory
from tensorglass.ir.sizes import Symbol
from tensorglass.memory.views import view
from tensorglass.program.program import Program, Storage
from tensorglass.program.signature import Argument, Signature
from tensorglass.runtime.host import Host
from tensorglass.runtime.layout import Layout
from tensorglass.runtime.lending import (
    AddressRange,
    CallerMemory,
    OutputSpec,
    check_apart,
    check_output,
    holding,
    outline,
    outline_of,
    place_arena,
)
from tensorglass.runtime.stepping import Observer
from tensorglass.runtime.tensors import TensorAdapter, check_foreign
from tensorglass.system.signals import deferring_signals

# A plan is a table of some tens of kilobytes, and takes about a millisecond to make again. Each has two keys.
MAX_PLAN_KEYS = 128

BackendLayout = TypeVar("BackendLayout", bound=Layout)


class NeedsHost(Exception):
    """The arguments are valid, but lie in memory in a way that the program was not traced for. The message says how."""


@dataclass(frozen=True)
class CallPlan(Generic[BackendLayout]):
    """What all calls with the same shapes share. The lists have an item for each output that kernels write."""

    layout: BackendLayout
    outputs: list[OutputSpec]
    allocators: list[Callable[[], Any]]

    def allocate_outputs(self, tensors: TensorAdapter) -> list[Any]:
        """Make an unset tensor for each output, or raise `OutOfMemory`."""
        outputs = []
        try:
            for allocate in self.allocators:  # A comprehension would cost every call one more frame.
                outputs.append(allocate())
        except tensors.allocation_errors as error:
            raise _refused_output(self.outputs[len(outputs)]) from error
        return outputs


class Runner(abc.ABC, Generic[BackendLayout]):
    """Calls one program on users' arguments. Each backend has a subclass, which lays it out and launches it."""

    def __init__(
        self, model: str, program: Program, signature: Signature, host: Host | None, memory_limit: int | None
    ) -> None:
        self.model = model
        self.program = program
        self.signature = signature
        self.host = host
        self._memory_limit = memory_limit
        self._is_kernel_output = [program.buffers[n].storage is Storage.OUTPUT for n in program.outputs]
        self._tensor_positions = [n for n, argument in enumerate(signature.arguments) if argument.dtype]
        self._written_positions = [self._tensor_positions[n] for n in program.mutated]
        self._takes_only_tensors = len(self._tensor_positions) == len(signature.arguments)
        # Then equal shapes are not enough: where the arguments lie, or what they hold, is checked on each call.
        self._checks_each_call = bool(self._written_positions) or any(
            argument.shows_layout or argument.pinned is not None for argument in signature.arguments
        )
        self._plans: dict[Hashable, CallPlan[BackendLayout]] = {}

    @abc.abstractmethod
    def layout(self, sizes: dict[Symbol, int], threads: int) -> BackendLayout:
        """Lay the program out for these sizes. Nothing is allocated and nothing runs."""

    @abc.abstractmethod
    def launch(
        self,
        tensors: TensorAdapter,
        arguments: Sequence[Any],
        layout: BackendLayout,
        weights: int,
        state: int,
        observers: Sequence[Observer],
        outputs: list[Any],
        arena: AddressRange | None,
    ) -> list[Any]:
        """Run the program on checked arguments, and return all its outputs.

        Args:
            weights: The address of the block of prepared weights, in the host's memory. So is `state` of its block.
            outputs: A tensor for each output that kernels write.
            arena: The addresses of the caller's arena, or None for one of the runner's own.
        """

    def __call__(
        self,
        tensors: TensorAdapter,
        given: Sequence[Any],
        weights: int,
        state: int,
        threads: int,
        lent: CallerMemory | None = None,
        observers: Sequence[Observer] = (),
    ) -> list[Any]:
        """Make one call on flat arguments, and give the flat outputs. `weights` and `state` are addresses."""
        plan = self._plans.get((threads, *map(tensors.key, given)))
        if plan is not None and lent is None and not self._checks_each_call:
            outputs = plan.allocate_outputs(tensors)
            return self.launch(tensors, given, plan.layout, weights, state, observers, outputs, None)

        arguments = given
        if plan is None or self._checks_each_call:
            arguments, plan = self.check(tensors, given, threads)
            self._check_memory(tensors, given)
        launch = functools.partial(self.launch, tensors, arguments, plan.layout, weights, state, observers)
        # Kernels write to a copy of an input that they can't read in place. Ctrl-C must not come before it is returned.
        writes_to_copies = any(arguments[n] is not given[n] for n in self._written_positions)
        with deferring_signals() if writes_to_copies else contextlib.nullcontext():
            if lent is None:
                outputs = launch(plan.allocate_outputs(tensors), None)
            else:
                outputs = self._launch_in(lent, tensors, given, plan, launch)
            for n in self._written_positions:
                tensors.write_back(given[n], arguments[n])
        return outputs

    def check(
        self, tensors: TensorAdapter, given: Sequence[Any], threads: int
    ) -> tuple[list[Any], CallPlan[BackendLayout]]:
        """Give the arguments as kernels can read them, and the plan for their shapes. None is copied until all fit."""
        pairs = list(zip(self.signature.arguments, given, strict=True))
        for n, (argument, x) in enumerate(pairs):
            if argument.dtype:
                tensors.validate(x, argument.name, argument.dtype, n in self._written_positions)
            elif argument.foreign_dtype:
                check_foreign(x, argument.name, argument.foreign_dtype)
        shapes = [_shape_of(argument, x) for argument, x in pairs]
        by_shape = (tensors, threads, *shapes)
        plan = self._plans.get(by_shape) or self._plan(tensors, shapes, threads)
        arguments = [_conformed(tensors, argument, x) for argument, x in pairs]
        if by_shape not in self._plans:
            if len(self._plans) >= MAX_PLAN_KEYS:
                self._plans = dict(list(self._plans.items())[MAX_PLAN_KEYS // 2 :])
            self._plans[by_shape] = plan
        # The second key is the one that a call looks up before it checks anything.
        if None not in (key := (threads, *map(tensors.key, arguments))):
            self._plans[key] = plan
        return arguments, plan

    def sizes_for(self, shapes: Sequence[Sequence[int]]) -> dict[Symbol, int]:
        """Check a call's shapes, and work out its symbolic sizes."""
        return self.signature.sizes_for(shapes)

    def check_limit(self, layout: Layout, shapes: Sequence[Sequence[Any]]) -> None:
        """Raise `OutOfMemory` if the layout's arena is larger than `memory_limit`."""
        if self._memory_limit is not None and layout.arena_bytes > self._memory_limit:
            largest = sorted(layout.memory_map(), key=lambda entry: -entry.size)[:5]
            raise OutOfMemory(
                f"The shapes {', '.join(str(list(shape)) for shape in shapes)} need an arena of {layout.arena_bytes:,} "
                f"bytes, but memory_limit is {self._memory_limit:,}. The largest buffers are:\n"
                + "".join(f"  {entry.size:,} bytes for {entry.name}\n" for entry in largest)
                + "Use smaller inputs, or raise the limit."
            )

    def graph_bytes(self) -> int:
        """Count the memory that captured graphs hold now, besides the arena."""
        return 0

    def release(self) -> None:
        """Free the memory that is kept between calls."""
        self._plans = {}

    def inputs_among(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """Pick the arguments that kernels read, which leaves out sizes and the objects that only fallbacks use."""
        return arguments if self._takes_only_tensors else [arguments[n] for n in self._tensor_positions]

    def merge_outputs(self, written: list[Any], objects: dict[int, Any]) -> list[Any]:
        """Put the outputs that kernels wrote and those that the host made in the program's order."""
        remaining = iter(written)
        return [objects[n] if n in objects else next(remaining) for n in self.program.outputs]

    def _launch_in(
        self,
        lent: CallerMemory,
        tensors: TensorAdapter,
        given: Sequence[Any],
        plan: CallPlan[BackendLayout],
        launch: Callable[[list[Any], AddressRange | None], list[Any]],
    ) -> list[Any]:
        """Launch in the caller's arena or outputs, once it is sure that none of them overlaps another or an input."""
        may_grow = bool(self.program.late_sizes)
        start, end = (0, 0) if lent.arena is None else place_arena(lent.arena, plan.layout.arena_bytes, may_grow)
        written = {"the arena": outline(start, [end - start], [1], 1)}
        targets = list((lent.outputs or {}).items())
        direct = []  # For each kernel output: the caller's tensor, or None if its strides call for a copy.
        for (name, x), spec in zip(itertools.compress(targets, self._is_kernel_output), plan.outputs, strict=False):
            tensors.validate(x, name, spec.dtype, written=True)
            check_output(name, memory := view(x), spec.shape)
            written[f"'{name}'"] = outline_of(x)
            direct.append(x if spec.is_laid_out_as(memory) else None)
        read = {f"'{self.signature.arguments[n].name}'": outline_of(given[n]) for n in self._tensor_positions}
        check_apart(written, read)

        allocators = [own if x is None else _giving(x) for x, own in itertools.zip_longest(direct, plan.allocators)]
        outputs = CallPlan(plan.layout, plan.outputs, allocators).allocate_outputs(tensors)
        with holding((start, end)):
            results = launch(outputs, None if lent.arena is None else (start, end))
        for n, (name, x) in enumerate(targets):
            if hasattr(results[n], "dtype"):  # A size is returned as it is.
                if not self._is_kernel_output[n]:
                    check_foreign(x, name, str(results[n].dtype).rpartition(".")[2])
                    check_output(name, view(x), results[n].shape)
                tensors.write_back(x, results[n])
                results[n] = x
        return results

    def _check_memory(self, tensors: TensorAdapter, given: Sequence[Any]) -> None:
        """Refuse arguments whose aliasing, strides or values break what tracing assumed."""
        arguments = self.signature.arguments
        for n, m in itertools.product(self._written_positions, self._tensor_positions):
            if n != m and tensors.may_overlap(given[n], given[m]):
                raise NeedsHost(
                    f"the model writes to '{arguments[n].name}', which shares memory with '{arguments[m].name}'"
                )
        for argument, x in zip(arguments, given, strict=True):
            argument.check_pinned(x)
            if argument.row_major and not view(x).is_contiguous:
                raise InputError(
                    f"Input '{argument.name}' should be contiguous, since the model both writes to it and depends on "
                    "its strides. Use torch.compile(model, backend='tensorglass') for other strides."
                )
            if argument.shows_layout and not tensors.fills_storage(x):
                raise NeedsHost(f"the model reads the storage under '{argument.name}', which is not simply row-major")

    def _plan(self, tensors: TensorAdapter, shapes: Sequence[Sequence[int]], threads: int) -> CallPlan[BackendLayout]:
        layout = self.layout(self.sizes_for(shapes), threads)
        self.check_limit(layout, shapes)
        outputs = zip(self.program.outputs, self.signature.output_orders, strict=True)
        specs = [output_spec(layout, n, order) for n, order in itertools.compress(outputs, self._is_kernel_output)]
        return CallPlan(layout, specs, [tensors.allocator(x.shape, x.strides, x.dtype) for x in specs])


def _giving(x: Any) -> Callable[[], Any]:
    return lambda: x


def _refused_output(spec: OutputSpec) -> OutOfMemory:
    size = math.prod(spec.shape) * spec.dtype.size
    return OutOfMemory(
        f"The system refused {size:,} bytes for an output of shape {list(spec.shape)}. Use smaller inputs."
    )


def _conformed(tensors: TensorAdapter, argument: Argument, x: Any) -> Any:
    """Give an argument as kernels can read it, which may take a copy."""
    try:
        return tensors.conform(x, argument.dtype) if argument.dtype else x
    except tensors.allocation_errors as error:
        raise OutOfMemory(
            f"The system refused the memory for a row-major copy of '{argument.name}', of shape {list(x.shape)}."
        ) from error


def _shape_of(argument: Argument, x: Any) -> tuple[int, ...]:
    """Give what the signature matches an argument by: a tensor's shape, a size's value, or nothing for an object."""
    if argument.dtype or argument.foreign_dtype:
        return tuple(x.shape)
    return (x,) if argument.shape else ()


def output_spec(layout: Layout, buffer: int, order: tuple[int, ...]) -> OutputSpec:
    """Describe the tensor that the caller sees, given its buffer and the order of its axes in that buffer."""
    kind = layout.program.buffers[buffer].type
    stored = [layout.evaluate(extent) for extent in kind.shape]
    places = [order.index(axis) for axis in range(len(order))]
    strides = tuple(math.prod(max(extent, 1) for extent in stored[place + 1 :]) for place in places)
    return OutputSpec(tuple(stored[place] for place in places), strides, kind.dtype)
