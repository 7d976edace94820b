"""Estimates the parallel efficiency at 16 and 64 threads, on a machine that need not have that many cores.

Each thread count's step table is run on one thread, and every task is timed. A simulation of the pool's queues then
gives each step's duration, to which a barrier is added. The efficiency is the one-thread time over the threads times
that estimate, so whatever finer tasks cost counts against it. So does the call's time in Python.

It is an estimate. It leaves out that cores share memory bandwidth and power, and that a core's operands were written by
other cores. Give a number as the argument to list that many of the kernels that lose the most time.
"""

import heapq
import statistics
import sys
import time
from collections import Counter, deque

import numpy as np
import torch
from turns import build

import tensorglass as tg
from tensorglass.backends.cpu.builder import Module
from tensorglass.backends.cpu.builder.machine import object_file
from tensorglass.backends.cpu.isa import select_target
from tensorglass.backends.cpu.timestamps import now
from tensorglass.program.abi import WORD, CallField, StepField, StepKind
from tensorglass.program.program import Code
from tensorglass.runtime.native.linker import Library
from tensorglass.system.cores import available_cores

# Assumed: what moving a cache line between two cores of a large server costs. A steal takes two such moves.
TRANSFER_NS = 120
# Assumed: a parallel step's cost beside its tasks. Its critical path has six transfers at any thread count: two to
# publish it, one to claim a task, one for the kernel's arguments and two to report. The caller also reads each thread's
# line twice, with eight misses in flight. That comes to 1.2 and 2.6 microseconds, and is rounded up.
BARRIER_NS = {16: 1500, 64: 3000}
# Other load on the machine only adds time, and would not fall alike on each thread count. So the best round counts.
ROUNDS = 7


def link_probes():
    """Generate a kernel that times one task of another, and a kernel that does nothing."""
    module = Module(select_target(None))
    with module.function("timed", 4) as b:
        call, own_arguments, task, thread = b.parameters
        function, arguments, times = (b.pointer(own_arguments)[n] for n in range(3))
        start = now(b)
        b.call(function, call, arguments, task, thread)
        b.pointer(times)[task] = now(b) - start
    with module.function("empty", 4):
        pass
    return Library([Code("timed", object_file(module))], ["timed", "empty"])


def run_table(executable, frame, table, steps):
    """Run another step table in a call's frame, and return the nanoseconds that it took."""
    frame.words[CallField.TABLE] = table.ctypes.data
    start = time.perf_counter_ns()
    executable.run(frame, 0, steps)
    elapsed = time.perf_counter_ns() - start
    frame.words[CallField.TABLE] = frame.table.ctypes.data
    return elapsed


def rows_of(table, steps):
    return table[: steps * len(StepField)].reshape(steps, len(StepField))


def time_tasks(engine, inputs, threads, probes):
    """Run the tasks that `threads` threads would share on one thread. Give each step's kind, and its tasks' times."""
    engine.threads = threads
    executable = engine._core.specializations.runner.executable
    # A call whose steps are skipped leaves a frame that is ready to run, and shows what the rest of a call costs.
    executable.run = lambda frame, first, end: end
    engine(*inputs)
    start = time.perf_counter_ns()
    outputs = engine(*inputs)
    python_ns = time.perf_counter_ns() - start
    del executable.run
    frame = executable.idle_frames[-1]

    table = np.concatenate([frame.table, np.zeros(3 * executable.steps, np.int64)])
    kinds, times = [], []
    for number, row in enumerate(rows_of(table, executable.steps)):
        kind, function, tasks, arguments = row.tolist()
        assert kind <= StepKind.PARALLEL, "only a program of kernels can be timed in this way"
        kinds.append(kind)
        times.append(np.zeros(tasks, np.int64))
        at = len(frame.table) + 3 * number
        table[at : at + 3] = function, table.ctypes.data + arguments * WORD, times[-1].ctypes.data
        row[:] = StepKind.SERIAL, probes["timed"], tasks, at
    run_table(executable, frame, table, executable.steps)
    del outputs  # The steps wrote to them.
    return kinds, times, python_ns


