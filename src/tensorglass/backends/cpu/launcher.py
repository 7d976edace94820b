"""The native half of the runtime: the loop over a program's steps, and the thread team.

A parallel step's tasks are dealt out in one stretch per thread. A thread takes from the front of its own stretch, so
it tends to meet the same data in each step, and then steals from the back of the others. The caller waits for the
tasks and never for the threads, so a thread that is asleep or descheduled holds nobody up unless it is in a task.
"""

import time
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Integer, Module, Pointer, Value
from tensorglass.ir.types import DType
from tensorglass.program.abi import (
    FINGERPRINT,
    ON_FAULT,
    RUN,
    TASK_BITS,
    TRAPPED_RUN,
    WORD,
    WORKER,
    CallField,
    PoolField,
    StepField,
    StepKind,
    Timestamp,
    TrapField,
    WorkerField,
)

# A pause takes 10 to 50 ns, so an idle worker is asleep within a millisecond, yet is awake for a back-to-back call.
SPINS_BEFORE_SLEEP = 1 << 14
# Now and then a spinning thread offers its core, in case the thread that it waits for needs it.
SPINS_PER_YIELD = 1 << 9

_DRAIN, _SHARE, _TRAP = "tensorglass_drain", "tensorglass_share", "tensorglass_trap"
_TASK_MASK = (1 << TASK_BITS) - 1


@dataclass(frozen=True)
class Launcher(Helper):
    @property
    def symbol(self) -> str:
        return RUN

    def define(self, module: Module) -> None:
        for symbol, parameters, emit in (
            (_DRAIN, 2, _drain),
            (_SHARE, 6, _share),
            (WORKER, 1, _worker),
            (RUN, 1, _run),
            (TRAPPED_RUN, 2, _trapped_run),
            (ON_FAULT, 3, _on_fault),
            (FINGERPRINT, 2, _fingerprint),
        ):
            with module.function(symbol, parameters) as b:
                emit(b)


def _seat(team: Pointer, number: Integer) -> Pointer:
    return team + (number * int(WorkerField.WORDS) + int(PoolField.WORKERS))


def _spin(b: Builder, spins: Value) -> Value:
    b.pause()
    with b.when(b.equal((spins + 1) % SPINS_PER_YIELD, 0)):
        b.call("sched_yield")
    return spins + 1


def _drain(b: Builder) -> None:
    """`(team, me)`: do tasks of the current step until none is left to claim."""
    team, me = b.pointer(b.parameters[0]), b.parameters[1]
    threads = team.atomic_load(PoolField.THREADS)
    with b.loop(threads) as distance:
        seat, done, own = _seat(team, (me + distance) % threads), b.variable(0), b.equal(distance, 0)
        with b.forever() as break_if:
            word = seat.atomic_load(WorkerField.TASKS)
            first, end = word & _TASK_MASK, (word >> TASK_BITS) & _TASK_MASK
            # A late worker may be looking at the step of a call that has no scratch space for it.
            break_if((first >= end) | (me >= word >> 2 * TASK_BITS))
            with b.when(
                seat.compare_exchange(WorkerField.TASKS, word, b.where(own, word + 1, word - (1 << TASK_BITS)))
            ):
                # The step can't end while this task is open, so what is read from here on belongs to it.
                _stamp(b, _own_stamp(b, team, me), Timestamp.START, only_first=True)
                b.call(
                    team[PoolField.FUNCTION],
                    team[PoolField.CALL],
                    team[PoolField.ARGUMENTS],
                    b.where(own, first, end - 1),
                    me,
                )
                done.value += 1
        with b.when(done.value > 0):
            _stamp(b, _own_stamp(b, team, me), Timestamp.END)
            team.atomic_add(PoolField.REMAINING, -done.value)


def _share(b: Builder) -> None:
    """`(call, function, arguments, tasks, threads, stamp)`: run one step on the team."""
    call, function, arguments, tasks, threads, stamp = b.parameters
    team = b.pointer(b.pointer(call)[CallField.POOL])
    team[PoolField.FUNCTION], team[PoolField.CALL], team[PoolField.ARGUMENTS] = function, call, arguments
    team[PoolField.TRACE] = stamp
    team.atomic_store(PoolField.THREADS, threads, "release")
    team.atomic_store(PoolField.REMAINING, tasks, "release")
    with b.loop(threads) as number:
        first, end = (tasks * number + threads - 1) // threads, (tasks * (number + 1) + threads - 1) // threads
        _seat(team, number).atomic_store(
            WorkerField.TASKS, threads << 2 * TASK_BITS | end << TASK_BITS | first, "release"
        )
    with b.loop(threads, 1) as number:
        seat = _seat(team, number)
        seat.atomic_add(WorkerField.EPOCH, 1)
        with b.when(seat.atomic_load(WorkerField.ASLEEP) > 0):
            # Taking the mutex proves that the worker is either waiting or yet to look at the epoch.
            b.call("pthread_mutex_lock", seat + WorkerField.MUTEX)
            b.call("pthread_mutex_unlock", seat + WorkerField.MUTEX)
            b.call("pthread_cond_signal", seat + WorkerField.CONDITION)
    b.call(_DRAIN, team, 0)
    spins = b.variable(0)
    with b.forever() as break_if:
        break_if(b.equal(team.atomic_load(PoolField.REMAINING), 0))
        spins.value = _spin(b, spins.value)


