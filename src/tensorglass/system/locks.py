"""A fork-safe lock."""

import os
import threading
import weakref


class Lock:
    """A reentrant lock, taken by `with lock.held:`, that is reset to unlocked in a forked child.

    The thread that held it at the fork does not exist in the child, and so could never release it.
    """

    def __init__(self) -> None:
        self.held = threading.RLock()
        _locks.add(self)


def _reset_all() -> None:
    for lock in _locks:
        lock.held = threading.RLock()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_reset_all)
