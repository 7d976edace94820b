"""`engine.save`."""

import os
import sys

from tensorglass.engine.instance import Instance
from tensorglass.errors import FileError, UnsupportedOperator
from tensorglass.program import abi
from tensorglass.program.engine_file import Header, Interface, write_engine
from tensorglass.program.program import HostStep, Program
from tensorglass.program.pytrees import Parameters, PyTree
from tensorglass.system.files import Path
from tensorglass.system.platform import architecture
from tensorglass.version import RELEASE


def save_engine(path: Path, instance: Instance, parameters: Parameters, result: PyTree, **more: bytes) -> None:
    """`more` are further sections."""
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"An engine is saved to a path, not to a {type(path).__name__}.")
    program, signature, graph = instance.runner.program, instance.runner.signature, instance.traced()
    _refuse_host_steps(program)
    target = instance.target.as_built()
    if target != instance.target:  # The weights' layout follows the tiles alone, so it suits this code too.
        from tensorglass.compiler.pipeline import compile_cached

        program = compile_cached(instance.model, graph, signature, target, instance.options).main
    system = sys.platform if target.architecture == architecture() else "linux"
    facts = Header(
        instance.model,
        RELEASE,
        str(target),
        system,
        target.architecture,
        abi.VERSION,
        len(graph.nodes),
        instance.options.precision,
        any(isinstance(step, HostStep) for step in program.steps),
    )
    with instance.turn.held:
        state = instance.state_block.tobytes()
    write_engine(
        path,
        facts,
        Interface(parameters, result, signature),
        graph,
        program,
        instance.weight_block.data,
        {"state": state, **more},
    )


def _refuse_host_steps(program: Program) -> None:
    steps = [step for step in program.steps if isinstance(step, HostStep) and isinstance(step.function, int)]
    fallbacks = [f"  {step.sources[0]}: {step.reason}" for step in steps if step.reason]
    lines = fallbacks or [f"  {step.sources[0]}: its value is no tensor that kernels can hold" for step in steps]
    if lines:
        shown = lines[:20] + [f"  and {len(lines) - 20} more"] * (len(lines) > 20)
        raise UnsupportedOperator("\n".join(["The engine can't be saved, since it needs PyTorch for:", *shown]))
