"""The idioms in which the C interface's code is written: functions, records, lists and locks."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensorglass.backends.cpu.builder import Builder, Integer, Module, Pointer, Value
from tensorglass.backends.cpu.builder.symbols import address_of
from tensorglass.ir.types import DType
from tensorglass.program.abi import WORD


class GeneratedFunction:
    """A decorator for `emit(b, ...)`, which writes a function's body and returns its result, or None for zero.

    Calling the decorated name emits a call, and defines the function on first use. A parameter that is annotated as a
    `Pointer` points to words.
    """

    def __init__(self, emit: Callable[..., Integer | None], name: str = "") -> None:
        self._emit = emit
        self.symbol = f"tensorglass_c_{name or emit.__name__.lstrip('_')}"
        _, *parameters = inspect.signature(emit).parameters.values()
        self._are_pointers = [parameter.annotation is Pointer for parameter in parameters]

    def __call__(self, b: Builder, *arguments: Integer | Pointer) -> Value:
        self.define(b.module)
        return b.call(self.symbol, *arguments)

    def address(self, b: Builder) -> Value:
        self.define(b.module)
        return address_of(b, self.symbol)

    def define(self, module: Module) -> None:
        if module.has(self.symbol):
            return
        with module.function(self.symbol, len(self._are_pointers)) as b:
            parameters = zip(b.parameters, self._are_pointers, strict=True)
            result = self._emit(b, *(b.pointer(x) if is_pointer else x for x, is_pointer in parameters))
            b.result = b.value(0 if result is None else result)


def is_zero(b: Builder, x: Value | Pointer) -> Value:
    """Tell whether a word is zero, or a pointer is null."""
    return b.equal(x.address if isinstance(x, Pointer) else x, 0)


def is_set(b: Builder, x: Value | Pointer) -> Value:
    return ~is_zero(b, x)


def call_for_int(b: Builder, function: str, *arguments: Integer | Pointer) -> Value:
    """Call a C function that returns an `int`, whose register's upper half is undefined."""
    return b.convert(b.convert(b.call(function, *arguments), DType.I32), DType.I64)


def return_if(b: Builder, condition: Value, result: Integer = 0) -> None:
    with b.when(condition):
        b.return_early(result)


def return_if_failed(b: Builder, status: Value) -> None:
    """Pass on a callee's status, unless that is `OK`."""
    return_if(b, is_set(b, status), status)


def length_of(b: Builder, array: Value) -> Value:
    return b.pointer(array)[0]


def items_of(b: Builder, array: Value) -> Pointer:
    return b.pointer(array) + 1


def copy_array(b: Builder, array: Value, to: Pointer) -> None:
    b.call("memcpy", to, items_of(b, array), length_of(b, array) * WORD)


@contextmanager
def each_record(b: Builder, records: Value) -> Iterator[tuple[Value, Pointer]]:
    """Emit the `with` body as a loop over a list, and give it each position and record."""
    with b.loop(length_of(b, records)) as position:
        yield position, b.pointer(items_of(b, records)[position])


@contextmanager
def locked(b: Builder, mutex: Pointer) -> Iterator[None]:
    """Emit the `with` body under a mutex. It must not return early."""
    b.call("pthread_mutex_lock", mutex)
    yield
    b.call("pthread_mutex_unlock", mutex)


def option(b: Builder, options: Pointer, field: int) -> Value:
    """Read one of the caller's options. They are all zero if the pointer is null."""
    value = b.variable(0)
    with b.when(is_set(b, options)):
        value.value = options[field]
    return value.value
