"""Generates the work-stealing thread pool. `program/abi.py` lays out the records that this code reads.

A caller takes one of the pool's *jobs*, and publishes its parallel steps there, one after another. Each worker watches
every job, so concurrent callers share the workers. In its own job the caller is thread 0.

A step's tasks are dealt into one contiguous queue for each thread. A thread takes from the front of its own, so it
tends to meet the same data in each step, and then steals from the back of others. The caller waits for the tasks and
never for the threads, so a thread that is asleep or descheduled delays the step only if it is inside a task.

No cache line is written by all threads, and no thread writes a line for each of the others:

- Publishing a step writes one line. A queue is tagged with the *epoch* of the last step that used it, and whoever first
  takes from it in a new epoch fills it.
- A worker gives up stealing after a few empty queues. Only the caller visits them all, which ensures that all run.
- Each thread counts what it has finished in its own line, and the caller adds up the counts.
- Sleepers are woken along a tree.

A worker may be arbitrarily late, and so be looking at a step that has ended. It reads nothing of the call until it has
claimed a task. That claim fails if the step has ended, since all its queues are then empty or have a later epoch.
Every atomic load and exchange is sequentially consistent, and every store that another thread polls at least releases.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Builder, Module, Pointer, Value
from tensorglass.backends.cpu.timestamps import record_time
from tensorglass.ir.types import DType
from tensorglass.program.abi import (
    JOB_WORDS,
    MAX_JOBS,
    MAX_THREADS,
    QUEUE_WORDS,
    WORKER,
    WORKER_WORDS,
    CallField,
    JobField,
    QueueField,
    Timestamp,
    WorkerField,
    worker_offset,
)

# A pause takes 10 to 50 ns, so an idle worker is asleep within a millisecond, yet is awake for a back-to-back call.
SPINS_BEFORE_SLEEP = 1 << 14
# Now and then a spinning thread yields its core, in case the thread that it waits for needs it.
SPINS_PER_YIELD = 1 << 9
# A worker stops stealing after this many empty queues in a row. So each queue still has about this many thieves.
MAX_EMPTY_PROBES = 8
# How many sleepers one thread wakes. A signal takes a tenth of the time that waking does, so a flat tree is quickest.
WAKE_FANOUT = 8

# A queue holds *chunks* of tasks. A chunk is one task, unless a thread would then have more than this many.
_POSITION_BITS = 8
_MAX_CHUNKS = (1 << _POSITION_BITS) - 1
_THREAD_BITS = MAX_THREADS.bit_length()
# That leaves 46 bits for the epoch, which lasts two years at a step in each microsecond.
_COUNT_BITS = (MAX_THREADS * _MAX_CHUNKS).bit_length()

_RUN_STEP = "tensorglass_run_on_pool"
_RUN_TASKS = "tensorglass_run_tasks"


def define_pool(module: Module) -> None:
    """Emit the pool's functions, of which `WORKER` is the main loop of its threads."""
    for symbol, parameters, emit in (
        (_RUN_TASKS, 4, _emit_run_tasks),
        (_RUN_STEP, 7, _emit_run_step),
        (WORKER, 1, _emit_worker),
    ):
        with module.function(symbol, parameters) as b:
            emit(b)


