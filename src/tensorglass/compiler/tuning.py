"""`tune=True`: times a few ways to cut each product into blocks, and keeps the winners in the cache."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import replace

from tensorglass.backends.cpu.isa import CpuTarget
from tensorglass.backends.cpu.kernels.matmul import BLOCKINGS
from tensorglass.compiler.cache import digest, shared_cache
from tensorglass.compiler.keys import machine_parts
from tensorglass.errors import TensorglassError
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.ir.sizes import Symbol, typical, variables
from tensorglass.memory.planner import aligned
from tensorglass.program.encoding import encode
from tensorglass.program.program import Program
from tensorglass.runtime.native.executable import NativeExecutable
from tensorglass.schedule.kernels import ConvolutionKernel, MatMulKernel
from tensorglass.schedule.lowering import Launch
from tensorglass.schedule.scheduler import Schedule
from tensorglass.system.pages import Pages
from tensorglass.system.platform import processor_name

# The candidates take turns, so that the machine's moods fall on all alike.
ROUNDS = 9
# A smaller gain than this is not told from noise, and the default stays.
MIN_GAIN = 1.02
# Of the launches that share a kernel, this many are timed, each with its own weights.
MAX_LAUNCHES = 4


@tracing.span(Kind.COMPILE, "tune")
def tuned(
    schedule: Schedule, target: CpuTarget, threads: int, same_bits: bool, assemble: Callable[[Schedule], Program]
) -> Schedule:
    """With `same_bits`, only the candidates that keep the order of sums are tried."""
    candidates = [n for n, (_, depth) in enumerate(BLOCKINGS) if not same_bits or depth == BLOCKINGS[0][1]]
    groups: dict[object, list[Launch]] = {}
    for launch in schedule.launches:
        if type(launch.kernel) in (MatMulKernel, ConvolutionKernel):
            groups.setdefault(_identity(launch), []).append(launch)

    def race(launches: list[Launch]) -> int:
        programs = {
            n: assemble(replace(schedule, launches=[replace(_blocked(x, n), path=()) for x in launches[:MAX_LAUNCHES]]))
            for n in candidates
        }
        return _fastest(programs, threads)

    winners = {}
    for identity, launches in groups.items():
        key = {
            "tuning": processor_name(),
            "attributes": digest(encode(identity)),
            "options": f"threads={threads} among {candidates}",
        }
        winners[identity] = shared_cache().get(key | machine_parts(target), (), functools.partial(race, launches))
    chosen = [_blocked(x, winners[_identity(x)]) if _identity(x) in winners else x for x in schedule.launches]
    return replace(schedule, launches=chosen)


def _identity(launch: Launch) -> object:
    return launch.kernel, tuple(node.dtype for node in launch.buffers)


def _blocked(launch: Launch, blocking: int) -> Launch:
    assert isinstance(launch.kernel, MatMulKernel)
    return replace(launch, kernel=replace(launch.kernel, blocking=blocking))


def _fastest(programs: dict[int, Program], threads: int) -> int:
    """On zeros, at the example's sizes. Only the steps themselves run, whatever branches they are in."""
    runs, memories = {}, dict[tuple[int, int], Pages]()
    for candidate, program in programs.items():
        sizes = variables(*(x.type.nbytes for x in program.buffers))
        symbols = {*sizes, *(symbol for step in program.steps for symbol in getattr(step, "sizes", ()))}
        executable = NativeExecutable(program)
        layout = executable.layout(
            {x: x.hint for x in symbols if isinstance(x, Symbol)}, threads, separate_buffers=True
        )
        used, addresses = {n for step in program.steps for n in (*step.buffers, *getattr(step, "scratch", ()))}, []
        for n, buffer in enumerate(program.buffers):
            size = (aligned(typical(buffer.type.nbytes)) * (threads if buffer.key else 1)) * (n in used)
            if (n, size) not in memories:
                memories[n, size] = Pages(size)
                memories[n, size].bytes[:] = 0  # Untouched pages would all be one page, and always in the cache.
            addresses.append(memories[n, size].address)
        runs[candidate] = executable, executable.begin(layout, 0, 0, addresses, arena=0)
    times: dict[int, list[float]] = {candidate: [] for candidate in programs}
    for _ in range(ROUNDS):
        for candidate, (executable, frame) in runs.items():
            start = time.perf_counter()
            with contextlib.suppress(TensorglassError):  # An epilogue may divide by one of the zeros.
                executable.run(frame, 0, executable.steps)
            times[candidate].append(time.perf_counter() - start)
    gains = {n: statistics.median(usual / own for usual, own in zip(times[0], times[n], strict=True)) for n in times}
    best = max(gains, key=gains.__getitem__)
    return best if gains[best] >= MIN_GAIN else 0
