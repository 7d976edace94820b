"""Exports engines to C, and calls the libraries through ctypes, with version 1's structures written out again."""

import ctypes
import shutil
import subprocess
from ctypes import POINTER, byref, c_char_p, c_int64, c_void_p

import numpy as np
import pytest

from tensorglass.cli.main import main
from tensorglass.export.interface import DTYPE_CODES, ExportStatus

needs_c_compiler = pytest.mark.skipif(not (shutil.which("cc") and shutil.which("make")), reason="needs cc and make")
DTYPES = {code: dtype.numpy for dtype, code in DTYPE_CODES.items()}


class CTensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("data", c_void_p),
        ("bytes", c_int64),
        ("dtype", c_int64),
        ("rank", c_int64),
        ("shape", c_int64 * 16),
    )

    @staticmethod
    def of(x):
        code = next(code for code, dtype in DTYPES.items() if dtype == x.dtype)
        return CTensor(None, x.ctypes.data, x.nbytes, code, x.ndim, x.shape)

    @property
    def extents(self):
        return tuple(self.shape[: self.rank])

    def copied(self):
        dtype = DTYPES[self.dtype]
        contents = ctypes.string_at(self.data, int(np.prod(self.extents)) * dtype.itemsize)
        return np.frombuffer(contents, dtype).reshape(self.extents)


class CError(Exception):
    """Its text is the status's name and the library's message."""


def export(engine, folder, *options):
    """Save an engine beside `folder`, and export it there."""
    engine.save(path := folder.with_suffix(".tg"))
    assert main(["export", str(path), "-o", str(folder), *options]) == 0
    return folder


def make(folder, *targets):
    subprocess.run(["make", "-s", "CFLAGS=-std=c99 -pedantic -Wall -Wextra -Werror", *targets], cwd=folder, check=True)


def assert_same_bits(got, want):
    want = list(want.values()) if isinstance(want, dict) else want if isinstance(want, tuple | list) else [want]
    assert [(x.dtype, x.shape, x.tobytes()) for x in got] == [(x.dtype, x.shape, x.tobytes()) for x in want]


class CModel:
    """An open model of the shared library in `folder`, which this builds."""

    def __init__(self, folder, weights=None, threads=2, memory_limit=0, verify=0):
        if not (folder / "libmodel.so").exists():
            make(folder)
        self.library = library = ctypes.CDLL(str(folder / "libmodel.so"))
        library.model_last_error.restype = library.model_target.restype = c_char_p
        library.model_input.restype = library.model_output.restype = POINTER(CTensor)
        library.model_step.restype = POINTER(c_char_p * 4)
        self.handle = c_void_p()
        options = (c_int64 * 3)(threads, memory_limit, verify)
        self.check(library.model_open(bytes(weights or folder / "model.weights"), options, byref(self.handle)))
        self.output_count = library.model_output_count(self.handle)

    def __del__(self):
        self.library.model_close(self.handle)

    def check(self, status):
        if status:
            raise CError(f"{ExportStatus(status).name}: {self.library.model_last_error().decode()}")

    @property
    def target(self):
        return self.library.model_target(self.handle).decode()

    def steps(self):
        """Give each step's module, operation, location and kernel."""
        count = self.library.model_step_count(self.handle)
        return [[text.decode() for text in self.library.model_step(self.handle, c_int64(n))[0]] for n in range(count)]

    def plan(self, *inputs):
        outputs = (CTensor * self.output_count)()
        arena_bytes = c_int64()
        self.check(self.library.model_plan(self.handle, *_counted(inputs), *_counted(outputs), byref(arena_bytes)))
        return arena_bytes.value, [(x.extents, x.bytes) for x in outputs]

    def __call__(self, *inputs, out=None, arena=None, nanoseconds=None):
        """Make a call on arrays or `CTensor`s, and give copies of the outputs."""
        outputs, count = _counted(out or [CTensor() for _ in range(self.output_count)])
        options = (c_int64 * 3)()
        if arena is not None:
            options[:2] = arena.ctypes.data, arena.nbytes
        if nanoseconds is not None:
            options[2] = nanoseconds.ctypes.data
        status = self.library.model_run(self.handle, *_counted(inputs), outputs, count, options)
        assert out or not status or not any(x.data for x in outputs), "a failed call has left something to free"
        self.check(status)
        results = [x.copied() for x in outputs]
        for x in () if out else outputs:
            self.library.model_free(byref(x))
        return results


def _counted(tensors):
    if not isinstance(tensors, ctypes.Array):
        tensors = (CTensor * len(tensors))(*(x if isinstance(x, CTensor) else CTensor.of(x) for x in tensors))
    return tensors, c_int64(len(tensors))
