"""Runs LLVM on a finished module, to give an object file, assembly or optimized IR."""

import functools
from contextlib import ExitStack
from typing import Any

from llvmlite import binding as llvm

from tensorglass.backends.cpu.builder.function import Module
from tensorglass.backends.cpu.isa import CpuTarget
from tensorglass.system.locks import Lock
from tensorglass.system.platform import architecture

# A target machine and its pass builder serve one compilation at a time.
_lock = Lock()
# Held while writing or optimizing IR. Optimizing is many short calls of LLVM, after each of which the thread would wait
# milliseconds for the GIL if another were writing IR. So that one waits for code generation, which is one long call.
ir_lock = Lock()


@functools.cache
def _machine(target: CpuTarget) -> tuple[Any, Any]:
    """Create LLVM's target machine for `target`, and a pass builder for that machine."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    native = target.architecture == architecture()
    triple = llvm.get_process_triple() if native else f"{target.architecture}-unknown-linux-gnu"
    # A baseline processor plus named features, so that the code runs wherever those features are.
    # The A72 is baseline Armv8 too, but out of order. Scheduled for "generic", the 8x12 microkernel spills.
    cpu = "x86-64" if target.architecture == "x86_64" else "cortex-a72"
    features = ",".join(f"+{name}" for name in target.features)
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, 2, "pic", "small")
    return machine, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))


def _optimized(text: str, target: CpuTarget) -> tuple[Any, Any]:
    """Parse, verify and optimize a module, and return the target machine and the result.

    The emitters have already vectorized and unrolled the code, so only clean-up passes run.
    """
    machine, pass_builder = _machine(target)
    parsed = llvm.parse_assembly(text, llvm.create_context())
    parsed.triple = machine.triple
    parsed.data_layout = str(machine.target_data)
    parsed.verify()
    with llvm.create_new_module_pass_manager() as passes:
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, pass_builder)
    return machine, parsed


def object_file(module: Module) -> bytes:
    return _object_file(module.text(), module.target)


# Layers that differ only in their symbolic sizes have the same IR, and are near each other in a model.
@functools.lru_cache(maxsize=64)
def _object_file(text: str, target: CpuTarget) -> bytes:
    with ExitStack() as until_emitted:
        with ir_lock.held:
            until_emitted.enter_context(_lock.held)
            machine, parsed = _optimized(text, target)
        image = bytes(machine.emit_object(parsed))
        del parsed  # Freeing it calls LLVM, which would later mean waiting for another thread's kernel.
    return image


def llvm_ir(module: Module) -> str:
    with _lock.held:
        _, parsed = _optimized(module.text(), module.target)
        return str(parsed)


def assembly(module: Module) -> str:
    with _lock.held:
        machine, parsed = _optimized(module.text(), module.target)
        return str(machine.emit_assembly(parsed))
