"""The calling convention between the runtime and generated code. Every record is an array of 64-bit words.

    stopped_at = run(call)                  runs steps FIRST..END, or up to a host step, a fault or a pause
    run_tape(tape, table, first, end)       computes the table's sizes, offsets and task counts
    kernel(call, arguments, task, thread)   does one of a step's tasks

A step's arguments are a (slot of the call, byte offset) pair for each buffer, and then its sizes. In front of them,
counting backwards, is a (slot, offset, bytes from one thread's share to the next) for each piece of scratch space. So
code holds no address, and one table serves every call that has the same sizes.
"""

from enum import IntEnum

# Stored code is used only if it has this number. Raise it with any change here, in the launcher or in `program.py`.
VERSION = 3

WORD = 8
SCRATCH_WORDS = 3

RUN = "tensorglass_run"
RUN_TAPE = "tensorglass_run_tape"
WORKER = "tensorglass_worker"
FINGERPRINT = "tensorglass_fingerprint"
WORDS_MATCH = "tensorglass_words_match"
TRAPPED_RUN = "tensorglass_trapped_run"
ON_FAULT = "tensorglass_on_fault"


class CallField(IntEnum):
    """The words of a call's record, which the launcher and every kernel are given."""

    TABLE = 0
    FIRST = 1
    END = 2
    THREADS = 3
    POOL = 4
    TRACE = 5  # Zero, or the address of `Timestamp`s by thread and step, all zero to begin with.
    STOP = 6  # If this is not zero, the launcher returns before its next step. The runtime leaves it at zero.
    FAULT = 7  # Zero, or one more than the number of the check that failed. The launcher's own checks set 1.
    FAULT_VALUE = 8
    FAULT_LIMIT = 9
    TRACE_STRIDE = 10  # The bytes from one thread's stamps to the next's.
    TAPE = 11
    TAPE_POSITION = 12  # The end of the section that ran last.
    PAUSABLE = 13  # Before any of this many first steps, a long run returns so that Python can handle Ctrl-C.
    ARENA_BYTES = 14  # The word before the slot of any block that can grow holds its capacity.
    ARENA = 15
    WEIGHTS = 16
    STATE = 17
    TENSORS = 18  # The addresses of the inputs, the outputs and the host's results start here.


class StepField(IntEnum):
    """The words of one row of the step table."""

    KIND = 0
    FUNCTION = 1  # For a branch, the step to go to. For a step that needs room, the block's slot.
    TASKS = 2  # For a branch, the value on which it is not taken. Otherwise the bytes needed, or the size to check.
    ARGUMENTS = 3  # In words from the start of the table.


class StepKind(IntEnum):
    """How the launcher runs a step: on the caller's thread, on the thread pool, by itself, or back in Python."""

    SERIAL = 0
    PARALLEL = 1
    BRANCH = 2
    HOST = 3
    # Reads a late size, and then is a RESERVE for the arena. After its buffer, its arguments are the word of the table
    # that takes the size, and the first and end instructions of the tape's section for it.
    SIZE = 4
    RESERVE = 5  # Is a fault if a block is too small. The caller makes the block larger, and runs the step again.
    GUARD = 6  # Is a fault if a size is negative.


class TapeField(IntEnum):
    """The words of one instruction of the tape. All but the first are positions in the step table."""

    OP = 0
    RESULT = 1
    LEFT = 2
    RIGHT = 3


class TapeOp(IntEnum):
    """The tape's operations. Integer division rounds down, and takes a divisor below 1 for 1.

    Those from `TO_FLOAT` on are for size formulas, and hold a float64 as its bits. A unary one reads `LEFT`.
    """

    MOVE = 0
    ADD = 1
    MULTIPLY = 2
    DIVIDE = 3
    MAXIMUM = 4
    MINIMUM = 5
    LESS = 6
    TO_FLOAT = 7
    TO_INTEGER = 8  # Rounds towards zero.
    KEEP_IF = 9  # The left word if the right one is not zero, and otherwise zero.
    BITWISE_OR = 10
    FLOAT_ADD = 11
    FLOAT_MULTIPLY = 12
    FLOAT_DIVIDE = 13
    FLOAT_LESS = 14
    # Each of these is the C library's function of its name.
    POW = 15
    FMOD = 16
    FLOOR = 17
    CEIL = 18
    RINT = 19
    SQRT = 20
    EXP = 21
    LOG = 22
    LOG2 = 23
    SIN = 24
    COS = 25


class Timestamp(IntEnum):
    """The times, in nanoseconds, of one thread's part in one step. Each thread writes only its own, so none locks."""

    START = 0
    END = 1  # Of its last task.
    JOINED = 2  # When all the threads had ended. Only the caller writes this.


class JobField(IntEnum):
    """The words of a job, through which one caller hands its steps to the workers.

    The thread pool's record is `MAX_JOBS` of these, and then a record for each worker. Words that different threads
    write lie 128 bytes apart, since processors fetch cache lines in pairs.
    """

    STEP = 0  # The current step's epoch, which counts the job's steps, and its number of threads.
    FUNCTION = 1
    CALL = 2
    ARGUMENTS = 3
    TRACE = 4  # Zero, or the address of the caller's timestamps for the step.
    TASKS = 5
    CHUNK_TASKS = 6  # How many tasks a thread claims at once.
    CHUNKS = 7
    BUSY = 16  # Whether a caller holds the job.


class WorkerField(IntEnum):
    """The words of one worker's part of the pool's record. Worker 0 stands for the callers, and is no thread."""

    ASLEEP = 0
    POOL = 1
    NUMBER = 2
    STOP = 3  # Whoever sets this, and then wakes the worker, can join its thread.
    CORES = 4  # Of worker 0 only: how many cores the process has, or zero if that is not known.
    MUTEX = 16
    CONDITION = 32
    QUEUES = 48  # One for each job.


class QueueField(IntEnum):
    """The words of one thread's queue in one job. Each word has the epoch of its last step in its high bits."""

    UNCLAIMED = 0  # The end and the start of the chunks that are left.
    FINISHED = 1  # How many chunks this thread has finished, stolen ones included.


class TrapField(IntEnum):
    """The words of the record of `trapped_run(call, trap)`, which is `run`, except that a bad address returns -1."""

    THREAD = 0
    ADDRESS = 1
    ADDRESS_IN_SIGINFO = 2  # Which word of the signal's record has the address.
    JUMP_BUFFER = 8
    OLD_ACTIONS = 128  # A `struct sigaction` every ACTION_WORDS, by the signal's number.
    ACTION_WORDS = 32
    WORDS = 1024


MAX_THREADS = 512
# This many concurrent callers share the workers. Between them they keep most cores busy, so any others run alone.
MAX_JOBS = 8
JOB_WORDS = 32
QUEUE_WORDS = 16
WORKER_WORDS = WorkerField.QUEUES + MAX_JOBS * QUEUE_WORDS
# The tape's arithmetic saturates here, where the sum of two values still fits in a word.
MAX_TAPE_VALUE = 1 << 61


def worker_offset(number: int) -> int:
    """Give the word of the pool's record at which a worker's part starts."""
    return MAX_JOBS * JOB_WORDS + number * WORKER_WORDS
