"""Generates the code that starts the thread pool's workers, and stops them when the last model is closed."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.backends.cpu.builder.symbols import address_of
from tensorglass.backends.cpu.work_stealing import signal_worker, worker_record
from tensorglass.export.interface import ExportStatus
from tensorglass.export.runtime.functions import GeneratedFunction, call_for_int, is_set, is_zero, locked
from tensorglass.export.runtime.mappings import map_zeros, unmap
from tensorglass.export.runtime.records import MUTEX_WORDS, SHARED_POOL, MappingField, SharedPoolField
from tensorglass.ir.types import DType
from tensorglass.program.abi import MAX_THREADS, WORD, WORKER, WorkerField, worker_offset

_RECORD_WORDS = worker_offset(MAX_THREADS)
# Room for a `sigset_t` or an `fenv_t`.
_SAVED_WORDS = 16
_FE_DFL_ENV = -1


@contextmanager
def default_float_mode(b: Builder) -> Iterator[None]:
    """Emit the `with` body in the floating-point mode that workers have, so that no result depends on the caller's."""
    saved = b.stack_array(DType.I64, _SAVED_WORDS)
    b.call("fegetenv", saved)
    b.call("fesetenv", _FE_DFL_ENV)
    yield
    b.call("fesetenv", saved)


@GeneratedFunction
def join_pool(b: Builder) -> Value:
    """Count one more open model. Returns a status."""
    owner = _owner(b)
    status = b.variable(ExportStatus.OK)
    with locked(b, owner + SharedPoolField.MUTEX):
        with b.when(is_zero(b, owner[SharedPoolField.KNOWS_OF_FORKS])):
            b.call("pthread_atfork", 0, 0, _forget_workers.address(b))
            owner[SharedPoolField.KNOWS_OF_FORKS] = 1
        with b.when(is_zero(b, owner[SharedPoolField.MODELS])):
            status.value = map_zeros(b, owner + SharedPoolField.RECORD, (_RECORD_WORDS + MAX_THREADS) * WORD)
            owner[SharedPoolField.SIZE] = 1
        owner[SharedPoolField.MODELS] += b.convert(is_zero(b, status.value), DType.I64)
    return status.value


@GeneratedFunction
def leave_pool(b: Builder) -> None:
    """Count one open model fewer. After the last, the workers have ended."""
    owner = _owner(b)
    with locked(b, owner + SharedPoolField.MUTEX):
        owner[SharedPoolField.MODELS] -= 1
        with b.when(is_zero(b, owner[SharedPoolField.MODELS])):
            pool = _record(b)
            with b.loop(owner[SharedPoolField.SIZE], start=1) as number:
                worker = worker_record(pool, number)
                worker.atomic_store(WorkerField.STOP, 1)
                signal_worker(b, worker)
            with b.loop(owner[SharedPoolField.SIZE], start=1) as number:
                thread = _threads(pool)[number]
                with b.when(is_set(b, thread)):
                    b.call("pthread_join", thread, 0)
            unmap(b, owner + SharedPoolField.RECORD)


@GeneratedFunction
def start_workers(b: Builder, size: Value) -> Value:
    """Start workers until there are `size` threads, counting the caller. Returns the address of the pool's record."""
    owner = _owner(b)
    pool = _record(b)
    is_too_small = owner.atomic_load(SharedPoolField.SIZE) < size
    with b.when(is_too_small, likely=False), locked(b, owner + SharedPoolField.MUTEX), _signals_blocked(b):
        with b.loop(size, start=owner[SharedPoolField.SIZE]) as number:
            worker = worker_record(pool, number)
            worker[WorkerField.POOL] = pool.address
            worker[WorkerField.NUMBER] = number
            thread = _threads(pool) + number
            with b.when(is_set(b, call_for_int(b, "pthread_create", thread, 0, _run_worker.address(b), worker))):
                thread[0] = 0  # The system has refused the thread, so the others steal its tasks.
        owner.atomic_store(SharedPoolField.SIZE, b.maximum(size, owner[SharedPoolField.SIZE]))
    return pool.address


@contextmanager
def _signals_blocked(b: Builder) -> Iterator[None]:
    """Emit the `with` body with all signals blocked. New threads inherit that, and so take none of the program's."""
    every_signal = b.stack_array(DType.I64, _SAVED_WORDS)
    saved = b.stack_array(DType.I64, _SAVED_WORDS)
    b.call("sigfillset", every_signal)
    b.call("pthread_sigmask", signal.SIG_SETMASK, every_signal, saved)
    yield
    b.call("pthread_sigmask", signal.SIG_SETMASK, saved, 0)


@GeneratedFunction
def _run_worker(b: Builder, worker: Pointer) -> None:
    with default_float_mode(b):
        b.call(WORKER, worker)


@GeneratedFunction
def _forget_workers(b: Builder) -> None:
    """Empty the pool in a forked child, which has no workers. Its next call starts some."""
    owner = _owner(b)
    b.call("memset", owner + SharedPoolField.MUTEX, 0, MUTEX_WORDS * WORD)
    with b.when(owner[SharedPoolField.MODELS] > 0):
        pool = _record(b)
        b.call("memset", pool, 0, worker_record(pool, owner[SharedPoolField.SIZE]).address - pool.address)
        owner[SharedPoolField.SIZE] = 1


def _owner(b: Builder) -> Pointer:
    return b.pointer(address_of(b, SHARED_POOL))


def _record(b: Builder) -> Pointer:
    return b.pointer(_owner(b)[SharedPoolField.RECORD + MappingField.START])


def _threads(pool: Pointer) -> Pointer:
    return pool + _RECORD_WORDS