def makespan(times, threads):
    """Simulate a step: each thread empties its own queue from the front, and then the next ones' from the back."""
    threads = min(threads, len(times))
    edges = [-(-len(times) * n // threads) for n in range(threads + 1)]
    queues = [deque(times[edges[n] : edges[n + 1]]) for n in range(threads)]
    free_at = [(0, thread) for thread in range(threads)]
    for _ in times:
        clock, thread = heapq.heappop(free_at)
        if queues[thread]:
            clock += queues[thread].popleft()
        else:
            victim = next(queue for queue in queues[thread:] + queues[:thread] if queue)
            clock += 2 * TRANSFER_NS + victim.pop()
        heapq.heappush(free_at, (clock, thread))
    return max(free_at)[0]


def estimate(name, engine, inputs, probes, listed=0):
    """Print the estimates for one engine. The thread counts take turns, and each task's least time is used."""
    runs = {threads: [] for threads in (1, *BARRIER_NS)}
    for _ in range(ROUNDS):
        for threads, own in runs.items():
            own.append(time_tasks(engine, inputs, threads, probes))
    python_ns = min(run[2] for run in runs[1])
    task_times = {
        threads: [np.min(step, axis=0).tolist() for step in zip(*(run[1] for run in own), strict=True)]
        for threads, own in runs.items()
    }
    alone = python_ns + sum(map(sum, task_times[1]))
    print(f"{name}: {alone / 1e6:.1f} ms on one thread, in {len(task_times[1])} steps")
    steps = engine._core.specializations.runner.program.steps
    for threads, barrier in BARRIER_NS.items():
        kinds = runs[threads][0][0]
        durations = [
            makespan(times, threads) + barrier if kind == StepKind.PARALLEL else sum(times)
            for kind, times in zip(kinds, task_times[threads], strict=True)
        ]
        total = python_ns + sum(durations)
        work = python_ns + sum(map(sum, task_times[threads]))
        barriers = barrier * kinds.count(StepKind.PARALLEL)
        print(
            f"  {threads} threads: {alone / threads / total:.0%} efficient, {total / 1e6:.2f} ms. The tasks take "
            f"{work / alone:.2f}x as long in all, and barriers are {barriers / total:.0%}"
        )
        lost = Counter()
        for step, duration, times, coarse in zip(steps, durations, task_times[threads], task_times[1], strict=True):
            lost[f"{step.symbol} in {len(times)} tasks"] += duration - sum(coarse) / threads
        for kernel, nanoseconds in lost.most_common(listed):
            print(f"    {nanoseconds / total:5.1%} lost in {kernel}")


def measure_barrier(probes):
    """Print what a step of empty tasks takes on this machine's cores, to set beside the assumed costs."""
    threads, steps = available_cores(), 10_000
    x = np.ones((256, 256), np.float32)
    engine = tg.compile(lambda x: x @ x, (x,))
    engine(x)
    executable = engine._core.specializations.runner.executable
    table = np.tile(np.array([StepKind.PARALLEL, probes["empty"], 4 * threads, 0], np.int64), steps)
    times = [run_table(executable, executable.idle_frames[-1], table, steps) for _ in range(9)]
    print(f"A step of empty tasks takes {statistics.median(times) / steps:.0f} ns on these {threads} cores")


if __name__ == "__main__":
    probes = link_probes()
    print("Assumed barriers: " + ", ".join(f"{ns} ns on {threads} threads" for threads, ns in BARRIER_NS.items()))
    if available_cores() > 1:
        measure_barrier(probes)
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    for name, dynamic_shapes in ("bert-1x128", None), ("resnet50-1", None), ("minilm-32x128", ((sizes, sizes),)):
        model, inputs = build(name)
        with torch.no_grad():
            engine = tg.compile(model, inputs, dynamic_shapes=dynamic_shapes)
        estimate(f"{name}{', dynamic' if dynamic_shapes else ''}", engine, inputs, probes, *map(int, sys.argv[1:]))
