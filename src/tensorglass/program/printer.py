"""A program's steps and buffers as text."""

from collections import Counter

from tensorglass.ir.graph import Graph
from tensorglass.program.abi import MAX_THREADS
from tensorglass.program.program import BranchStep, ControlStep, GuardStep, KernelStep, Program, SizeStep, Step


def format_steps(program: Program, traced: Graph) -> str:
    """Format the steps, the buffers that they name by number, and where each module's output lies among those."""
    lines = [f"{n:4}  {_step(step)}" for n, step in enumerate(program.steps)]
    lines += [f"  b{n}: {b.storage.value} {b.type} {'/'.join([b.name, *b.key])}" for n, b in enumerate(program.buffers)]
    places = {traced.nodes[n]: at for n, at in program.values.items()}
    stored = ((name, places[x.node].narrowed(x.view)) for name, x in traced.names.items() if x.node in places)
    lines += [f"  {name} = b{at.buffer}{list(at.view.index)}" for name, at in stored]
    return "\n".join(lines)


def _step(step: Step) -> str:
    if isinstance(step, ControlStep):
        return format_control(step)
    result, *operands = (f"b{n}" for n in step.buffers)
    origin = f"{step.sources[-1].module} {format_operators(tuple(source.operator for source in step.sources))}".strip()
    if isinstance(step, KernelStep):
        return f"{result} = {step.symbol}({', '.join(operands)}) in {_task_count(step)} tasks  # {origin}"
    return f"{result} = {'adopt' if step.function is None else 'host'}({', '.join(operands)})  # {origin}"


def _task_count(step: KernelStep) -> str:
    """Give a step's task count on one thread, and say if more threads get more."""
    fewest = step.tasks_on(1)
    return str(fewest) if fewest == step.tasks_on(MAX_THREADS) else f"{fewest} or more"


def format_control(step: ControlStep) -> str:
    """Say what a step of the launcher's own does."""
    if isinstance(step, GuardStep):
        return f"check that {step.size} >= 0"
    buffer = f"b{step.buffers[0]}"
    if isinstance(step, BranchStep):
        return f"{'unless' if step.expected else 'if'} {buffer}, go to {step.target}"
    return f"size {step.symbol} = {buffer}" if isinstance(step, SizeStep) else f"make room for {buffer}"


def format_operators(names: tuple[str, ...]) -> str:
    """Join operators' names, with a count for those that repeat."""
    return ", ".join(name if n == 1 else f"{name} x{n}" for name, n in Counter(names).items())
