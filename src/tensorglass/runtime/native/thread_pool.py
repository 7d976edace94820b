"""The one thread team of the process. Its threads run generated code only, and never take the GIL."""

import ctypes
import os

from tensorglass.program import abi
from tensorglass.program.program import Code
from tensorglass.runtime.native.linker import Library
from tensorglass.system.locks import Lock
from tensorglass.system.pages import Pages
from tensorglass.system.platform import init_mutex_and_condition, start_native_thread

_WORD = ctypes.c_int64


class ThreadPool:
    def __init__(self, launcher: Code) -> None:
        self._library = Library([launcher], (abi.RUN, abi.WORKER, abi.FINGERPRINT, abi.TRAPPED_RUN, abi.ON_FAULT))
        # ctypes releases the GIL around each call.
        self.run = ctypes.CFUNCTYPE(_WORD, ctypes.c_void_p)(self._library[abi.RUN])
        self.fingerprint = ctypes.PYFUNCTYPE(_WORD, ctypes.c_void_p, _WORD)(self._library[abi.FINGERPRINT])
        self.trapped_run = ctypes.CFUNCTYPE(_WORD, ctypes.c_void_p, ctypes.c_void_p)(self._library[abi.TRAPPED_RUN])
        self.on_fault = self._library[abi.ON_FAULT]
        self._record = Pages((abi.PoolField.WORKERS + abi.MAX_THREADS * abi.WorkerField.WORDS) * abi.WORD)
        self.address = self._record.address
        self.size = 1
        self._growing = Lock()
        os.register_at_fork(after_in_child=self._start_over)
        # Workers may still be spinning while the interpreter shuts down, so their code and record are never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def grow(self, size: int) -> None:
        with self._growing.held:
            while self.size < size:
                first = abi.PoolField.WORKERS + self.size * abi.WorkerField.WORDS
                words, seat = self._record.bytes.view("int64")[first:], self.address + first * abi.WORD
                words[abi.WorkerField.POOL], words[abi.WorkerField.NUMBER] = self.address, self.size
                init_mutex_and_condition(
                    seat + abi.WorkerField.MUTEX * abi.WORD, seat + abi.WorkerField.CONDITION * abi.WORD
                )
                self.size += 1
                # If the system refuses the thread, the others steal its seat's tasks.
                start_native_thread(self._library[abi.WORKER], seat)

    def _start_over(self) -> None:
        """A forked child has none of the workers, and may have been copied in the middle of a step."""
        self._record.bytes[: (abi.PoolField.WORKERS + self.size * abi.WorkerField.WORDS) * abi.WORD] = 0
        self.size = 1


_teams: dict[None, ThreadPool] = {}


def shared_pool(launcher: Code) -> ThreadPool:
    """The team, which runs the launcher of the first program to be loaded. They all have the same one."""
    return _teams.get(None) or _teams.setdefault(None, ThreadPool(launcher))