class JobClaim:
    """The emitter of a caller's use of the pool. It takes a job at its first parallel step, and keeps it to its end."""

    def __init__(self, b: Builder, call: Pointer) -> None:
        self.b = b
        self._call = call
        self._pool = b.pointer(call[CallField.POOL])
        self._number = b.variable(-1)

    @property
    def is_held(self) -> Value:
        return self._number.value >= 0

    def try_to_take(self) -> None:
        """Take the first free job, unless one is held already. There may be none."""
        b = self.b
        with b.when(~self.is_held), b.loop(MAX_JOBS) as number:
            job = _job(self._pool, number)
            is_free = b.equal(job.atomic_load(JobField.BUSY), 0)
            with b.when(is_free & ~self.is_held), b.when(job.compare_exchange(JobField.BUSY, 0, 1)):
                self._number.value = number

    def count_threads(self) -> Value:
        """Count the threads for a step of the job that is held, leaving a core to each other caller.

        With more threads than cores, a step would wait for a worker that is descheduled inside a task. A call that asks
        for more threads than there are cores still gets them.
        """
        b = self.b
        other_callers = b.variable(-1)
        with b.loop(MAX_JOBS) as number:
            other_callers.value += _job(self._pool, number).atomic_load(JobField.BUSY)
        wanted = self._call[CallField.THREADS]
        cores = worker_record(self._pool, b.constant(0))[WorkerField.CORES]
        return b.where(wanted > cores, wanted, b.minimum(wanted, cores - other_callers.value))

    def run_step(self, function: Value, arguments: Pointer, tasks: Value, threads: Value, timestamps: Value) -> None:
        """Run a step's tasks on at most `threads` of the pool's threads, and wait for them."""
        self.b.call(_RUN_STEP, self._call, self._number.value, function, arguments, tasks, threads, timestamps)

    def give_back(self) -> None:
        with self.b.when(self.is_held):
            _job(self._pool, self._number.value).atomic_store(JobField.BUSY, 0, "release")


@dataclass(frozen=True)
class _PublishedStep:
    """A step as a thread sees it: the job that it was published in, and the word that announced it."""

    pool: Pointer
    job_number: Value
    word: Value

    @property
    def job(self) -> Pointer:
        return _job(self.pool, self.job_number)

    @property
    def epoch(self) -> Value:
        return self.word >> _THREAD_BITS

    @property
    def threads(self) -> Value:
        return self.word & ((1 << _THREAD_BITS) - 1)

    def queue(self, thread: Value) -> Pointer:
        return worker_record(self.pool, thread) + (self.job_number * QUEUE_WORDS + int(WorkerField.QUEUES))


def _job(pool: Pointer, number: Value) -> Pointer:
    return pool + number * JOB_WORDS


def worker_record(pool: Pointer, thread: Value) -> Pointer:
    """Find a thread's part of the pool's record."""
    return pool + (thread * WORKER_WORDS + worker_offset(0))


def _ceil_divide(x: Value, y: Value) -> Value:
    return (x + y - 1) // y


def _spin(b: Builder, spins: Value) -> Value:
    """Emit one iteration of a spin-wait, and return the new count of iterations."""
    b.pause()
    with b.when(b.equal((spins + 1) % SPINS_PER_YIELD, 0)):
        b.call("sched_yield")
    return spins + 1


def _emit_run_step(b: Builder) -> None:
    """Emit the caller's part in a step: it publishes the step, wakes workers, runs tasks and waits for the last one."""
    call, job_number, function, arguments, tasks, max_threads, timestamps = b.parameters
    pool = b.pointer(b.pointer(call)[CallField.POOL])
    job = _job(pool, job_number)
    threads = b.minimum(max_threads, tasks)
    chunk_tasks = _ceil_divide(tasks, threads * _MAX_CHUNKS)
    chunks = _ceil_divide(tasks, chunk_tasks)
    epoch = (job.atomic_load(JobField.STEP) >> _THREAD_BITS) + 1
    step = _PublishedStep(pool, job_number, epoch << _THREAD_BITS | threads)

    job[JobField.FUNCTION] = function
    job[JobField.CALL] = call
    job[JobField.ARGUMENTS] = arguments
    job[JobField.TRACE] = timestamps
    job[JobField.TASKS] = tasks
    job[JobField.CHUNK_TASKS] = chunk_tasks
    job.atomic_store(JobField.CHUNKS, chunks, "release")
    # Not just a release: a worker that is falling asleep must see this step, or else be seen to be asleep.
    job.atomic_store(JobField.STEP, step.word)
    b.call(_RUN_TASKS, pool, job_number, step.word, 0)

    spins = b.variable(0)
    with b.forever() as break_if:
        break_if(b.equal(_count_finished(b, step), chunks))
        spins.value = _spin(b, spins.value)


