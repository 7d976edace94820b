"""What an engine is made of, for people to read."""

from collections import Counter
from dataclasses import dataclass

from tensorglass.ir.graph import Graph
from tensorglass.memory.pictures import format_bytes
from tensorglass.program.program import BranchStep, HostStep, KernelStep, Program, Step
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
        place = [f"in '{self.module}'"] * bool(self.module) + [f"at {self.file}:{self.line}"] * bool(self.file)
        return f"{' '.join([self.operator, *place])}: {self.reason}"


@dataclass(frozen=True)
class Kernel:
    """A native step. Steps that share their code have the same name."""

    name: str
    operators: tuple[str, ...]
    modules: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Report:
    """The arena's figures are for the example's shapes and the engine's thread count."""

    target: str
    threads: int
    kernels: list[Kernel]
    fallbacks: list[Fallback]
    arena_bytes: int
    lower_bound_bytes: int
    weight_bytes: int
    precision: str = "float32"
    # Under a lower precision, the layers whose products stay in float32.
    float32_layers: tuple[str, ...] = ()
    # What PyTorch is asked to run in collectives, cuBLAS and cuDNN, between the native steps.
    library_steps: tuple[str, ...] = ()

    @property
    def arena_is_complete(self) -> bool:
        """Fallbacks and library steps allocate memory of their own, which no plan knows of."""
        return not (self.fallbacks or self.library_steps)

    def __repr__(self) -> str:
        lines = [
            f"Engine for {self.target}" + f" on {counted(self.threads, 'thread')}" * self.target.startswith("cpu"),
            f"  weights  {format_bytes(self.weight_bytes)}",
            f"  arena    {format_bytes(self.arena_bytes)} "
            f"(at most {format_bytes(self.lower_bound_bytes)} is live at once)"
            + f", incomplete: {'fallbacks' if self.fallbacks else 'library steps'} allocate their own"
            * (not self.arena_is_complete),
            *format_kernels(self.kernels),
            *[f"Products are in {self.precision}, except in {counted(len(self.float32_layers), 'layer')}"]
            * (self.precision != "float32"),
            *(f"  {name}" for name in self.float32_layers),
            *[counted(len(self.library_steps), "library step")] * bool(self.library_steps),
            *(f"  {n:4} x {name}" for name, n in Counter(self.library_steps).items()),
            counted(len(self.fallbacks), "fallback"),
            *(f"  {fallback}" for fallback in self.fallbacks),
        ]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        uses, examples = Counter(x.name for x in self.kernels), {x.name: x for x in reversed(self.kernels)}
        rows = [
            (str(n), name, _operators(examples[name].operators), examples[name].modules[0]) for name, n in uses.items()
        ]
        title, *memory = repr(self).splitlines()[:3]
        notes = [*memory, *(f"Fallback: {fallback}" for fallback in self.fallbacks)]
        return Table(title, (">steps", "kernel", "operators", "first in"), rows, notes).html()


def format_kernels(kernels: list[Kernel]) -> list[str]:
    uses, examples = Counter(kernel.name for kernel in kernels), {kernel.name: kernel for kernel in reversed(kernels)}
    return [
        f"{counted(len(kernels), 'native step')} from {counted(len(uses), 'kernel')}",
        *(f"  {n:4} x {name:26} {_operators(examples[name].operators)}" for name, n in uses.items()),
    ]


def report_on(layout: Layout, target: str, weight_bytes: int) -> Report:
    memory = layout.arena_bytes, layout.memory_map().lower_bound, weight_bytes
    return Report(
        target,
        layout.threads,
        kernels_of(layout.program),
        fallbacks_of(layout.program),
        *memory,
        library_steps=library_steps_of(layout.program),
    )


def kernels_of(program: Program) -> list[Kernel]:
    return [_kernel(step) for step in program.steps if isinstance(step, KernelStep) and not step.is_library]


def _kernel(step: KernelStep) -> Kernel:
    modules = dict.fromkeys(source.module for source in step.sources)
    return Kernel(step.symbol, tuple(source.operator for source in step.sources), tuple(modules))


def fallbacks_of(program: Program) -> list[Fallback]:
    reasons = [(step.sources[0], step.reason) for step in program.steps if isinstance(step, HostStep) and step.reason]
    return [Fallback(at.operator, reason, at.module, at.file, at.line) for at, reason in reasons]


def library_steps_of(program: Program) -> tuple[str, ...]:
    steps = (x for x in program.steps if not isinstance(x, BranchStep) and x.is_library)
    return tuple(
        f"{x.title.operator} by {x.symbol.partition('_')[0]}" if isinstance(x, KernelStep) else x.sources[0].operator
        for x in steps
    )


def format_steps(program: Program, traced: Graph) -> str:
    """The steps, the buffers that they name by number, and the modules' outputs among those."""
    lines = [f"{n:4}  {_step(step)}" for n, step in enumerate(program.steps)]
    lines += [f"  b{n}: {b.storage.value} {b.type} {'/'.join([b.name, *b.key])}" for n, b in enumerate(program.buffers)]
    places = {traced.nodes[n]: at for n, at in program.values.items()}
    stored = ((name, places[x.node].narrowed(x.view)) for name, x in traced.names.items() if x.node in places)
    lines += [f"  {name} = b{at.buffer}{list(at.view.index)}" for name, at in stored]
    return "\n".join(lines)


def _step(step: Step) -> str:
    result, *operands = (f"b{n}" for n in step.buffers)
    if isinstance(step, BranchStep):
        return f"{'unless' if step.expected else 'if'} {result}, go to {step.target}"
    origin = f"{step.sources[-1].module} {_operators(tuple(source.operator for source in step.sources))}".strip()
    if isinstance(step, KernelStep):
        return f"{result} = {step.symbol}({', '.join(operands)}) in {step.tasks} tasks  # {origin}"
    return f"{result} = {'adopt' if step.function is None else 'host'}({', '.join(operands)})  # {origin}"


def _operators(names: tuple[str, ...]) -> str:
    return ", ".join(name if n == 1 else f"{name} x{n}" for name, n in Counter(names).items())
