"""Version 1 of the C interface, as generated code sees it. `templates/header.h.in` is the caller's side of it.

Programs are compiled against these numbers, so none may change without a new `VERSION`. Every field is a 64-bit word.
"""

from enum import IntEnum

from tensorglass.ir.types import DType

VERSION = 1
MAX_RANK = 16


class ExportStatus(IntEnum):
    """What a function that can fail returns."""

    OK = 0
    BAD_CALL = 1
    BAD_INPUT = 2
    INDEX_OUT_OF_RANGE = 3
    DIVISION_BY_ZERO = 4
    TOO_SMALL = 5
    OUT_OF_MEMORY = 6
    BAD_WEIGHTS = 7
    UNSUPPORTED_CPU = 8


# These are ONNX's numbers.
DTYPE_CODES = {
    DType.F32: 1,
    DType.U8: 2,
    DType.I8: 3,
    DType.U16: 4,
    DType.I16: 5,
    DType.I32: 6,
    DType.I64: 7,
    DType.BOOL: 9,
    DType.F16: 10,
    DType.F64: 11,
    DType.U32: 12,
    DType.U64: 13,
    DType.BF16: 16,
    DType.U4: 21,
    DType.I4: 22,
    DType.U2: 25,
    DType.I2: 26,
}


class TensorField(IntEnum):
    """The words of a `tensorglass_tensor`."""

    NAME = 0
    DATA = 1
    BYTES = 2
    DTYPE = 3
    RANK = 4
    SHAPE = 5


TENSOR_WORDS = TensorField.SHAPE + MAX_RANK


class StepInfoField(IntEnum):
    """The words of a `tensorglass_step`."""

    MODULE = 0
    OPERATION = 1
    LOCATION = 2
    KERNEL = 3


class OpenOptionField(IntEnum):
    """The words of a `tensorglass_open_options`."""

    THREADS = 0
    MEMORY_LIMIT = 1
    VERIFY = 2


class RunOptionField(IntEnum):
    """The words of a `tensorglass_run_options`."""

    ARENA = 0
    ARENA_BYTES = 1
    STEP_NANOSECONDS = 2
