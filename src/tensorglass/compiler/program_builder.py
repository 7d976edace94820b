"""Joins a schedule, its kernels' code and a memory plan into a program."""

import itertools
from collections.abc import Sequence

from tensorglass.backends.interface import Backend, CompiledKernel
from tensorglass.compiler import debug
from tensorglass.compiler.code import compile_kernel, compiling_ahead, helper_cache
from tensorglass.compiler.generalization import generalized, with_constants
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.ir.graph import Alias, Node
from tensorglass.ir.operators import Adopt, HostCall, Input, Leaf, State, Weight
from tensorglass.ir.sizes import typical
from tensorglass.ir.types import DType, TensorType
from tensorglass.memory.planner import Lifetime, aligned, plan
from tensorglass.program.program import (
    BranchStep,
    Buffer,
    Code,
    HostStep,
    KernelStep,
    Placement,
    Program,
    Step,
    Storage,
    arena_sizes,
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
    kernels: dict[tuple[Kernel, tuple[DType, ...]], None] = {}  # An ordered set.
    for launch in schedule.launches:
        if launch.kernel is not None and backend.emits_object_files and threads > 1:
            kernel = generalized(launch.kernel)[0] if runs_once else launch.kernel
            kernels[kernel, tuple(node.dtype for node in launch.buffers)] = None
    with compiling_ahead(list(kernels), backend):
        return _ProgramBuilder(schedule, backend, offsets, runs_once).program(threads)


class _ProgramBuilder:
    """Collects one program's buffers, steps and code."""

    def __init__(self, schedule: Schedule, backend: Backend, offsets: dict[Leaf, int], runs_once: bool) -> None:
        self.runs_once = runs_once
        self.schedule = schedule
        self.graph = schedule.graph
        self.backend = backend
        self.offsets = offsets
        self.buffers: list[Buffer] = []
        self.numbers: dict[Node, int] = {}
        self.code: dict[str, Code] = {}
        self.kernels: dict[tuple[Kernel, tuple[DType, ...]], CompiledKernel] = {}
        self.names = {launch.buffers[0]: _name_of(launch) for launch in reversed(schedule.launches)}
        self.output_buffers = {schedule.aliases.get(node, node) for node in self.graph.outputs}

    def program(self, threads: int) -> Program:
        """Turn each launch into a step, with branches around those that not every call runs."""
        graph = self.graph
        inputs = tuple(map(self.buffer, graph.inputs))
        outputs = tuple(map(self.buffer, graph.outputs))
        steps: list[Step] = []
        # For each stored node, how many steps have run once its buffer holds it.
        ready = {node: 0 for node in graph.nodes if isinstance(node.op, Leaf)}
        for path, group in itertools.groupby(self.schedule.launches, lambda launch: launch.path):
            launches = list(group)
            end = len(steps) + len(path) + len(launches)
            steps += [BranchStep((self.buffer(test),), expected, end, test.sources) for test, expected in path]
            for launch in launches:
                steps.append(self.step(launch))
                if not isinstance(launch.buffers[0].op, Leaf):
                    ready[launch.buffers[0]] = len(steps)
        mutated = tuple(n for n, node in enumerate(graph.inputs) if node in graph.updates)

        def placements(aliases: dict[str, Alias]) -> dict[str, Placement]:
            stored = ((name, alias) for name, alias in aliases.items() if alias.node in ready)
            return {name: Placement(self.buffer(at.node), at.view, ready[at.node]) for name, at in stored}

        values = {int(name): at for name, at in placements(graph.names).items()}
        weights = placements(graph.weights)
        scales = placements({name: alias for name, alias in graph.quantized.items() if alias})
        quantized = {name: scales.get(name) for name in graph.quantized}
        for target in graph.updates:
            self.buffer(target)
        code = tuple(self.code.values())
        launcher = self.backend.generate_launcher(helper_cache(self.backend))
        arena = self.arena(steps, threads)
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

    def buffer(self, node: Node) -> int:
        """Give the number of the buffer that holds a node's value, adding it on first use."""
        node = self.schedule.aliases.get(node, node)
        if node not in self.numbers:
            storage = _STORAGE.get(type(node.op), Storage.OUTPUT if node in self.output_buffers else Storage.ARENA)
            if isinstance(node.op, Leaf):
                buffer = Buffer(node.op.name, storage, node.type, self.offsets.get(node.op, 0))
            else:
                buffer = Buffer(self.names.get(node, "empty"), storage, node.type)
            self.numbers[node] = len(self.buffers)
            self.buffers.append(buffer)
        return self.numbers[node]

    def step(self, launch: Launch) -> Step:
        """Make a launch's step, and add a buffer for each piece of scratch space that its kernel booked."""
        buffers = tuple(map(self.buffer, launch.buffers))
        op = launch.buffers[0].op
        if launch.kernel is None:
            function, reason = (op.function, op.reason) if isinstance(op, HostCall) else (None, "")
            return HostStep(function, buffers, reason, launch.sources)
        general, constants = generalized(launch.kernel) if self.runs_once else (launch.kernel, {})
        kernel = with_constants(self.kernel(general, tuple(node.dtype for node in launch.buffers)), constants)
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

    def kernel(self, kernel: Kernel, dtypes: tuple[DType, ...]) -> CompiledKernel:
        """Give a kernel's code, adding it to the program on first use."""
        if (compiled := self.kernels.get((kernel, dtypes))) is None:
            compiled = self.kernels[kernel, dtypes] = compile_kernel(kernel, dtypes, self.backend)
            debug.show_code(kernel, dtypes, self.code, self.backend)
            self.code |= {code.symbol: code for code in (*compiled.helpers, compiled.code)}
        return compiled

    def arena(self, steps: Sequence[Step], threads: int) -> dict[int, Lifetime]:
        """Plan the arena. Gives each of its buffers' lifetimes, in the order of their offsets."""
        lifetimes: dict[int, Lifetime] = {}
        for number, step in enumerate(steps):
            scratch = step.scratch if isinstance(step, KernelStep) else ()
            for n in (*step.buffers, *scratch):
                if self.buffers[n].storage is Storage.ARENA:
                    lifetimes[n] = (lifetimes.get(n, (number,))[0], number + 1)
        sizes = arena_sizes(self.buffers, steps, typical, threads)
        placed = plan([(*lifetime, sizes[n]) for n, lifetime in lifetimes.items()])
        return {n: lifetimes[n] for _, n in sorted(zip(placed.offsets, lifetimes, strict=True))}


def _name_of(launch: Launch) -> str:
    """Name a launch's buffer after its last operator. A layer is preferred to a bare `relu` that follows it."""
    outermost = launch.sources[-1].module
    inner = [x for x in launch.sources if x.module != outermost and x.module.startswith(outermost)]
    source = (inner or launch.sources)[-1]
    return f"{source.module}:{source.operator}".lstrip(":")
