"""Generates the native half of the runtime: the loop over a program's steps, and a work-stealing thread pool.

A parallel step's tasks are split into one contiguous range per thread. A thread takes from the front of its own range,
so it tends to meet the same data in each step, and then steals from the back of the others. The caller is worker 0.
It waits for the tasks and never for the threads, so a thread that is asleep or descheduled delays the step only if it
is inside a task. `program/abi.py` lays out the records that this code reads.
"""

import time
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Integer, Module, Pointer, StackSlot, Value
from tensorglass.backends.cpu.sizing import emit_run_tape, emit_size_step
from tensorglass.ir.types import DType
from tensorglass.program.abi import (
    FINGERPRINT,
    ON_FAULT,
    RUN,
    RUN_TAPE,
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
# Now and then a spinning thread yields its core, in case the thread that it waits for needs it.
SPINS_PER_YIELD = 1 << 9
# Ctrl-C seems immediate after this long, and a return to Python costs a ten-thousandth of it.
NANOSECONDS_BETWEEN_PAUSES = 50_000_000

_RUN_TASKS = "tensorglass_drain"
_RUN_PARALLEL_STEP = "tensorglass_share"
_ACTIVE_TRAP = "tensorglass_trap"
_TASK_MASK = (1 << TASK_BITS) - 1


@dataclass(frozen=True)
class Launcher(Helper):
    """The object file with the runtime's native entry points: the step loop, the workers and the fault handler."""

    @property
    def symbol(self) -> str:
        return RUN

    def define(self, module: Module) -> None:
        for symbol, parameters, emit in (
            (_RUN_TASKS, 2, _emit_run_tasks),
            (_RUN_PARALLEL_STEP, 6, _emit_run_parallel_step),
            (WORKER, 1, _emit_worker),
            (RUN_TAPE, 4, emit_run_tape),
            (RUN, 1, _emit_run),
            (TRAPPED_RUN, 2, _emit_trapped_run),
            (ON_FAULT, 3, _emit_on_fault),
            (FINGERPRINT, 2, _emit_fingerprint),
        ):
            with module.function(symbol, parameters) as b:
                emit(b)


def _worker_record(pool: Pointer, index: Integer) -> Pointer:
    return pool + (index * int(WorkerField.WORDS) + int(PoolField.WORKERS))


def _spin(b: Builder, spins: Value) -> Value:
    """Emit one iteration of a spin-wait, and return the new count of iterations."""
    b.pause()
    with b.when(b.equal((spins + 1) % SPINS_PER_YIELD, 0)):
        b.call("sched_yield")
    return spins + 1


def _emit_run_tasks(b: Builder) -> None:
    """Emit `run_tasks(pool, thread)`, which runs the thread's own tasks of the current step, then steals the rest."""
    pool = b.pointer(b.parameters[0])
    thread = b.parameters[1]
    threads = pool.atomic_load(PoolField.THREADS)
    with b.loop(threads) as distance:
        owner = _worker_record(pool, (thread + distance) % threads)
        completed = b.variable(0)
        is_own_queue = b.equal(distance, 0)
        with b.forever() as break_if:
            queue = owner.atomic_load(WorkerField.TASKS)
            first = queue & _TASK_MASK
            end = (queue >> TASK_BITS) & _TASK_MASK
            is_empty = first >= end
            # A late worker may be looking at the step of a call that has no scratch space for it.
            is_excluded = thread >= (queue >> 2 * TASK_BITS)
            break_if(is_empty | is_excluded)
            queue_after_claim = b.where(is_own_queue, queue + 1, queue - (1 << TASK_BITS))
            with b.when(owner.compare_exchange(WorkerField.TASKS, queue, queue_after_claim)):
                # The step can't end while this task is open, so what is read from here on belongs to it.
                _record_time(b, _thread_timestamps(b, pool, thread), Timestamp.START, overwrite=False)
                function = pool[PoolField.FUNCTION]
                call = pool[PoolField.CALL]
                arguments = pool[PoolField.ARGUMENTS]
                task = b.where(is_own_queue, first, end - 1)
                b.call(function, call, arguments, task, thread)
                completed.value += 1
        with b.when(completed.value > 0):
            _record_time(b, _thread_timestamps(b, pool, thread), Timestamp.END)
            pool.atomic_add(PoolField.REMAINING, -completed.value)


def _emit_run_parallel_step(b: Builder) -> None:
    """Emit the function that runs one step on the thread pool.

    It publishes the step, fills each worker's queue, wakes the workers, runs tasks itself and waits for the last task.
    """
    call, function, arguments, tasks, threads, timestamps = b.parameters
    pool = b.pointer(b.pointer(call)[CallField.POOL])
    pool[PoolField.FUNCTION] = function
    pool[PoolField.CALL] = call
    pool[PoolField.ARGUMENTS] = arguments
    pool[PoolField.TRACE] = timestamps
    pool.atomic_store(PoolField.THREADS, threads, "release")
    pool.atomic_store(PoolField.REMAINING, tasks, "release")
    with b.loop(threads) as index:
        first = (tasks * index + threads - 1) // threads
        end = (tasks * (index + 1) + threads - 1) // threads
        worker = _worker_record(pool, index)
        queue = threads << 2 * TASK_BITS | end << TASK_BITS | first
        worker.atomic_store(WorkerField.TASKS, queue, "release")
    with b.loop(threads, start=1) as index:
        _wake(b, _worker_record(pool, index))
    b.call(_RUN_TASKS, pool, 0)
    spins = b.variable(0)
    with b.forever() as break_if:
        break_if(b.equal(pool.atomic_load(PoolField.REMAINING), 0))
        spins.value = _spin(b, spins.value)


def _wake(b: Builder, worker: Pointer) -> None:
    """Tell a worker that there is a new step, by advancing its epoch, and signal it if it is asleep."""
    worker.atomic_add(WorkerField.EPOCH, 1)
    with b.when(worker.atomic_load(WorkerField.ASLEEP) > 0):
        # Taking the mutex proves that the worker is either waiting or yet to look at the epoch.
        b.call("pthread_mutex_lock", worker + WorkerField.MUTEX)
        b.call("pthread_mutex_unlock", worker + WorkerField.MUTEX)
        b.call("pthread_cond_signal", worker + WorkerField.CONDITION)


def _emit_worker(b: Builder) -> None:
    """Emit a worker thread's main loop: wait for a step, first spinning and then asleep, and run its tasks."""
    worker = b.pointer(b.parameters[0])
    last_epoch = b.variable(0)

    def has_new_step() -> Value:
        return ~b.equal(worker.atomic_load(WorkerField.EPOCH), last_epoch.value)

    with b.forever():
        spins = b.variable(0)
        with b.forever() as break_if:
            break_if(has_new_step() | (spins.value >= SPINS_BEFORE_SLEEP))
            spins.value = _spin(b, spins.value)
        with b.when(~has_new_step()):
            b.call("pthread_mutex_lock", worker + WorkerField.MUTEX)
            worker.atomic_store(WorkerField.ASLEEP, 1)
            with b.forever() as break_if:
                break_if(has_new_step())
                b.call("pthread_cond_wait", worker + WorkerField.CONDITION, worker + WorkerField.MUTEX)
            worker.atomic_store(WorkerField.ASLEEP, 0)
            b.call("pthread_mutex_unlock", worker + WorkerField.MUTEX)
        last_epoch.value = worker.atomic_load(WorkerField.EPOCH)
        b.call(_RUN_TASKS, worker[WorkerField.POOL], worker[WorkerField.NUMBER])


def _emit_run(b: Builder) -> None:
    """Emit `run(call)`, which executes the call's range of steps and returns the number of the step where it stopped.

    It stops early at a host step, after a failed check, when the call's STOP flag is set, and to pause. Under a
    profile it also stops after each jump backwards, since the next iteration would overwrite the timestamps.
    """
    call = b.pointer(b.parameters[0])
    table = b.pointer(call[CallField.TABLE])
    pool = b.pointer(call[CallField.POOL])
    threads = call[CallField.THREADS]
    step = b.variable(call[CallField.FIRST])
    owns_pool = b.variable(b.constant(False, DType.BOOL))
    started = b.variable(0)
    with b.forever() as break_if:
        is_outside = (step.value < call[CallField.FIRST]) | (step.value >= call[CallField.END])
        break_if(is_outside | (call.atomic_load(CallField.STOP) > 0))
        break_if(_is_time_to_pause(b, call, step.value, started))
        row = table + step.value * len(StepField)
        kind = row[StepField.KIND]
        function = row[StepField.FUNCTION]
        tasks = row[StepField.TASKS]
        arguments = table + row[StepField.ARGUMENTS]
        break_if(b.equal(kind, StepKind.HOST))

        is_untraced = b.equal(call[CallField.TRACE], 0)
        timestamps = b.where(is_untraced, 0, call[CallField.TRACE] + step.value * (len(Timestamp) * WORD))
        _record_time(b, timestamps, Timestamp.START)
        is_parallel = b.equal(kind, StepKind.PARALLEL)
        is_kernel = kind <= StepKind.PARALLEL
        with b.when(is_parallel & ~owns_pool.value):
            owns_pool.value = pool.compare_exchange(PoolField.BUSY, 0, 1)  # A caller that finds it busy runs alone.
        with b.if_else(is_parallel & owns_pool.value) as (on_pool, on_caller):
            with on_pool:
                b.call(_RUN_PARALLEL_STEP, call, function, arguments, tasks, b.minimum(threads, tasks), timestamps)
            with on_caller, b.loop(b.where(is_kernel, tasks, 0)) as task:
                b.call(function, call, arguments, task, 0)
        following = b.variable(step.value + 1)
        with b.when(~is_kernel):
            _emit_control_step(b, call, table, row, following)
        _record_time(b, timestamps, Timestamp.JOINED)
        break_if(call[CallField.FAULT] > 0)

        ends_traced_iteration = (following.value <= step.value) & ~is_untraced
        step.value = following.value
        break_if(ends_traced_iteration)
    with b.when(owns_pool.value):
        pool.atomic_store(PoolField.BUSY, 0, "release")
    b.result = step.value


def _emit_control_step(b: Builder, call: Pointer, table: Pointer, row: Pointer, following: StackSlot) -> None:
    """Emit the steps that call no kernel. A branch may change `following`, which is the next step's number."""
    kind = row[StepField.KIND]
    arguments = table + row[StepField.ARGUMENTS]
    with b.when(b.equal(kind, StepKind.BRANCH)):
        predicate = b.pointer(call[arguments[0]] + arguments[1], DType.BOOL)[0]
        is_taken = predicate ^ (row[StepField.TASKS] > 0)
        following.value = b.where(is_taken, row[StepField.FUNCTION], following.value)
    with b.when(b.equal(kind, StepKind.SIZE)):
        emit_size_step(b, call, table, arguments)
    with b.when(b.equal(kind, StepKind.SIZE) | b.equal(kind, StepKind.RESERVE)):
        capacity = call[row[StepField.FUNCTION] - 1]
        call[CallField.FAULT] = b.convert(row[StepField.TASKS] > capacity, DType.I64)
    with b.when(b.equal(kind, StepKind.GUARD)):
        call[CallField.FAULT] = b.convert(row[StepField.TASKS] < 0, DType.I64)


def _is_time_to_pause(b: Builder, call: Pointer, step: Value, started: StackSlot) -> Value:
    """Tell whether a call that may pause has run for long enough. The first look at the clock sets `started`."""
    is_due = b.variable(b.constant(False, DType.BOOL))
    with b.when(step < call[CallField.PAUSABLE]):
        now = _now(b)
        started.value = b.where(b.equal(started.value, 0), now, started.value)
        is_due.value = now - started.value > NANOSECONDS_BETWEEN_PAUSES
    return is_due.value


def _now(b: Builder) -> Value:
    """Read the monotonic clock, in nanoseconds."""
    timespec = b.stack_array(DType.I64, 2)
    b.call("clock_gettime", time.CLOCK_MONOTONIC, timespec)
    return timespec[0] * 10**9 + timespec[1]


def _thread_timestamps(b: Builder, pool: Pointer, thread: Value) -> Value:
    """Compute the address of a thread's timestamps for the current step, or zero if the call is not traced."""
    callers = pool[PoolField.TRACE]
    is_untraced = b.equal(callers, 0)
    stride = b.pointer(pool[PoolField.CALL])[CallField.TRACE_STRIDE]
    return b.where(is_untraced, 0, callers + thread * stride)


def _record_time(b: Builder, timestamps: Value, which: Timestamp, overwrite: bool = True) -> None:
    """Write the monotonic time in nanoseconds to `timestamps[which]`, unless the address `timestamps` is zero."""
    with b.when(~b.equal(timestamps, 0), likely=False):
        is_unset = b.equal(b.pointer(timestamps)[which], 0)
        with b.when(is_unset | overwrite):
            b.pointer(timestamps)[which] = _now(b)


def _emit_trapped_run(b: Builder) -> None:
    """Emit `trapped_run(call, trap)`, which is `run` under `setjmp`, and returns -1 if a kernel hits a bad address."""
    call = b.parameters[0]
    trap = b.pointer(b.parameters[1])
    trap_address = trap.address
    this_thread = b.call("pthread_self")
    b.global_word(_ACTIVE_TRAP)[0] = trap_address
    trap[TrapField.THREAD] = this_thread
    stopped_at = b.variable(-1)
    with b.when(b.equal(b.set_jump(trap + TrapField.JUMP_BUFFER), 0)):
        stopped_at.value = b.call(RUN, call)
    b.result = stopped_at.value
    trap[TrapField.THREAD] = 0


def _emit_on_fault(b: Builder) -> None:
    """Emit the signal handler `(signal, siginfo, context)`, which notes the bad address and jumps to `trapped_run`.

    Another thread's fault is not ours, so the handler restores the old one, and the fault happens again under that.
    """
    signal = b.parameters[0] & 0xFF
    siginfo = b.parameters[1]
    trap = b.pointer(b.global_word(_ACTIVE_TRAP)[0])
    with b.when(b.equal(trap[TrapField.THREAD], b.call("pthread_self"))):
        trap[TrapField.ADDRESS] = b.pointer(siginfo)[trap[TrapField.ADDRESS_IN_SIGINFO]]
        b.call("_longjmp", trap + TrapField.JUMP_BUFFER, 1)
    old_action = trap + (signal * int(TrapField.ACTION_WORDS) + int(TrapField.OLD_ACTIONS))
    b.call("sigaction", signal, old_action, 0)


def _emit_fingerprint(b: Builder) -> None:
    """Emit `fingerprint(addresses, count)`, which hashes the 32-bit words at those addresses."""
    addresses = b.pointer(b.parameters[0])
    count = b.parameters[1]
    digest = b.variable(0)
    with b.loop(count) as n:
        word = b.convert(b.pointer(addresses[n], DType.I32)[0], DType.I64)
        digest.value = (digest.value + word) * 0x2545F4914F6CDD1D  # Odd, so no earlier word is ever shifted out.
    b.result = digest.value
