"""The process's one thread pool. Its workers run generated code only, and never take the GIL."""

import ctypes
import os

from tensorglass.program import abi
from tensorglass.program.program import Code
from tensorglass.runtime.native.linker import Library
from tensorglass.system.cores import available_cores
from tensorglass.system.locks import Lock
from tensorglass.system.pages import Pages
from tensorglass.system.threads import float_mode, init_mutex_and_condition, start_native_thread

_WORD = ctypes.c_int64


class ThreadPool:
    """The workers and the launcher's entry points. `launcher.py` and `work_stealing.py` generate their code.

    A result must not depend on which thread computed it. A worker keeps the floating-point mode in which it was
    started, so there is a group of them for each mode that a caller has had, which is almost always just one.
    """

    def __init__(self, launcher: Code) -> None:
        entry_points = (
            abi.RUN,
            abi.RUN_TAPE,
            abi.WORKER,
            abi.FINGERPRINT,
            abi.WORDS_MATCH,
            abi.TRAPPED_RUN,
            abi.ON_FAULT,
        )
        self._library = Library([launcher], entry_points)
        # ctypes releases the GIL around each call.
        self.run = ctypes.CFUNCTYPE(_WORD, ctypes.c_void_p)(self._library[abi.RUN])
        self.run_tape = ctypes.PYFUNCTYPE(_WORD, _WORD, _WORD, _WORD, _WORD)(self._library[abi.RUN_TAPE])
        self.fingerprint = ctypes.PYFUNCTYPE(_WORD, ctypes.c_void_p, _WORD)(self._library[abi.FINGERPRINT])
        self.words_match = ctypes.PYFUNCTYPE(_WORD, _WORD, _WORD)(self._library[abi.WORDS_MATCH])
        self.trapped_run = ctypes.CFUNCTYPE(_WORD, ctypes.c_void_p, ctypes.c_void_p)(self._library[abi.TRAPPED_RUN])
        self.on_fault = self._library[abi.ON_FAULT]
        self._groups: dict[bytes, WorkerGroup] = {}
        # Workers may still be spinning while the interpreter shuts down, so their code and records are never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def workers(self, size: int) -> int:
        """Give the address of a group of `size` threads, counting the caller, in the caller's floating-point mode."""
        mode = float_mode()
        group = self._groups.get(mode) or self._groups.setdefault(mode, WorkerGroup(self._library[abi.WORKER]))
        if group.size < size:
            group.grow(size)
        return group.address


class WorkerGroup:
    """Threads that run the native function at `main_loop`, and the record through which callers hand them steps."""

    def __init__(self, main_loop: int) -> None:
        self._main_loop = main_loop
        self._record = Pages(abi.worker_offset(abi.MAX_THREADS) * abi.WORD)
        self.address = self._record.address
        self.size = 1
        self._growing = Lock()
        os.register_at_fork(after_in_child=self._start_over)

    def grow(self, size: int) -> None:
        """Start workers until there are `size`, counting the calling thread."""
        with self._growing.held:
            self._record.bytes.view("int64")[abi.worker_offset(0) + abi.WorkerField.CORES] = available_cores()
            while self.size < size:
                first = abi.worker_offset(self.size)
                words = self._record.bytes.view("int64")[first:]
                record = self.address + first * abi.WORD
                words[abi.WorkerField.POOL] = self.address
                words[abi.WorkerField.NUMBER] = self.size
                init_mutex_and_condition(
                    record + abi.WorkerField.MUTEX * abi.WORD, record + abi.WorkerField.CONDITION * abi.WORD
                )
                self.size += 1
                # If the system refuses the thread, the others steal its tasks.
                start_native_thread(self._main_loop, record)

    def _start_over(self) -> None:
        """Forget the workers in a forked child, which has none and may have been copied in the middle of a step."""
        self._record.bytes[: abi.worker_offset(self.size) * abi.WORD] = 0
        self.size = 1


# It has one key, since `setdefault` is atomic and so needs no lock.
_pools: dict[None, ThreadPool] = {}


def shared_pool(launcher: Code) -> ThreadPool:
    """Give the pool, which runs the launcher of the first program to be loaded. All programs have the same one."""
    return _pools.get(None) or _pools.setdefault(None, ThreadPool(launcher))
