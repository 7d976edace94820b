"""Handlers for the signals that a bad address raises."""

import ctypes
import signal
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensorglass.system.platform import libc

# `struct sigaction` up to its flags, SA_SIGINFO | SA_NODEFER, and the word of `siginfo_t` that is `si_addr`.
_ACTION, _FLAGS, ADDRESS_IN_SIGINFO = (
    ("Q4xi", 0x40 | 0x10, 3) if sys.platform == "darwin" else ("Q128xi12x", 0x40000004, 2)
)


@contextmanager
def handling_faults(handler: int, old_action: Callable[[int], int]) -> Iterator[None]:
    """`handler` is native, and may jump out. Each signal's old action is kept at the address `old_action(signal)`."""
    saved = {int(number): ctypes.c_void_p(old_action(number)) for number in (signal.SIGSEGV, signal.SIGBUS)}
    for number, old in saved.items():
        libc().sigaction(number, struct.pack(_ACTION, handler, _FLAGS), old)
    try:
        yield
    finally:
        for number, old in saved.items():
            libc().sigaction(number, old, None)
