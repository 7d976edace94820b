"""ONNX Runtime's I/O binding, for memory on the CPU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from tensorglass.errors import InputError, OptionError
from tensorglass.system.pages import bytes_at


class IOBinding:
    """The inputs and the outputs of `run_with_iobinding`. Inputs are read where they lie, when the call is made."""

    def __init__(self) -> None:
        self.inputs: dict[str, Any] = {}
        # The caller's array or `OrtValue` for each output, or None for one that the call allocates.
        self.targets: dict[str, Any] = {}
        self._results: list[NDArray[Any]] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.inputs[name] = ortvalue

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _require_cpu(name, device_type)
        self.inputs[name] = _array_at(name, buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(name, device_type)
        self.targets[name] = None if buffer_ptr is None else _array_at(name, buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self.targets[name] = ortvalue

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        return [x.copy() for x in self._results]

    def get_outputs(self) -> list[Any]:
        return [*map(to_ort_value, self._results)]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.targets.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Do nothing, since the CPU has no queue to wait for."""

    synchronize_outputs = synchronize_inputs

    def deliver(self, results: list[NDArray[Any]]) -> None:
        """Keep a call's results, and copy each into the memory that was bound for it."""
        for (name, target), x in zip(self.targets.items(), results, strict=True):
            if target is None:
                continue
            bound = target if isinstance(target, np.ndarray) else target.numpy()
            if (bound.dtype, bound.shape) != (x.dtype, x.shape):
                raise InputError(
                    f"Output '{name}' is {x.dtype}{list(x.shape)}, but is bound to {bound.dtype}{list(bound.shape)}."
                )
            if bound is target:
                bound[...] = x
            else:
                target.update_inplace(x)
        self._results = results


def to_ort_value(array: NDArray[Any]) -> Any:
    """Copy an array into ONNX Runtime's `OrtValue`. Only a program that has that package asks for one."""
    from onnxruntime import OrtValue

    # One that borrowed the array would let go of it while the result of its `numpy()` was still in use.
    value = OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type)
    value.update_inplace(array)
    return value


def _require_cpu(name: str, device_type: str) -> None:
    if device_type != "cpu":
        raise OptionError(f"'{name}' is bound to the device '{device_type}', but the session runs on the CPU.")


def _array_at(name: str, address: int, element_type: Any, shape: Sequence[int] | None) -> NDArray[Any]:
    """View the caller's memory as an array. `element_type` is NumPy's, or ONNX's number for it."""
    if element_type is None or shape is None or (not address and 0 not in shape):
        raise InputError(f"Binding '{name}' to memory takes an element_type, a shape and a buffer_ptr.")
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(element_type) if isinstance(element_type, int) else element_type)
    return bytes_at(address, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
