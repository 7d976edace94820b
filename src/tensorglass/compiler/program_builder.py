"""Joins a schedule, its kernels' code and a memory plan into a program."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tensorglass.backends.interface import Backend, CompiledKernel
from tensorglass.compiler import debug
from tensorglass.compiler.code import KernelRequest, compile_kernel, helper_cache
from tensorglass.compiler.generalization import Constants, general_forms, with_constants
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.ir.control import CheckSize, LoopHead, LoopVariable, ReadSize, Repeat, VariableRead, late_symbols_in
from tensorglass.ir.graph import Alias, Node
from tensorglass.ir.indexing import flatten
from tensorglass.ir.operators import Adopt, HostCall, Input, Leaf, State, ViewOp, Weight
from tensorglass.ir.sizes import typical, variables
from tensorglass.ir.types import DType, TensorType
from tensorglass.memory.planner import Lifetime, aligned, plan
from tensorglass.program.late import planned_bytes
from tensorglass.program.program import (
    BranchStep,
    Buffer,
    Code,
    GuardStep,
    HostStep,
    KernelStep,
    Placement,
    Program,
    ReserveStep,
    SizeStep,
    Step,
    Storage,
    arena_sizes,
    late_sizes_in,
    lifetimes_in,
)
from tensorglass.schedule.costs import flops_of, reach_of
from tensorglass.schedule.kernels import Kernel
from tensorglass.schedule.lowering import Launch
from tensorglass.schedule.scheduler import Schedule

_STORAGE: dict[type, Storage] = {
    Input: Storage.INPUT,
    Weight: Storage.WEIGHT,
    State: Storage.STATE,
    Adopt: Storage.ADOPTED,
    HostCall: Storage.OBJECT,
}


def place_in_block(leaves: Sequence[Node]) -> tuple[dict[Leaf, int], int]:
    """Lay weights or state end to end, in the order of their first use. Returns their offsets and the block's size."""
    offsets = {}
    end = 0
    for node in leaves:
        assert isinstance(node.op, Leaf)
        offsets[node.op] = end
        end += aligned(typical(node.type.nbytes))
    return offsets, end


@tracing.span(Kind.COMPILE, "assemble")
def build_program(
    schedule: Schedule, backend: Backend, offsets: dict[Leaf, int], threads: int, runs_once: bool = False
) -> Program:
    """Generate a schedule's kernels, number its buffers and plan its arena. `offsets` place the weights and state.

    A program that `runs_once` shares general code among its small kernels, since compiling them is what takes time.
    """
    return _ProgramBuilder(schedule, backend, offsets, runs_once).program(threads)


def kernels_needed(schedule: Schedule, backend: Backend, runs_once: bool = False) -> list[KernelRequest]:
    """List the distinct kernels that `build_program` will ask for, with the same arguments."""
    kernels: dict[KernelRequest, None] = {}  # An ordered set.
    forms = _forms_to_compile(schedule, backend, runs_once)
    for launch in schedule.launches:
        if launch.kernel is not None:
            kernel, _ = forms[launch.kernel]
            kernels[kernel, tuple(node.dtype for node in launch.buffers), backend] = None
    return list(kernels)


def _forms_to_compile(schedule: Schedule, backend: Backend, runs_once: bool) -> dict[Kernel, tuple[Kernel, Constants]]:
    kernels = [launch.kernel for launch in schedule.launches if launch.kernel is not None]
    if not backend.emits_object_files:  # A GPU's kernel picks 32-bit indices where it knows that its offsets are small.
        return {kernel: (kernel, {}) for kernel in kernels}
    return general_forms(kernels, runs_once)


