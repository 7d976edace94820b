"""The thread pool runs each task once, between its step's barriers, whoever else is using it."""

import ctypes
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorglass.backends.cpu import codegen
from tensorglass.backends.cpu.builder import Module
from tensorglass.backends.cpu.builder.machine import object_file
from tensorglass.backends.cpu.isa import select_target
from tensorglass.backends.cpu.launcher import Launcher
from tensorglass.program.abi import MAX_JOBS, MAX_THREADS, CallField, StepField, StepKind, WorkerField, worker_offset
from tensorglass.program.program import Code
from tensorglass.runtime.native.linker import Library
from tensorglass.runtime.native.thread_pool import shared_pool

PythonKernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)
# The words of the auditing kernel's ledger. After them comes a count for each task of the call.
FINISHED, ERRORS, THREADS_INSIDE = 0, 1, 2
RUNS = THREADS_INSIDE + MAX_THREADS


@pytest.fixture(scope="module")
def pool():
    return shared_pool(codegen.generate_helper(Launcher(), select_target(None)))


@pytest.fixture(scope="module")
def auditor():
    """A kernel that counts its runs, and notes any that is early, is late, or shares or lacks scratch space."""
    module = Module(select_target(None))
    with module.function("audit", 4) as b:
        _, arguments, task, thread = b.parameters
        address, before, tasks, threads = (b.pointer(arguments)[n] for n in range(4))
        ledger = b.pointer(address)
        is_alone = ledger.compare_exchange(thread + THREADS_INSIDE, 0, 1)
        finished = ledger.atomic_load(FINISHED)
        with b.when(~is_alone | (thread >= threads) | (finished < before) | (finished >= before + tasks)):
            ledger.atomic_add(ERRORS, 1)
        with b.when(b.equal((before + task) % 1021, 0)):  # Other threads then steal, or arrive late.
            b.call("sched_yield")
        ledger.atomic_add(before + task + RUNS, 1)
        ledger.atomic_store(thread + THREADS_INSIDE, 0)
        ledger.atomic_add(FINISHED, 1)
    library = Library([Code("audit", object_file(module))], ["audit"])
    yield library["audit"]


def run_steps(pool, threads, steps):
    """Run a call of steps, each of which is a kind, a function's address, a task count and its arguments."""
    rows, words = [], []
    for kind, function, tasks, arguments in steps:
        rows += [kind, function, tasks, len(steps) * len(StepField) + len(words)]
        words += arguments
    table = np.array(rows + words, np.int64)
    call = np.zeros(CallField.TENSORS, np.int64)
    call[CallField.TABLE] = table.ctypes.data
    call[CallField.END] = len(steps)
    call[CallField.THREADS] = threads
    call[CallField.POOL] = pool.workers(threads)
    assert pool.run(call.ctypes.data) == len(steps)


def audit_call(pool, auditor, threads, task_counts):
    ledger = np.zeros(RUNS + sum(task_counts), np.int64)
    steps, before = [], 0
    for tasks in task_counts:
        steps.append((StepKind.PARALLEL, auditor, tasks, [ledger.ctypes.data, before, tasks, min(threads, tasks)]))
        before += tasks
    run_steps(pool, threads, steps)
    assert ledger[ERRORS] == 0 and (ledger[RUNS:] == 1).all()


def address_of(kernel):
    return ctypes.cast(kernel, ctypes.c_void_p).value


@pytest.mark.parametrize("threads", [2, 3, 17, 64])
def test_each_task_runs_once_whatever_the_size_of_a_chunk(pool, auditor, threads):
    edges = [threads * 255 * chunk + n for chunk in (1, 2) for n in (-1, 0, 1)]
    audit_call(pool, auditor, threads, [2, threads, 3, threads + 1, *edges, 100_003, 2])


@pytest.mark.parametrize(("callers", "calls"), [(3, 5), pytest.param(MAX_JOBS + 3, 150, marks=pytest.mark.long)])
def test_callers_with_their_own_thread_counts_share_the_pool_safely(pool, auditor, callers, calls):
    def caller(seed):
        generator = random.Random(seed)
        for _ in range(calls):
            task_counts = generator.choices([2, 3, 5, 24, 65, 700], k=200)
            audit_call(pool, auditor, generator.choice([2, 3, 9, 64]), task_counts)
            time.sleep(generator.choice([0, 0, 0.003]))  # Workers may be falling asleep as the next call starts.

    with ThreadPoolExecutor(callers) as executor:
        list(executor.map(caller, range(callers)))


def run_beside_another_caller(pool, cores, kernel, tasks):
    """Run a step that asks for two threads while another caller holds a job, as if the machine had `cores`."""
    address = pool.workers(2) + (worker_offset(0) + WorkerField.CORES) * 8
    known_cores = ctypes.c_int64.from_address(address)
    real_cores = known_cores.value
    assert real_cores >= 1
    idle = PythonKernel(lambda *_: None)
    second = threading.Thread(target=run_steps, args=(pool, 2, [(StepKind.PARALLEL, address_of(kernel), tasks, [])]))
    hold = PythonKernel(lambda *_: (second.start(), second.join()))
    known_cores.value = cores
    try:
        run_steps(pool, 2, [(StepKind.PARALLEL, address_of(idle), 2, []), (StepKind.SERIAL, address_of(hold), 1, [])])
    finally:
        known_cores.value = real_cores
    assert second.ident


@pytest.mark.parametrize("cores", [1, 3])
def test_a_second_caller_has_workers_while_the_first_holds_the_pool(pool, cores):
    """The second caller's two tasks can end only if they run at once."""
    meeting = threading.Barrier(2, timeout=20)
    run_beside_another_caller(pool, cores, PythonKernel(lambda *_: meeting.wait()), tasks=2)
    assert not meeting.broken


def test_callers_that_fill_the_cores_use_no_worker(pool):
    threads = []
    note = PythonKernel(lambda call, arguments, task, thread: (threads.append(thread), time.sleep(0.005)))
    run_beside_another_caller(pool, 2, note, tasks=8)
    assert threads == [0] * 8


def test_a_step_wakes_every_worker_that_it_has_a_task_for(pool):
    """Most of these workers are not the caller's children in the tree."""
    threads = 20
    meeting = threading.Barrier(threads, timeout=20)
    meet = PythonKernel(lambda *_: meeting.wait())
    for _ in range(2):
        run_steps(pool, threads, [(StepKind.PARALLEL, address_of(meet), threads, [])])
        assert not meeting.broken
        time.sleep(0.1)
