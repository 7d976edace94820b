"""Joins the CUDA target, PyTorch's driver and the runtime. It is imported only for a GPU."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

from tensorglass.backends.cuda.jit import OPTIONS, compile_cubin, import_triton, is_interpreting, load_function
from tensorglass.backends.cuda.kernels.writer import stored_as
from tensorglass.backends.cuda.runtime.driver import DeviceDriver, KernelLauncher
from tensorglass.backends.cuda.runtime.runner import DeviceRunner
from tensorglass.backends.cuda.target import PROVEN_ON_HARDWARE, CudaTarget
from tensorglass.errors import TensorglassWarning, UnsupportedSystem
from tensorglass.ir.sizes import Symbol
from tensorglass.ir.types import DType
from tensorglass.program.program import Code, KernelStep, Program
from tensorglass.program.signature import Signature
from tensorglass.runtime.host import Host

try:
    from tensorglass.backends.cuda.runtime import torch_driver as driver
    from tensorglass.runtime.pytorch.tensors import TORCH_DTYPES
except ModuleNotFoundError:
    raise UnsupportedSystem("CUDA needs PyTorch. An engine file runs without it, with target='cpu'.") from None


def make_device_runner(
    model: str, program: Program, signature: Signature, host: Host | None, limit: int | None, target: CudaTarget
) -> DeviceRunner:
    """With no GPU, the kernels are compiled for the one that was named, which finds now what would fail there."""
    import_triton()
    if target.capability and not is_interpreting() and not driver.has_gpu():
        cubins_of(program, target.capability)
    return DeviceRunner(model, program, signature, host, limit, functools.partial(_start_driver, target))


def cubins_of(program: Program, capability: int) -> dict[str, bytes]:
    code = {x.symbol: x for x in program.code}
    steps = {x.symbol: x for x in program.steps if isinstance(x, KernelStep) and not x.is_library}
    types = {symbol: [program.buffers[n].type.dtype for n in step.buffers] for symbol, step in steps.items()}
    return {symbol: compile_cubin(code[symbol], dtypes, capability).asm["cubin"] for symbol, dtypes in types.items()}


def _start_driver(target: CudaTarget) -> DeviceDriver:
    made = driver.make_driver(target.device, target.deterministic, is_interpreting(), load_kernel)
    if not PROVEN_ON_HARDWARE:
        _warn_once()
    return made


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        "The CUDA target is experimental: it has not yet been run on a GPU. An engine that was compiled from "
        "PyTorch in this process checks its first result against PyTorch's.",
        TensorglassWarning,
        stacklevel=2,
    )


def load_kernel(code: Code, dtypes: Sequence[DType]) -> KernelLauncher:
    function, types = load_function(code), [TORCH_DTYPES[stored_as(x)] for x in (*dtypes, DType.I64)]

    def launch(buffers: Sequence[Any], faults: Any, sizes: dict[Symbol, int], tasks: int) -> None:
        function[(tasks,)](
            *(x.view(dtype) for x, dtype in zip((*buffers, faults), types, strict=True)), *sizes.values(), **OPTIONS
        )

    return launch
