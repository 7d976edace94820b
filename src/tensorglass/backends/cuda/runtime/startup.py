"""Gets a program ready for a GPU: checks that Triton can compile it, and starts the driver."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from tensorglass.backends.cuda.driver import DeviceDriver, KernelLauncher
from tensorglass.backends.cuda.jit import OPTIONS, compile_cubin, is_interpreting, load_function, require_triton
from tensorglass.backends.cuda.kernels.writer import storage_type
from tensorglass.backends.cuda.runtime import torch_driver
from tensorglass.errors import TensorglassWarning, UnsupportedSystem
from tensorglass.ir.sizes import Symbol
from tensorglass.ir.types import DType
from tensorglass.program.program import Code, KernelStep, Program
from tensorglass.runtime.pytorch.tensors import TORCH_DTYPES

# Once `make gpu-check` has passed on a GPU, engines need no longer warn and check their first result.
PROVEN_ON_HARDWARE = False


def check_compiles(program: Program, capability: int | None) -> None:
    """Compile the program's kernels for `capability` if this machine has no GPU, to find now what would fail on one."""
    require_triton()
    if capability and not is_interpreting() and not torch_driver.has_gpu():
        try:
            cubins_of(program, capability)
        except MemoryError:
            raise
        except Exception as error:  # Triton and the tools that it runs raise many kinds.
            raise UnsupportedSystem(f"This Triton can't compile the kernels for sm_{capability}: {error}") from error


def cubins_of(program: Program, capability: int) -> dict[str, bytes]:
    """Compile each of a program's Triton kernels for a compute capability, and return the cubins by symbol."""
    code = {x.symbol: x for x in program.code}
    steps = {x.symbol: x for x in program.steps if isinstance(x, KernelStep) and not x.is_library}
    cubins = {}
    for symbol, step in steps.items():
        dtypes = [program.buffers[n].type.dtype for n in step.buffers]
        cubins[symbol] = compile_cubin(code[symbol], dtypes, capability).asm["cubin"]
    return cubins


def deferred_driver(device: int, deterministic: bool) -> Callable[[], DeviceDriver]:
    """Give a function that starts the driver, so that a program can be compiled and saved with no GPU."""

    def start() -> DeviceDriver:
        driver = torch_driver.make_driver(device, deterministic, is_interpreting(), load_kernel)
        if not PROVEN_ON_HARDWARE:
            _warn_once()
        return driver

    return start


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        "The CUDA target is experimental: it has not yet been run on a GPU. An engine that was compiled from "
        "PyTorch in this process checks its first result against PyTorch's.",
        TensorglassWarning,
        stacklevel=2,
    )


def load_kernel(code: Code, dtypes: Sequence[DType]) -> KernelLauncher:
    """Turn a kernel's source into a function that launches it on untyped memory."""
    function = load_function(code)
    types = [TORCH_DTYPES[storage_type(x)] for x in (*dtypes, DType.I64)]  # The fault record is last.

    def launch(buffers: Sequence[Any], faults: Any, sizes: dict[Symbol, int], tasks: int) -> None:
        typed = [x.view(dtype) for x, dtype in zip((*buffers, faults), types, strict=True)]
        function[(tasks,)](*typed, *sizes.values(), **OPTIONS)

    return launch
