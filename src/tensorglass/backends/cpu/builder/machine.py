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

# Held while writing IR, and over each run of short calls of LLVM. After such a call the thread would wait milliseconds
# for the GIL if another were writing IR. So threads overlap in two long calls: optimizing and generating code.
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


@contextmanager
def _optimized(text: str, machine: Any) -> Iterator[Any]:
    """Parse a module into an LLVM context of its own, verify it, optimize it, and free it after the `with` block.

    The emitters have already vectorized and unrolled the code, so only clean-up passes run.
    """
    with ir_lock.held:
        context = llvm.create_context()
        parsed = llvm.parse_assembly(text, context)
        parsed.triple = machine.triple
        parsed.data_layout = str(machine.target_data)
        parsed.verify()
        tuning = llvm.create_pipeline_tuning_options(1)
        pass_builder = llvm.create_pass_builder(machine, tuning)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
    try:
        _unlocked(ffi.lib.LLVMPY_RunNewModulePassManager)(passes, parsed, pass_builder)
        yield parsed
    finally:
        with ir_lock.held:
            for resource in passes, pass_builder, tuning, parsed, context:
                resource.close()


def _unlocked(function: Any) -> Any:
    """Give the C function under llvmlite's wrapper, which holds one lock for the whole process.

    LLVM needs no lock between compilations that share neither a context nor a target machine.
    """
    return getattr(function, "_cfn", function)


def object_file(module: Module) -> bytes:
    with ir_lock.held:
        compilation = _compilation(module.text(), module.target)
    return compilation.object_file()


class _Compilation:
    """One module's way to machine code, which is made once however many threads ask for it."""

    def __init__(self, text: str, target: CpuTarget) -> None:
        self._text = text
        self._target = target
        self._image = b""
        self._lock = Lock()

    def object_file(self) -> bytes:
        with self._lock.held:
            if not self._image:
                with _machine(self._target) as machine, _optimized(self._text, machine) as parsed:
                    self._image = _generate_code(machine, parsed)
            return self._image


# Layers that differ only in the sizes that they take as arguments have the same IR, and are near each other in a model.
_compilation = functools.lru_cache(maxsize=64)(_Compilation)


def _generate_code(machine: Any, parsed: Any) -> bytes:
    """Run LLVM's code generator, alongside any other thread's, and return the object file."""
    as_object_file = 1
    error = ctypes.c_char_p()
    buffer = _unlocked(ffi.lib.LLVMPY_TargetMachineEmitToMemory)(machine, parsed, as_object_file, ctypes.byref(error))
    if not buffer:
        raise RuntimeError(f"LLVM could not generate code: {error.value!r}")
    with ir_lock.held:
        image = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return image


def llvm_ir(module: Module) -> str:
    with _machine(module.target) as machine, _optimized(module.text(), machine) as parsed:
        return str(parsed)


def assembly(module: Module) -> str:
    with _machine(module.target) as machine, _optimized(module.text(), machine) as parsed:
        return str(machine.emit_assembly(parsed))
