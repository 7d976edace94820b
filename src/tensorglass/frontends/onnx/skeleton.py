"""Makes a model's skeleton: its ONNX message without the elements of its weights, which an engine keeps packed.

Each weight stays as a stub, an external tensor whose location is the weight's name.
"""

from collections.abc import Iterable
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper


def strip_weights(tensors: Iterable[tuple[TensorProto, str, NDArray[Any] | None]]) -> None:
    """Change a message's tensors, so that it holds no weight and needs no other file.

    Each comes with its name as a weight, and with its elements if it is too small to be one.
    """
    for tensor, name, elements in tensors:
        if elements is None:
            stub = TensorProto(data_type=tensor.data_type, dims=tensor.dims, data_location=TensorProto.EXTERNAL)
            stub.external_data.append(onnx.StringStringEntryProto(key="location", value=name))
        elif tensor.data_location == TensorProto.EXTERNAL:
            stub = helper.make_tensor("", tensor.data_type, tensor.dims, elements.reshape(-1))
        else:
            continue
        for field in TensorProto.DESCRIPTOR.fields:
            if field.name != "name":
                tensor.ClearField(field.name)
        stub.ClearField("name")
        tensor.MergeFrom(stub)


def stub_name(tensor: TensorProto) -> str | None:
    """Give the name of the weight that a skeleton's tensor stands for, or None if it holds its own elements."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return None
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
