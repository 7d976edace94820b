"""Runs LLVM on a finished module, to give an object file, assembly or optimized IR."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding as llvm
from llvmlite.binding import ffi

from tensorglass.backends.cpu.builder.function import Module
from tensorglass.backends.cpu.isa import CpuTarget
from tensorglass.system.locks import Lock
from tensorglass.system.platform import architecture

# Held while writing or optimizing IR. Optimizing is many short calls of LLVM, after each of which the thread would wait
# milliseconds for the GIL if another were writing IR. So threads overlap only in code generation, one long call.
ir_lock = Lock()
_idle_machines: dict[CpuTarget, list[Any]] = {}


@contextmanager
def _machine(target: CpuTarget) -> Iterator[Any]:
    """Lend one of LLVM's target machines for `target`. Each serves one compilation at a time."""
    with ir_lock.held:
        idle = _idle_machines.setdefault(target, [])
        machine = idle.pop() if idle else _create_machine(target)
    yield machine
    idle.append(machine)


def _create_machine(target: CpuTarget) -> Any:
    _initialize_llvm()
    native = target.architecture == architecture()
    triple = llvm.get_process_triple() if native else f"{target.architecture}-unknown-linux-gnu"
    # A baseline processor plus named features, so that the code runs wherever those features are.
    # The A72 is baseline Armv8 too, but out of order. Scheduled for "generic", the 8x12 microkernel spills.
    cpu = "x86-64" if target.architecture == "x86_64" else "cortex-a72"
    # Without this hint LLVM splits `vpdpwssd` in two, to shorten a latency that the other accumulators already hide.
    hints = ("fast-dpwssd",) if target.architecture == "x86_64" else ()
    features = ",".join(f"+{name}" for name in (*target.features, *hints))
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, 2, "pic", "small")


@functools.cache
def _initialize_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _optimized(text: str, machine: Any) -> Any:
    """Parse a module into an LLVM context of its own, verify it and optimize it.

    The emitters have already vectorized and unrolled the code, so only clean-up passes run.
    """
    parsed = llvm.parse_assembly(text, llvm.create_context())
    parsed.triple = machine.triple
    parsed.data_layout = str(machine.target_data)
    parsed.verify()
    pass_builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))
    with pass_builder, llvm.create_new_module_pass_manager() as passes:
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(parsed, pass_builder)
    return parsed


def object_file(module: Module) -> bytes:
    return _object_file(module.text(), module.target)


# Layers that differ only in their symbolic sizes have the same IR, and are near each other in a model.
@functools.lru_cache(maxsize=64)
def _object_file(text: str, target: CpuTarget) -> bytes:
    with _machine(target) as machine:
        with ir_lock.held:
            parsed = _optimized(text, machine)
        buffer = _generate_code(machine, parsed)
    with ir_lock.held:
        image = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        del parsed  # Freeing it calls LLVM too.
    return image


def _generate_code(machine: Any, parsed: Any) -> Any:
    """Run LLVM's code generator, alongside any other thread's, and return a memory buffer with the object file.

    llvmlite's `emit_object` holds one lock for the whole process. LLVM needs none between compilations that share
    neither a context nor a target machine, so this calls the C function under that lock's wrapper.
    """
    locked = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    emit = getattr(locked, "_cfn", locked)
    as_object_file = 1
    error = ctypes.c_char_p()
    buffer = emit(machine, parsed, as_object_file, ctypes.byref(error))
    if not buffer:
        raise RuntimeError(f"LLVM could not generate code: {error.value!r}")
    return buffer


def llvm_ir(module: Module) -> str:
    with _machine(module.target) as machine:
        return str(_optimized(module.text(), machine))


def assembly(module: Module) -> str:
    with _machine(module.target) as machine:
        return str(machine.emit_assembly(_optimized(module.text(), machine)))
