"""What the thread pool's workers take over from the calling thread, and what they must not."""

import ctypes
import ctypes.util
import os
import threading

import numpy as np
import pytest
import torch
from support.helpers import run_python

import tensorglass as tg
from tensorglass.system import platform, threads

# C's FE_UPWARD.
ROUND_UP = {"x86_64": 0x800, "aarch64": 0x400000}[platform.architecture()]
LIBM = ctypes.CDLL(ctypes.util.find_library("m"))
MODES = {
    "flushing": lambda is_on: torch.set_flush_denormal(is_on),
    "rounding up": lambda is_on: LIBM.fesetround(ROUND_UP if is_on else 0),
}
CORES = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
needs_two_cores = pytest.mark.skipif(len(CORES) < 2, reason="needs an affinity mask with two cores")


@pytest.mark.parametrize("mode", MODES)
def test_workers_compute_in_the_callers_floating_point_mode(mode):
    x = np.linspace(1e-30, 2e-30, 1 << 22, dtype=np.float32)
    factor = np.float32(1e-10)
    engine = tg.compile(lambda x: x * float(factor), (x,), threads=3)
    expected = {}
    try:
        for is_on in False, True, False:
            MODES[mode](is_on)
            expected[is_on] = (x * factor).view(np.int32)
            for _ in range(10):  # A worker may wake too late for any one call.
                assert np.array_equal(engine(x).view(np.int32), expected[is_on])
    finally:
        MODES[mode](False)
    assert not np.array_equal(expected[False], expected[True])


def test_the_floating_point_mode_is_handed_to_a_thread_that_does_not_inherit_it():
    """The routine is made in one mode, and its thread is started in another."""
    seen = []
    body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda argument: seen.append((argument, threads.float_mode())))
    torch.set_flush_denormal(True)
    try:
        flushing = threads.float_mode()
        routine = threads._in_this_float_mode(ctypes.cast(body, ctypes.c_void_p).value, threading.Event())
    finally:
        torch.set_flush_denormal(False)
    thread = threading.Thread(target=routine, args=(7,))
    thread.start()
    thread.join()
    assert seen == [(7, flushing)] and flushing != threads.float_mode()


@needs_two_cores
@pytest.mark.long
@pytest.mark.parametrize("binding", ["OMP_PROC_BIND", "GOMP_CPU_AFFINITY"])
def test_openmp_binding_the_caller_takes_no_core_from_the_workers(binding, monkeypatch):
    cores = sorted(CORES)[:2]
    monkeypatch.setenv(binding, "close" if binding == "OMP_PROC_BIND" else " ".join(map(str, cores)))
    printed = run_python(f"""
        import os
        os.sched_setaffinity(0, {cores})
        import numpy as np, torch, tensorglass as tg
        from tensorglass.system import cores
        cores._quotas = lambda root: []
        cores._core_of = lambda cpu, root: cpu
        torch.ones(1 << 20).exp()
        assert len(os.sched_getaffinity(0)) == 1
        x = np.ones((256, 256), np.float32)
        engine = tg.compile(lambda x: x @ x, (x,))
        before = set(os.listdir("/proc/self/task"))
        engine(x)
        workers = set(os.listdir("/proc/self/task")) - before
        print(engine.threads, [sorted(os.sched_getaffinity(int(worker))) for worker in workers])
        print(sorted(os.sched_getaffinity(0)))
        os.sched_setaffinity(0, {cores[1:]})  # The user's own choice still counts.
        print(cores.available_cores())
    """)
    assert printed.splitlines() == [f"2 [{cores}]", str(cores[:1]), "1"]