def _count_finished(b: Builder, step: _PublishedStep) -> Value:
    """Add up the chunks that each thread has finished. The loads are independent, so their cache misses overlap."""
    total = b.variable(0)
    with b.loop(step.threads) as thread:
        finished = step.queue(thread).atomic_load(QueueField.FINISHED)
        is_of_this_step = b.equal(finished >> _COUNT_BITS, step.epoch)
        total.value += b.where(is_of_this_step, finished & ((1 << _COUNT_BITS) - 1), 0)
    return total.value


def _emit_run_tasks(b: Builder) -> None:
    """Emit `run_tasks(pool, job, step, thread)`, which runs the thread's own tasks of a step, then steals others."""
    pool, job_number, word, thread = b.parameters
    step = _PublishedStep(b.pointer(pool), job_number, word)
    _wake_children(b, step, thread)
    # A late worker may read a later step's count here. It then claims nothing, so that does no harm.
    chunks = step.job.atomic_load(JobField.CHUNKS)
    finished = b.variable(0)
    empty_probes = b.variable(0)
    with _each_victim(b, step, thread, lambda: (empty_probes.value >= MAX_EMPTY_PROBES) & (thread > 0)) as victim:
        finished_before = finished.value
        with _each_claimed_chunk(b, step, chunks, victim, from_front=b.equal(victim, thread)) as chunk:
            with b.when(b.equal(finished.value, 0) & (thread > 0)):  # The caller has recorded its own start.
                record_time(b, _thread_timestamps(b, step, thread), Timestamp.START)
            _run_chunk(b, step, chunk, thread)
            finished.value += 1
        empty_probes.value += 1
        with b.when(finished.value > finished_before):
            empty_probes.value = 0
            record_time(b, _thread_timestamps(b, step, thread), Timestamp.END)
            # Once this is stored, the step may end and the call's memory may be freed.
            count = step.epoch << _COUNT_BITS | finished.value
            step.queue(thread).atomic_store(QueueField.FINISHED, count, "release")


@contextmanager
def _each_victim(b: Builder, step: _PublishedStep, thread: Value, gives_up: Callable[[], Value]) -> Iterator[Value]:
    """Emit the `with` body as a loop over the step's threads, from `thread` itself on, until `gives_up()` holds.

    Neighbours tend to be absent together, so the order jumps about. An odd stride visits every number below a power of
    two, and one near the golden section of that power spreads them evenly.
    """
    span = b.variable(2)
    with b.forever() as break_if:
        break_if(span.value >= step.threads)
        span.value *= 2
    mask = span.value - 1
    stride = (span.value * 5 >> 3) | 1
    distance = b.variable(0)
    with b.forever() as break_if:
        victim = (thread + distance.value) & mask
        with b.when(victim < step.threads):
            yield victim
        distance.value = (distance.value + stride) & mask
        break_if(b.equal(distance.value, 0) | gives_up())


@contextmanager
def _each_claimed_chunk(
    b: Builder, step: _PublishedStep, chunks: Value, victim: Value, from_front: Value
) -> Iterator[Value]:
    """Emit the `with` body as a loop that claims chunks from the thread `victim`'s queue, until that is empty."""
    queue = step.queue(victim)
    first_chunk = _ceil_divide(chunks * victim, step.threads)
    end_chunk = _ceil_divide(chunks * (victim + 1), step.threads)
    full = step.epoch << 2 * _POSITION_BITS | (end_chunk - first_chunk) << _POSITION_BITS
    with b.forever() as break_if:
        stored = queue.atomic_load(QueueField.UNCLAIMED)
        epoch = stored >> 2 * _POSITION_BITS
        unclaimed = b.where(epoch < step.epoch, full, stored)
        front = unclaimed & _MAX_CHUNKS
        back = (unclaimed >> _POSITION_BITS) & _MAX_CHUNKS
        break_if((epoch > step.epoch) | (front >= back))
        after_claim = b.where(from_front, unclaimed + 1, unclaimed - (1 << _POSITION_BITS))
        with b.when(queue.compare_exchange(QueueField.UNCLAIMED, stored, after_claim)):
            yield first_chunk + b.where(from_front, front, back - 1)