class _ProgramBuilder:
    """Collects one program's buffers, steps and code."""

    def __init__(self, schedule: Schedule, backend: Backend, offsets: dict[Leaf, int], runs_once: bool) -> None:
        self.forms = _forms_to_compile(schedule, backend, runs_once)
        self.schedule = schedule
        self.graph = schedule.graph
        self.backend = backend
        self.offsets = offsets
        self.buffers: list[Buffer] = []
        self.numbers: dict[Node, int] = {}
        self.code: dict[str, Code] = {}
        self.kernels: dict[tuple[Kernel, tuple[DType, ...]], CompiledKernel] = {}
        self.bound_kernels: dict[tuple[Kernel, tuple[DType, ...]], CompiledKernel] = {}
        self.names = {launch.buffers[0]: _name_of(launch) for launch in reversed(schedule.launches)}
        late = {node.op.symbol for node in self.graph.nodes if isinstance(node.op, ReadSize)}
        # An output of a late size can't be allocated before the call, so it is computed in the arena.
        early_outputs = (node for node in self.graph.outputs if late.isdisjoint(late_symbols_in(node.shape)))
        self.output_buffers = {schedule.aliases.get(node, node) for node in early_outputs}
        self.steps: list[Step] = []
        self.loop_starts: dict[Node, int] = {}  # By its head, the step that skips each loop if it runs no iteration.

    def program(self, threads: int) -> Program:
        """Turn each launch into a step, with branches around those that not every call runs."""
        graph = self.graph
        inputs = tuple(map(self.buffer, graph.inputs))
        outputs = tuple(map(self.buffer, graph.outputs))
        steps = self.steps
        # For each stored node, how many steps have run once its buffer holds it.
        ready = {node: 0 for node in graph.nodes if isinstance(node.op, Leaf)}
        variable_reads: dict[Node, list[Node]] = {}  # By the marker after which they can be read.
        for node in graph.nodes:
            if isinstance(node.op, VariableRead):
                variable_reads.setdefault(node.inputs[1], []).append(node)
        for path, group in itertools.groupby(self.schedule.launches, lambda launch: launch.path):
            start = len(steps)
            steps += [BranchStep((self.buffer(test),), expected, 0, test.sources) for test, expected in path]
            for launch in group:
                self.add_steps(launch)
                if not isinstance(launch.buffers[0].op, Leaf):
                    ready[launch.buffers[0]] = len(steps)
                ready |= dict.fromkeys(variable_reads.get(launch.buffers[0], ()), len(steps))
            for number in range(start, start + len(path)):
                self.jump_to_end(number)
        mutated = tuple(n for n, node in enumerate(graph.inputs) if node in graph.updates)

        def placements(aliases: dict[str, Alias]) -> dict[str, Placement]:
            stored = ((name, alias) for name, alias in aliases.items() if alias.node in ready)
            return {name: self.placement(at, ready[at.node]) for name, at in stored}

        values = {int(name): at for name, at in placements(graph.names).items()}
        weights = placements(graph.weights)
        scales = placements({name: alias for name, alias in graph.quantized.items() if alias})
        quantized = {name: scales.get(name) for name in graph.quantized}
        for target in graph.updates:
            self.buffer(target)
        code = tuple(self.code.values())
        launcher = self.backend.generate_launcher(helper_cache(self.backend))
        arena = self.arena(steps, outputs, threads)
        return Program(
            buffers=tuple(self.buffers),
            steps=tuple(steps),
            inputs=inputs,
            outputs=outputs,
            mutated=mutated,
            arena=arena,
            code=code,
            launcher=launcher,
            values=values,
            weights=weights,
            quantized=quantized,
        )

    def placement(self, alias: Alias, steps: int) -> Placement:
        """Locate a tensor in its buffer. One that will be packed in place lies at the start of a flat buffer."""
        number = self.buffer(alias.node)
        view = alias.view
        if len(self.buffers[number].type.shape) != alias.node.rank:
            view = ViewOp((flatten(view.index, alias.node.shape),), view.shape)
        return Placement(number, view, steps)

    def buffer(self, node: Node) -> int:
        """Give the number of the buffer that holds a node's value, adding it on first use."""
        node = self.schedule.aliases.get(node, node)
        variable = node.inputs[0] if isinstance(node.op, VariableRead) else node
        grows = isinstance(variable.op, LoopVariable) and variable.op.grows
        if not grows:
            node = variable
        if node not in self.numbers:
            storage = _STORAGE.get(type(node.op), Storage.OUTPUT if node in self.output_buffers else Storage.ARENA)
            if isinstance(node.op, Leaf):
                buffer = Buffer(node.op.name, storage, node.type, self.offsets.get(node.op, 0))
            elif isinstance(variable.op, LoopVariable):
                buffer = Buffer(variable.op.name, Storage.GROWING if grows else storage, node.type)
            else:
                buffer = Buffer(self.names.get(node, "empty"), storage, node.type)
            self.numbers[node] = len(self.buffers)
            self.buffers.append(buffer)
        return self.numbers[node]

    def add_steps(self, launch: Launch) -> None:
        """Append the step for a launch, after one that makes room if it writes a growing variable."""
        steps = self.steps
        node = launch.buffers[0]
        op = node.op
        if isinstance(op, ReadSize):
            steps.append(SizeStep((self.buffer(node.inputs[0]),), op.symbol, launch.sources))
        elif isinstance(op, CheckSize):
            steps.append(GuardStep(op.size, op.otherwise, launch.sources))
        elif isinstance(op, LoopHead):
            self.loop_starts[node] = len(steps)
            steps.append(BranchStep((self.buffer(node.inputs[0]),), True, 0, launch.sources))
        elif isinstance(op, Repeat):
            head = node.inputs[0]
            start = self.loop_starts[head]
            steps.append(BranchStep((self.buffer(head.inputs[0]),), False, start + 1, launch.sources))
            self.jump_to_end(start)
        else:
            written = self.buffer(node)
            if self.buffers[written].storage is Storage.GROWING:
                steps.append(ReserveStep((written,), launch.sources))
            steps.append(self.step(launch))

    def jump_to_end(self, number: int) -> None:
        """Make the branch step of that number jump past all the steps so far."""
        branch = self.steps[number]
        assert isinstance(branch, BranchStep)
        self.steps[number] = replace(branch, target=len(self.steps))

    def step(self, launch: Launch) -> Step:
        """Make a kernel's or the host's step, and add a buffer for each piece of scratch space that it booked."""
        buffers = tuple(map(self.buffer, launch.buffers))
        op = launch.buffers[0].op
        if launch.kernel is None:
            function, reason = (op.function, op.reason) if isinstance(op, HostCall) else (None, "")
            return HostStep(function, buffers, reason, launch.sources)
        kernel = self.bound_kernel(launch.kernel, tuple(node.dtype for node in launch.buffers))
        scratch = tuple(range(len(self.buffers), len(self.buffers) + len(kernel.scratch)))
        for key, size in kernel.scratch.items():
            self.buffers.append(Buffer(_name_of(launch), Storage.ARENA, TensorType((size,), DType.U8), key=key))
        return KernelStep(
            symbol=kernel.code.symbol,
            buffers=buffers,
            scratch=scratch,
            sizes=kernel.sizes,
            tasks=kernel.tasks,
            work=kernel.work,
            sources=launch.sources,
            checks=launch.checks,
            title=launch.title or launch.sources[0],
            flops=flops_of(launch.kernel),
            reach=reach_of(launch.kernel),
            library=kernel.library,
        )

    def bound_kernel(self, kernel: Kernel, dtypes: tuple[DType, ...]) -> CompiledKernel:
        """Give the code of a kernel's general form, with the sizes that a launch of this kernel passes to it."""
        if (bound := self.bound_kernels.get((kernel, dtypes))) is None:
            general, constants = self.forms[kernel]
            bound = self.bound_kernels[kernel, dtypes] = with_constants(self.kernel(general, dtypes), constants)
        return bound

    def kernel(self, kernel: Kernel, dtypes: tuple[DType, ...]) -> CompiledKernel:
        """Give a kernel's code, adding it to the program on first use."""
        if (compiled := self.kernels.get((kernel, dtypes))) is None:
            compiled = self.kernels[kernel, dtypes] = compile_kernel(kernel, dtypes, self.backend)
            debug.show_code(kernel, dtypes, self.code, self.backend)
            self.code |= {code.symbol: code for code in (*compiled.helpers, compiled.code)}
        return compiled

    def arena(self, steps: Sequence[Step], outputs: Sequence[int], threads: int) -> dict[int, Lifetime]:
        """Plan the arena. Gives each of its buffers' lifetimes, in the order of their offsets.

        Buffers whose size is late lie above those that are known sooner, so that no offset changes while it is in use.
        """
        lifetimes = {n: live for n, live in lifetimes_in(steps).items() if self.buffers[n].storage is Storage.ARENA}
        lifetimes |= {n: (lifetimes[n][0], len(steps)) for n in outputs if n in lifetimes}
        sizes = arena_sizes(self.buffers, steps, typical, threads)
        placed = plan([(*lifetime, sizes[n]) for n, lifetime in lifetimes.items()])
        late = late_sizes_in(steps)

        def phase(n: int) -> int:
            symbols = variables(planned_bytes(self.buffers[n].type.nbytes, late))
            return max((number for symbol, number in late.items() if symbol in symbols), default=0)

        order = sorted((phase(n), offset, n) for offset, n in zip(placed.offsets, lifetimes, strict=True))
        return {n: lifetimes[n] for _, _, n in order}


def _name_of(launch: Launch) -> str:
    """Name a launch's buffer after its last operator. A layer is preferred to a bare `relu` that follows it."""
    outermost = launch.sources[-1].module
    inner = [x for x in launch.sources if x.module != outermost and x.module.startswith(outermost)]
    source = (inner or launch.sources)[-1]
    return f"{source.module}:{source.operator}".lstrip(":")
