"""Finds readable listings for the code in a compiled program.

A program holds only object code, so its kernels are generated again from its graph. A listing counts only if the object
code that comes with it equals the program's, byte for byte. An equal symbol is not enough: another version of LLVM or
other CPU features make other code of the same IR, and a helper's symbol is no digest.
"""

from collections.abc import Iterator
from dataclasses import replace

from tensorglass.backends.interface import Backend, Listing
from tensorglass.compiler.code import compile_kernel
from tensorglass.compiler.driver import schedule_of
from tensorglass.engine.instance import Instance
from tensorglass.ir.types import DType
from tensorglass.program.program import KernelStep
from tensorglass.schedule.kernels import Kernel, MatMulKernel

# A kernel, with the types of its buffers.
TypedKernel = tuple[Kernel, tuple[DType, ...]]


def listings_of(instance: Instance) -> dict[str, Listing]:
    """Give the listings of an instance's kernels and helpers by symbol, but for those that can't be reproduced."""
    program = instance.runner.program
    backend = instance.backend
    launches = schedule_of(instance).launches
    kernels = dict.fromkeys((x.kernel, tuple(node.dtype for node in x.buffers)) for x in launches if x.kernel)
    missing = {step.symbol for step in program.steps if isinstance(step, KernelStep)}
    images = {code.symbol: code.image for code in program.code}
    found = {}
    for kernel, dtypes in _with_each_blocking(list(kernels), backend):
        if not missing:
            break
        listings = {x.symbol: x for x in backend.listings(kernel, dtypes)}
        if missing.isdisjoint(listings):
            continue
        missing -= listings.keys()
        compiled = compile_kernel(kernel, dtypes, backend)
        for code in (*compiled.helpers, compiled.code):
            if images.get(code.symbol) == code.image:
                found[code.symbol] = listings[code.symbol]
    return found


def _with_each_blocking(kernels: list[TypedKernel], backend: Backend) -> Iterator[TypedKernel]:
    """Yield the kernels as they are, and then in each other form that tuning may have chosen.

    A program does not record its blockings, and tuning again might choose others.
    """
    yield from kernels
    if (tuner := backend.tuner()) is None:
        return
    for kernel, dtypes in kernels:
        for blocking in tuner.candidates(kernel, same_bits=False):
            assert isinstance(kernel, MatMulKernel)
            if blocking != kernel.blocking:
                yield replace(kernel, blocking=blocking), dtypes
