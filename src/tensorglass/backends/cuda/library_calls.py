"""Serializes a cuBLAS or cuDNN call. That is a library step's code, which the driver reads when it loads the step."""

from dataclasses import dataclass

from tensorglass.ir.indexing import Shape
from tensorglass.ir.types import DType
from tensorglass.program.encoding import decode, encode, record
from tensorglass.program.schema import DTYPE
from tensorglass.schedule.kernels import LibraryKernel, StridedTensor

CUBLAS = "cublas"
CUDNN = "cudnn"


@dataclass(frozen=True)
class LibraryCall:
    """The operands and settings of a `LibraryKernel`, with the name of the library that runs it."""

    library: str
    tensors: tuple[StridedTensor, ...]
    settings: tuple[Shape, ...]

    @staticmethod
    def of(kernel: LibraryKernel) -> "LibraryCall":
        return LibraryCall(CUDNN if kernel.is_convolution else CUBLAS, kernel.tensors, kernel.settings)


# A step's symbol is a digest of these records.
_SCHEMA = (
    DTYPE,
    record("LibraryKernel", LibraryCall, ["library", "tensors", "settings"]),
    record("Strided", StridedTensor, ["buffer", "shape", "strides", "offset"]),
)


def write_call(call: LibraryCall, dtype: DType) -> bytes:
    return encode((call, dtype), _SCHEMA)


def read_call(image: bytes) -> tuple[LibraryCall, DType]:
    call, dtype = decode(image, _SCHEMA)
    return call, dtype
