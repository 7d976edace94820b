"""A lock that a forked child finds open, since the thread that held it does not exist there."""

import os
import threading
import weakref


class Lock:
    def __init__(self) -> None:
        self.held = threading.RLock()
        _locks.add(self)


def _open_all() -> None:
    for lock in _locks:
        lock.held = threading.RLock()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_open_all)
