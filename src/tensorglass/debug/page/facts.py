"""Gathers the data that the report page shows, under the keys by which its scripts read it."""

from collections.abc import Sequence
from typing import Any

from tensorglass.compiler.listings import listings_of
from tensorglass.debug.comparison import Comparison
from tensorglass.debug.locator import TensorLocator, locator_of
from tensorglass.debug.origins import LayerOrigins
from tensorglass.debug.page import render_page
from tensorglass.debug.page.comparison_facts import describe_comparison
from tensorglass.debug.page.links import is_listed, steps_by_tensor
from tensorglass.debug.page.memory_facts import describe_memory
from tensorglass.debug.page.profile_facts import describe_profile
from tensorglass.engine.core import EngineCore
from tensorglass.engine.instance import Instance
from tensorglass.engine.report import Report, summary_of
from tensorglass.events.events import Trace
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import Input, Weight
from tensorglass.ir.types import TensorType
from tensorglass.program.printer import format_control
from tensorglass.program.program import BranchStep, ControlStep, KernelStep, Program, Step
from tensorglass.tables import counted


def page_of(engine: EngineCore, comparison: Comparison | None, trace: Trace | None, notes: Sequence[str] = ()) -> str:
    """Render the report page of an engine's current specialization. `notes` say where its code is from.

    Raises `OptionError` if the comparison or the trace is of another engine.
    """
    instance = engine.specializations.current
    locator = locator_of(instance, engine.output_names())
    layout = engine.layout()
    program = layout.program
    data = {
        "model": instance.model,
        "summary": _summary(engine.report(), locator.graph),
        "notes": [*notes, *_imitation_notes(instance)],
        # These come before the listings, which take the longest, so that a mistake is found at once.
        "comparison": describe_comparison(comparison, instance, locator) if comparison else None,
        "profile": describe_profile(trace, instance.model, layout) if trace else None,
        "steps": [_describe_step(program, n, step) for n, step in enumerate(program.steps) if is_listed(step)],
        "tensors": _describe_tensors(locator),
        "memory": describe_memory(layout, instance),
        "code": _describe_code(instance),
    }
    return render_page(data)


def _summary(report: Report, graph: Graph) -> list[str]:
    """Give the header's phrases. The page adds the count of fallbacks."""
    target, *sizes = summary_of(report)
    phrases = [target, _precision(report, graph), *sizes]
    if report.library_steps:
        phrases.append(counted(len(report.library_steps), "library step"))
    return phrases


def _precision(report: Report, graph: Graph) -> str:
    """Say in which types the engine computes. The option's default stands for the model's own."""
    if report.precision == "float32":
        leaves = (node for node in graph.nodes if isinstance(node.op, Input | Weight))
        own = sorted({node.dtype.label for node in leaves if node.dtype.is_float})
        return f"precision {' and '.join(own) or 'float32'}"
    if report.float32_layers:
        return f"precision {report.precision}, but for {counted(len(report.float32_layers), 'layer')} in float32"
    return f"precision {report.precision}"


def _imitation_notes(instance: Instance) -> list[str]:
    backend = instance.backend
    if backend == backend.for_saving():
        return []
    return [
        f"This machine imitates {backend.name}, and the listings are of the code that runs here. For the code that "
        "runs there, save the engine and inspect its file."
    ]


def _describe_step(program: Program, number: int, step: Step) -> dict[str, Any]:
    """Describe a kernel, a branch, a collective or a fallback. Each but a kernel has a `reason` in place of code."""
    entry = {
        "number": number,
        "module": step.sources[0].module,
        "sources": [[x.operator, x.module, x.location] for x in step.sources],
        "result": "",
    }
    if isinstance(step, KernelStep):
        result = str(program.buffers[step.buffers[0]].type)
        return entry | {"kind": "kernel", "kernel": step.symbol, "module": step.title.module, "result": result}
    if isinstance(step, BranchStep):
        reason = f"The call goes on at step {step.target}, unless the condition is {step.expected}."
        if step.target <= number:
            reason = f"The loop repeats from step {step.target} for as long as its condition holds."
        return entry | {"kind": "branch", "kernel": "branch", "reason": reason}
    if isinstance(step, ControlStep):
        return entry | {"kind": "branch", "kernel": "sizes", "reason": f"The launcher's step: {format_control(step)}."}
    if step.is_library:
        return entry | {"kind": "collective", "kernel": "collective", "reason": "torch.distributed runs this step."}
    return entry | {"kind": "fallback", "kernel": "fallback", "reason": step.reason}


def _describe_tensors(locator: TensorLocator) -> list[dict[str, Any]]:
    origins = LayerOrigins(locator, forced=())
    steps = steps_by_tensor(locator)
    return [
        {
            "name": name,
            "module": origins.owner_of(name),
            "type": str(TensorType(alias.view.shape, alias.node.dtype)),
            "stored": locator.placement_of(alias) is not None,
            "computed": _is_computed_in(origins.owner_of(name), alias.node),
            "steps": steps[name],
        }
        for name, alias in locator.tensors.items()
    ]


def _is_computed_in(module: str, node: Node) -> bool:
    """Tell whether a module computes a value. It does not if that is an input, or if it only passes the value on."""
    if not node.inputs:
        return False
    return not module or any(f"{source.module}.".startswith(f"{module}.") for source in node.sources)


def _describe_code(instance: Instance) -> list[dict[str, Any]]:
    """Describe each kernel and helper of the program, with its listing if it has one, and the helpers that it calls."""
    program = instance.runner.program
    listings = listings_of(instance)
    kernels = {step.symbol for step in program.steps if isinstance(step, KernelStep)}
    helpers = [code.symbol for code in program.code if code.symbol not in kernels]
    return [
        {
            "symbol": code.symbol,
            "listing": listings[code.symbol].for_page() if code.symbol in listings else None,
            # An object file's table of strings ends each symbol that it refers to with a zero.
            "calls": [x for x in helpers if x != code.symbol and f"{x}\0".encode(errors="replace") in code.image],
        }
        for code in program.code
    ]