def _worker(b: Builder) -> None:
    """`(seat)`: a worker's whole life."""
    seat, seen = b.pointer(b.parameters[0]), b.variable(0)

    def called() -> Value:
        return ~b.equal(seat.atomic_load(WorkerField.EPOCH), seen.value)

    with b.forever():
        spins = b.variable(0)
        with b.forever() as break_if:
            break_if(called() | (spins.value >= SPINS_BEFORE_SLEEP))
            spins.value = _spin(b, spins.value)
        with b.when(~called()):
            b.call("pthread_mutex_lock", seat + WorkerField.MUTEX)
            seat.atomic_store(WorkerField.ASLEEP, 1)
            with b.forever() as break_if:
                break_if(called())
                b.call("pthread_cond_wait", seat + WorkerField.CONDITION, seat + WorkerField.MUTEX)
            seat.atomic_store(WorkerField.ASLEEP, 0)
            b.call("pthread_mutex_unlock", seat + WorkerField.MUTEX)
        seen.value = seat.atomic_load(WorkerField.EPOCH)
        b.call(_DRAIN, seat[WorkerField.POOL], seat[WorkerField.NUMBER])


def _run(b: Builder) -> None:
    call = b.pointer(b.parameters[0])
    table, team, threads = b.pointer(call[CallField.TABLE]), b.pointer(call[CallField.POOL]), call[CallField.THREADS]
    step, has_team = b.variable(call[CallField.FIRST]), b.variable(b.constant(False, DType.BOOL))
    with b.forever() as break_if:
        break_if((step.value >= call[CallField.END]) | (call.atomic_load(CallField.STOP) > 0))
        row = table + step.value * len(StepField)
        kind, function, tasks, arguments = (
            row[StepField.KIND],
            row[StepField.FUNCTION],
            row[StepField.TASKS],
            table + row[StepField.ARGUMENTS],
        )
        break_if(b.equal(kind, StepKind.HOST))
        stamp = b.where(
            b.equal(call[CallField.TRACE], 0), 0, call[CallField.TRACE] + step.value * (len(Timestamp) * WORD)
        )
        _stamp(b, stamp, Timestamp.START)
        parallel = b.equal(kind, StepKind.PARALLEL)
        with b.when(parallel & ~has_team.value):
            has_team.value = team.compare_exchange(PoolField.BUSY, 0, 1)  # A caller that finds it busy runs alone.
        with b.if_else(parallel & has_team.value) as (shared, alone):
            with shared:
                b.call(_SHARE, call, function, arguments, tasks, b.minimum(threads, tasks), stamp)
            with alone, b.loop(b.where(b.equal(kind, StepKind.BRANCH), 0, tasks)) as task:
                b.call(function, call, arguments, task, 0)
        _stamp(b, stamp, Timestamp.JOINED)
        break_if(call[CallField.FAULT] > 0)
        step.value += 1
        with b.when(b.equal(kind, StepKind.BRANCH)):
            holds = b.pointer(call[arguments[0]] + arguments[1], DType.BOOL)[0]
            step.value = b.where(holds ^ (tasks > 0), function, step.value)
    with b.when(has_team.value):
        team.atomic_store(PoolField.BUSY, 0, "release")
    b.result = step.value


def _own_stamp(b: Builder, team: Pointer, me: Value) -> Value:
    stamp = team[PoolField.TRACE]
    return b.where(b.equal(stamp, 0), 0, stamp + me * b.pointer(team[PoolField.CALL])[CallField.TRACE_STRIDE])


def _stamp(b: Builder, stamp: Value, word: Timestamp, only_first: bool = False) -> None:
    with b.when(~b.equal(stamp, 0), likely=False), b.when(b.equal(b.pointer(stamp)[word], 0) | (not only_first)):
        now = b.stack_array(DType.I64, 2)
        b.call("clock_gettime", time.CLOCK_MONOTONIC, now)
        b.pointer(stamp)[word] = now[0] * 10**9 + now[1]


def _trapped_run(b: Builder) -> None:
    call, trap = b.parameters[0], b.pointer(b.parameters[1])
    b.global_word(_TRAP)[0], trap[TrapField.THREAD] = trap.address, b.call("pthread_self")
    stopped = b.variable(-1)
    with b.when(b.equal(b.set_jump(trap + TrapField.JUMP_BUFFER), 0)):
        stopped.value = b.call(RUN, call)
    trap[TrapField.THREAD], b.result = 0, stopped.value


def _on_fault(b: Builder) -> None:
    """`(signal, siginfo, context)`. Another thread's fault is not ours: it happens again, under the old handler."""
    number, trap = b.parameters[0] & 0xFF, b.pointer(b.global_word(_TRAP)[0])
    with b.when(b.equal(trap[TrapField.THREAD], b.call("pthread_self"))):
        trap[TrapField.ADDRESS] = b.pointer(b.parameters[1])[trap[TrapField.ADDRESS_IN_SIGINFO]]
        b.call("_longjmp", trap + TrapField.JUMP_BUFFER, 1)
    b.call("sigaction", number, trap + (number * int(TrapField.ACTION_WORDS) + int(TrapField.OLD_ACTIONS)), 0)


def _fingerprint(b: Builder) -> None:
    """`(addresses, count)`: a hash of the 32-bit words at those addresses."""
    addresses, count = b.pointer(b.parameters[0]), b.parameters[1]
    digest = b.variable(0)
    with b.loop(count) as n:
        word = b.convert(b.pointer(addresses[n], DType.I32)[0], DType.I64)
        digest.value = (digest.value + word) * 0x2545F4914F6CDD1D  # Odd, so no earlier word is ever shifted out.
    b.result = digest.value
