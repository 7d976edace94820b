"""What an engine is made of, for people to read."""

from collections import Counter
from dataclasses import dataclass

from tensorglass.backends.interface import Backend
from tensorglass.ir.control import is_late
from tensorglass.memory.pictures import format_bytes
from tensorglass.program.late import planned_bytes
from tensorglass.program.printer import format_operators
from tensorglass.program.program import Buffer, ControlStep, HostStep, KernelStep, Program, SizeStep, Storage
from tensorglass.runtime.layout import Layout
from tensorglass.tables import Table, counted


@dataclass(frozen=True)
class Fallback:
    """An operator that PyTorch runs."""

    operator: str
    reason: str
    module: str
    file: str
    line: int

    def __str__(self) -> str:
        module = f" in '{self.module}'" if self.module else ""
        location = f" at {self.file}:{self.line}" if self.file else ""
        return f"{self.operator}{module}{location}: {self.reason}"


@dataclass(frozen=True)
class Kernel:
    """A step that runs generated code. Steps that share their code have the same name."""

    name: str
    operators: tuple[str, ...]
    modules: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Report:
    """An engine's kernels, fallbacks and memory. The arena's figures are for the example's shapes and its threads."""

    target: str
    threads: int
    kernels: list[Kernel]
    fallbacks: list[Fallback]
    arena_bytes: int
    lower_bound_bytes: int
    weight_bytes: int
    precision: str = "float32"
    # Under a lower precision, the layers whose matmuls stay in float32.
    float32_layers: tuple[str, ...] = ()
    # What PyTorch is asked to run in collectives, cuBLAS and cuDNN, between the native steps.
    library_steps: tuple[str, ...] = ()
    # The sizes that kernels compute from the data, each with the operator that reads it.
    late_sizes: tuple[str, ...] = ()
    # The buffers that get their memory only once those sizes are known, and that `arena_bytes` leaves out.
    late_buffers: tuple[str, ...] = ()
    _uses_threads: bool = True
    # What the CUDA graphs that were captured so far hold besides the arena, with their pool.
    graph_bytes: int = 0

    @property
    def arena_is_complete(self) -> bool:
        """Whether the arena is all that a call allocates. Fallbacks, library steps and late buffers take more."""
        return not (self.fallbacks or self.library_steps or self.late_buffers)

    def __repr__(self) -> str:
        lines = [*_title_and_memory(self), *format_kernels(self.kernels)]
        if self.precision != "float32":
            lines.append(f"Products are in {self.precision}, except in {counted(len(self.float32_layers), 'layer')}")
            lines += [f"  {name}" for name in self.float32_layers]
        lines += _late_lines(self)
        if self.library_steps:
            lines.append(counted(len(self.library_steps), "library step"))
            lines += [f"  {n:4} x {name}" for name, n in Counter(self.library_steps).items()]
        lines.append(counted(len(self.fallbacks), "fallback"))
        lines += [f"  {fallback}" for fallback in self.fallbacks]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = [(str(n), x.name, format_operators(x.operators), x.modules[0]) for x, n in _distinct(self.kernels)]
        title, *memory = _title_and_memory(self)
        notes = [*memory, *_late_lines(self), *(f"Fallback: {fallback}" for fallback in self.fallbacks)]
        return Table(title, (">steps", "kernel", "operators", "first in"), rows, notes).html()


def summary_of(report: Report) -> list[str]:
    """Give a short phrase each for the target, the weights, the arena and the kernels."""
    title = f"Engine for {report.target}"
    if report._uses_threads:
        title += f" on {counted(report.threads, 'thread')}"
    return [title, f"weights {format_bytes(report.weight_bytes)}", f"arena {_arena(report)}", _count(report.kernels)]


def format_kernels(kernels: list[Kernel]) -> list[str]:
    """Give a heading, and a line for each distinct kernel."""
    lines = [f"  {n:4} x {kernel.name:26} {format_operators(kernel.operators)}" for kernel, n in _distinct(kernels)]
    return [_count(kernels), *lines]


