"""Installs a native handler for SIGSEGV and SIGBUS, the signals that a bad address raises."""

import ctypes
import signal
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensorglass.system.platform import libc

# The layout of `struct sigaction` up to its flags, the value of SA_SIGINFO | SA_NODEFER, and the word of `siginfo_t`
# that is `si_addr`.
if sys.platform == "darwin":
    _SIGACTION_FORMAT = "Q4xi"
    _SIGACTION_FLAGS = 0x40 | 0x10
    ADDRESS_IN_SIGINFO = 3
else:
    _SIGACTION_FORMAT = "Q128xi12x"
    _SIGACTION_FLAGS = 0x40000004
    ADDRESS_IN_SIGINFO = 2


@contextmanager
def handling_faults(handler: int, old_action: Callable[[int], int]) -> Iterator[None]:
    """Handle SIGSEGV and SIGBUS with the native function at the address `handler`, for the length of the block.

    The handler may jump out instead of returning. Each signal's old action is saved at the address
    `old_action(signal)`, and is restored afterwards.
    """
    saved = {int(number): ctypes.c_void_p(old_action(number)) for number in (signal.SIGSEGV, signal.SIGBUS)}
    for number, old in saved.items():
        libc().sigaction(number, struct.pack(_SIGACTION_FORMAT, handler, _SIGACTION_FLAGS), old)
    try:
        yield
    finally:
        for number, old in saved.items():
            libc().sigaction(number, old, None)