def _run_chunk(b: Builder, step: _PublishedStep, chunk: Value, thread: Value) -> None:
    """Call the kernel for each task of a claimed chunk. The step can't end meanwhile, so its job is safe to read."""
    job = step.job
    chunk_tasks = job[JobField.CHUNK_TASKS]
    first_task = chunk * chunk_tasks
    with b.loop(b.minimum(first_task + chunk_tasks, job[JobField.TASKS]), start=first_task) as task:
        b.call(job[JobField.FUNCTION], job[JobField.CALL], job[JobField.ARGUMENTS], task, thread)


def _thread_timestamps(b: Builder, step: _PublishedStep, thread: Value) -> Value:
    """Compute the address of a thread's timestamps for the step, or zero if the call is not traced."""
    callers = step.job[JobField.TRACE]
    stride = b.pointer(step.job[JobField.CALL])[CallField.TRACE_STRIDE]
    return b.where(b.equal(callers, 0), 0, callers + thread * stride)


def _wake_children(b: Builder, step: _PublishedStep, thread: Value) -> None:
    """Wake those of a thread's children in the tree that are asleep and that the step has a use for."""
    first_child = thread * WAKE_FANOUT + 1
    with b.loop(b.minimum(first_child + WAKE_FANOUT, step.threads), start=first_child) as child:
        worker = worker_record(step.pool, child)
        is_asleep = worker.atomic_load(WorkerField.ASLEEP) > 0
        with b.when(is_asleep, likely=False), b.when(worker.compare_exchange(WorkerField.ASLEEP, 1, 0)):
            signal_worker(b, worker)


def signal_worker(b: Builder, worker: Pointer) -> None:
    """Make a worker that may be asleep look at its flags, one of which has just changed."""
    # Taking the mutex proves that the worker is either waiting or yet to look at them.
    b.call("pthread_mutex_lock", worker + WorkerField.MUTEX)
    b.call("pthread_mutex_unlock", worker + WorkerField.MUTEX)
    b.call("pthread_cond_signal", worker + WorkerField.CONDITION)


def _emit_worker(b: Builder) -> None:
    """Emit a worker thread's main loop: serve each job's new step in turn, and sleep after a while without one."""
    worker = b.pointer(b.parameters[0])
    pool = b.pointer(worker[WorkerField.POOL])
    thread = worker[WorkerField.NUMBER]
    served = b.stack_array(DType.I64, MAX_JOBS)  # The word of each job's last step that this thread took part in.
    with b.loop(MAX_JOBS) as job_number:
        served[job_number] = 0

    @contextmanager
    def each_new_step() -> Iterator[_PublishedStep]:
        with b.loop(MAX_JOBS) as job_number:
            step = _PublishedStep(pool, job_number, _job(pool, job_number).atomic_load(JobField.STEP))
            # A step has scratch space only for its own number of threads.
            with b.when(~b.equal(step.word, served[job_number]) & (thread < step.threads)):
                yield step

    spins = b.variable(0)
    with b.forever() as stop_if:
        stop_if(worker.atomic_load(WorkerField.STOP) > 0)
        spins.value = _spin(b, spins.value)
        with each_new_step() as step:
            served[step.job_number] = step.word
            b.call(_RUN_TASKS, pool, step.job_number, step.word, thread)
            spins.value = 0
        with b.when(spins.value >= SPINS_BEFORE_SLEEP):
            b.call("pthread_mutex_lock", worker + WorkerField.MUTEX)
            worker.atomic_store(WorkerField.ASLEEP, 1)
            with each_new_step():
                worker.atomic_store(WorkerField.ASLEEP, 0)
            with b.forever() as break_if:
                break_if(b.equal(worker.atomic_load(WorkerField.ASLEEP), 0))
                break_if(worker.atomic_load(WorkerField.STOP) > 0)
                b.call("pthread_cond_wait", worker + WorkerField.CONDITION, worker + WorkerField.MUTEX)
            b.call("pthread_mutex_unlock", worker + WorkerField.MUTEX)
            spins.value = 0
