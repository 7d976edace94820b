"""Generates the native half of the runtime: the loop over a program's steps, and the entry points around it.

`work_stealing.py` has the thread pool that runs the parallel steps, and `program/abi.py` lays out the records.
"""

from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Helper, Module, Pointer, StackSlot, Value
from tensorglass.backends.cpu.sizing import emit_run_tape, emit_size_step
from tensorglass.backends.cpu.timestamps import now, record_time
from tensorglass.backends.cpu.work_stealing import JobClaim, define_pool
from tensorglass.ir.types import DType
from tensorglass.program.abi import (
    FINGERPRINT,
    ON_FAULT,
    RUN,
    RUN_TAPE,
    TRAPPED_RUN,
    WORD,
    WORDS_MATCH,
    CallField,
    StepField,
    StepKind,
    Timestamp,
    TrapField,
)

# Ctrl-C seems immediate after this long, and a return to Python costs a ten-thousandth of it.
NANOSECONDS_BETWEEN_PAUSES = 50_000_000

_ACTIVE_TRAP = "tensorglass_trap"


@dataclass(frozen=True)
class Launcher(Helper):
    """The object file with the runtime's native entry points: the step loop, the workers and the fault handler."""

    @property
    def symbol(self) -> str:
        return RUN

    def define(self, module: Module) -> None:
        define_pool(module)
        for symbol, parameters, emit in (
            (RUN_TAPE, 4, emit_run_tape),
            (RUN, 1, _emit_run),
            (TRAPPED_RUN, 2, _emit_trapped_run),
            (ON_FAULT, 3, _emit_on_fault),
            (FINGERPRINT, 2, _emit_fingerprint),
            (WORDS_MATCH, 2, _emit_words_match),
        ):
            with module.function(symbol, parameters) as b:
                emit(b)


def _emit_run(b: Builder) -> None:
    """Emit `run(call)`, which executes the call's range of steps and returns the number of the step where it stopped.

    It stops early at a host step, after a failed check, when the call's STOP flag is set, and to pause. Under a
    profile it also stops after each jump backwards, since the next iteration would overwrite the timestamps.
    """
    call = b.pointer(b.parameters[0])
    table = b.pointer(call[CallField.TABLE])
    job = JobClaim(b, call)
    step = b.variable(call[CallField.FIRST])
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
        record_time(b, timestamps, Timestamp.START)
        is_parallel = b.equal(kind, StepKind.PARALLEL)
        is_kernel = kind <= StepKind.PARALLEL
        threads = b.variable(1)
        with b.when(is_parallel):
            job.try_to_take()  # A caller that finds every job taken runs this step alone.
            with b.when(job.is_held):
                threads.value = job.count_threads()
        with b.if_else(threads.value > 1) as (on_pool, on_caller):
            with on_pool:
                job.run_step(function, arguments, tasks, threads.value, timestamps)
            with on_caller, b.loop(b.where(is_kernel, tasks, 0)) as task:
                b.call(function, call, arguments, task, 0)
        following = b.variable(step.value + 1)
        with b.when(~is_kernel):
            _emit_control_step(b, call, table, row, following)
        record_time(b, timestamps, Timestamp.JOINED)
        break_if(call[CallField.FAULT] > 0)

        ends_traced_iteration = (following.value <= step.value) & ~is_untraced
        step.value = following.value
        break_if(ends_traced_iteration)
    job.give_back()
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
        time = now(b)
        started.value = b.where(b.equal(started.value, 0), time, started.value)
        is_due.value = time - started.value > NANOSECONDS_BETWEEN_PAUSES
    return is_due.value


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


def _emit_words_match(b: Builder) -> None:
    """Emit `words_match(pairs, count)`, which tells whether each (address, value) pair's word still has that value.

    It reads no address after the first mismatch, so a word may vouch for the memory of those that follow it.
    """
    pairs = b.pointer(b.parameters[0])
    with b.loop(b.parameters[1]) as n, b.when(~b.equal(b.pointer(pairs[2 * n])[0], pairs[2 * n + 1]), likely=False):
        b.return_early(0)
    b.result = b.constant(1, DType.I64)
