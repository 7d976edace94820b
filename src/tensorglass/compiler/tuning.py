"""`tune=True`: has the backend time a few ways to block each kernel, and keeps the winners in the cache."""

from collections.abc import Callable
from dataclasses import replace

from tensorglass.backends.interface import Tuner
from tensorglass.compiler.cache import digest, shared_cache
from tensorglass.compiler.job import Job
from tensorglass.compiler.keys import machine_parts
from tensorglass.events import tracing
from tensorglass.events.events import Kind
from tensorglass.program.encoding import encode
from tensorglass.program.program import Program
from tensorglass.schedule.kernels import MatMulKernel
from tensorglass.schedule.lowering import Launch
from tensorglass.schedule.scheduler import Schedule
from tensorglass.system.platform import processor_name

# Of the launches that share a kernel, this many are timed, each with its own weights.
MAX_LAUNCHES = 4


@tracing.span(Kind.COMPILE, "tune")
def tuned(schedule: Schedule, job: Job, build: Callable[[Schedule], Program]) -> Schedule:
    """Give each of a schedule's kernels its fastest blocking. `build` makes a program from some of its launches."""
    if (tuner := job.backend.tuner()) is None:
        return schedule
    groups: dict[object, list[Launch]] = {}
    for launch in schedule.launches:
        groups.setdefault(_identity(launch), []).append(launch)
    winners = {
        identity: _best_blocking(replace(schedule, launches=launches[:MAX_LAUNCHES]), tuner, job, build)
        for identity, launches in groups.items()
    }
    return replace(schedule, launches=[_blocked(x, winners[_identity(x)]) for x in schedule.launches])


def _best_blocking(sample: Schedule, tuner: Tuner, job: Job, build: Callable[[Schedule], Program]) -> int | None:
    """Time the launches of `sample`, which share a kernel, under each candidate. None if there is no choice."""
    first = sample.launches[0]
    candidates = tuner.candidates(first.kernel, same_bits=job.options.deterministic) if first.kernel else []
    if not candidates:
        return None
    threads = job.options.thread_count()

    def program_with(blocking: int) -> Program:
        # Only the steps themselves run, whatever branches they are in.
        return build(replace(sample, launches=[replace(_blocked(x, blocking), path=()) for x in sample.launches]))

    def race() -> int:
        return tuner.fastest({blocking: program_with(blocking) for blocking in candidates}, threads)

    key = {
        "tuning": processor_name(),
        "attributes": digest(encode(_identity(first))),
        "options": f"threads={threads} among {candidates}",
        **machine_parts(job.backend),
    }
    return shared_cache().get(key, (), race)


def _identity(launch: Launch) -> object:
    """Give what two launches have in common if they share their code."""
    return launch.kernel, tuple(node.dtype for node in launch.buffers)


def _blocked(launch: Launch, blocking: int | None) -> Launch:
    if blocking is None:
        return launch
    assert isinstance(launch.kernel, MatMulKernel)
    return replace(launch, kernel=replace(launch.kernel, blocking=blocking))
