"""Times the ways to block a matmul or a convolution on this CPU."""

import contextlib
import statistics
import time
from collections.abc import Mapping

from tensorglass.backends.cpu.kernels.matmul import BLOCKINGS
from tensorglass.errors import TensorglassError
from tensorglass.ir.sizes import Symbol, typical, variables
from tensorglass.memory.planner import aligned
from tensorglass.program.program import KernelStep, Program
from tensorglass.runtime.native.executable import NativeExecutable
from tensorglass.runtime.native.frame import CallFrame
from tensorglass.schedule.kernels import BlockMatMulKernel, ConvolutionKernel, Kernel, MatMulKernel
from tensorglass.system.pages import Pages

# The candidates take turns, so that other load on the machine falls on all alike.
ROUNDS = 9
# A smaller gain than this is not told from noise, and the default stays.
MIN_GAIN = 1.02
DEFAULT_BLOCKING = 0

# Memory by a buffer's number and size. The candidates share it, so all find the caches in the same state.
Memories = dict[tuple[int, int], Pages]


class CpuTuner:
    """The autotuner of the matmul's cache blocking. A candidate is an index into `BLOCKINGS`."""

    def candidates(self, kernel: Kernel, same_bits: bool) -> list[int]:
        """List the blockings to try for a kernel.

        With `same_bits`, only those that cut K as the default does are listed, since others round differently.
        """
        if isinstance(kernel, MatMulKernel) and kernel.groups:  # On zeros, all of its row blocks are empty.
            return []
        if isinstance(kernel, BlockMatMulKernel):
            return list(range(len(BLOCKINGS)))  # It adds its blocks in one order, however K is cut.
        if type(kernel) not in (MatMulKernel, ConvolutionKernel):
            return []
        _, default_k = BLOCKINGS[DEFAULT_BLOCKING]
        return [n for n, (_, k) in enumerate(BLOCKINGS) if not same_bits or k == default_k]

    def fastest(self, programs: Mapping[int, Program], threads: int) -> int:
        """Time each candidate's program and return the fastest, or the default if none clearly beats it."""
        memories: Memories = {}
        runs = {candidate: _on_zeros(program, threads, memories) for candidate, program in programs.items()}
        times: dict[int, list[float]] = {candidate: [] for candidate in programs}
        for _ in range(ROUNDS):
            for candidate, (executable, frame) in runs.items():
                start = time.perf_counter()
                with contextlib.suppress(TensorglassError):  # An epilogue may divide by one of the zeros.
                    executable.run(frame, 0, executable.steps)
                times[candidate].append(time.perf_counter() - start)

        def gain(candidate: int) -> float:
            pairs = zip(times[DEFAULT_BLOCKING], times[candidate], strict=True)
            return statistics.median(usual / own for usual, own in pairs)

        best = max(times, key=gain)
        return best if gain(best) >= MIN_GAIN else DEFAULT_BLOCKING


def _on_zeros(program: Program, threads: int, memories: Memories) -> tuple[NativeExecutable, CallFrame]:
    """Get a program ready to run at the example's sizes, with zeros in every buffer that its steps use."""
    steps = [step for step in program.steps if isinstance(step, KernelStep)]
    symbols = variables(*(x.type.nbytes for x in program.buffers), *(x for step in steps for x in step.sizes))
    executable = NativeExecutable(program)
    layout = executable.layout({x: x.hint for x in symbols if isinstance(x, Symbol)}, threads, separate_buffers=True)
    used = {n for step in steps for n in (*step.buffers, *step.scratch)}
    addresses = []
    for n, buffer in enumerate(program.buffers):
        copies = threads if buffer.key else 1  # Scratch space is held once for each thread.
        size = aligned(typical(buffer.type.nbytes)) * copies if n in used else 0
        if (n, size) not in memories:
            memories[n, size] = Pages(size)
            memories[n, size].bytes[:] = 0  # Untouched pages would all be one page, and always in the cache.
        addresses.append(memories[n, size].address)
    return executable, executable.begin(layout, 0, 0, addresses, arena=(0, 0))
