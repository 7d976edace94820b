"""Writes and reads NumPy's `.npy` format, so that a full disk or a damaged header is always reported as such."""

import math
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

_HEADER_READERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}


class PickledArray(ValueError):
    """A `.npy` file holds Python objects, which are never loaded."""


def write_npy(file: IO[bytes], array: NDArray[Any]) -> None:
    """Write an array in row-major order.

    `np.save` is not used, since it writes through a C stream of its own and ignores an error in flushing that.
    """
    array = np.asarray(array, order="C")
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
    file.write(array.reshape(-1).view(np.uint8).data)


def write_npy_rows(file: IO[bytes], chunks: Iterable[NDArray[np.float32]], width: int) -> None:
    """Write chunks of rows of that `width` to a seekable file as one float32 matrix, without holding them all."""

    def write_header(rows: int) -> None:
        # NumPy pads a header so that its length does not change as the first axis grows.
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})

    write_header(0)
    rows = 0
    for chunk in chunks:
        file.write(chunk.astype("<f4", copy=False).tobytes())
        rows += len(chunk)
    file.seek(0)
    write_header(rows)


def read_npy(file: IO[bytes], size: int) -> NDArray[Any]:
    """Read the array in a seekable file of `size` bytes. Raises `ValueError` if it is truncated or damaged."""
    try:
        shape, _, dtype = _HEADER_READERS[np.lib.format.read_magic(file)](file)
    except OSError:
        raise
    except Exception as error:  # NumPy parses the header as Python, which fails in many ways.
        raise ValueError(f"its header can't be parsed ({str(error)[:200]})") from None
    if dtype.hasobject:
        raise PickledArray("it holds Python objects")
    # NumPy allocates whatever the header asks for, before it finds out how much there is to read.
    needed = file.tell() + math.prod(shape) * dtype.itemsize
    if needed > size:
        raise ValueError(f"it has {size:,} bytes, and its header calls for {needed:,}")
    file.seek(0)
    array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    return array