def _title_and_memory(report: Report) -> list[str]:
    title, *_ = summary_of(report)
    lines = [title, f"  weights  {format_bytes(report.weight_bytes)}", f"  arena    {_arena(report)}"]
    if report.graph_bytes:
        lines.append(f"  graphs   {format_bytes(report.graph_bytes)}, with their pool")
    return lines


def _arena(report: Report) -> str:
    text = f"{format_bytes(report.arena_bytes)} (at most {format_bytes(report.lower_bound_bytes)} is live at once)"
    if report.arena_is_complete:
        return text
    if not (report.fallbacks or report.library_steps):
        return f"{text}, and {counted(len(report.late_buffers), 'buffer')} whose size is known only at run time"
    return f"{text}, incomplete: {'fallbacks' if report.fallbacks else 'library steps'} allocate their own"


def _late_lines(report: Report) -> list[str]:
    """List the late sizes, and the types of the buffers that wait for them."""
    lines = []
    if report.late_sizes:
        lines += [f"{counted(len(report.late_sizes), 'size')} from the data", *(f"  {x}" for x in report.late_sizes)]
    if report.late_buffers:
        lines.append("Allocated at run time")
        lines += [f"  {n:4} x {buffer}" for buffer, n in Counter(report.late_buffers).items()]
    return lines


def _count(kernels: list[Kernel]) -> str:
    return f"{counted(len(kernels), 'native step')} from {counted(len(_distinct(kernels)), 'kernel')}"


def _distinct(kernels: list[Kernel]) -> list[tuple[Kernel, int]]:
    """Give the first step of each kernel, with the number of steps that share its code."""
    firsts = {kernel.name: kernel for kernel in reversed(kernels)}
    return [(firsts[name], n) for name, n in Counter(kernel.name for kernel in kernels).items()]


def report_on(layout: Layout, backend: Backend, weight_bytes: int) -> Report:
    """Describe the program that a layout is of."""
    return Report(
        target=backend.name,
        threads=layout.threads,
        kernels=kernels_of(layout.program),
        fallbacks=fallbacks_of(layout.program),
        arena_bytes=layout.arena_bytes,
        lower_bound_bytes=layout.memory_map().lower_bound,
        weight_bytes=weight_bytes,
        library_steps=library_steps_of(layout.program),
        late_sizes=tuple(f"{x.symbol} in {x.sources[0]}" for x in layout.program.steps if isinstance(x, SizeStep)),
        late_buffers=tuple(str(buffer.type) for buffer in _late_buffers(layout.program)),
        _uses_threads=backend.uses_thread_pool,
    )


def is_arena_complete(program: Program) -> bool:
    """Tell whether the planned arena is all that a call allocates, its outputs aside."""
    return not (fallbacks_of(program) or library_steps_of(program) or _late_buffers(program))


def _late_buffers(program: Program) -> list[Buffer]:
    """List the buffers for which the plan keeps no room: growing loop variables, and those of unbounded late sizes."""
    growing = {x.name: x for x in program.buffers if x.storage is Storage.GROWING}
    in_arena = (program.buffers[n] for n in program.arena)
    return [*(x for x in in_arena if is_late(planned_bytes(x.type.nbytes, program.late_sizes))), *growing.values()]


def kernels_of(program: Program) -> list[Kernel]:
    """List the steps that run generated code, in order."""
    return [_kernel(step) for step in program.steps if isinstance(step, KernelStep) and not step.is_library]


def _kernel(step: KernelStep) -> Kernel:
    modules = dict.fromkeys(source.module for source in step.sources)
    return Kernel(step.symbol, tuple(source.operator for source in step.sources), tuple(modules))


def fallbacks_of(program: Program) -> list[Fallback]:
    """List the model's operators that PyTorch runs, in order."""
    reasons = [(step.sources[0], step.reason) for step in program.steps if isinstance(step, HostStep) and step.reason]
    return [Fallback(at.operator, reason, at.module, at.file, at.line) for at, reason in reasons]


def library_steps_of(program: Program) -> tuple[str, ...]:
    """Name each step that a collective, cuBLAS or cuDNN runs."""
    steps = (x for x in program.steps if not isinstance(x, ControlStep) and x.is_library)
    return tuple(
        f"{x.title.operator} by {x.library}" if isinstance(x, KernelStep) else x.sources[0].operator for x in steps
    )
