"""ONNX's backend interface: `prepare(model).run(inputs)`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep

from tensorglass.api.compiling import compile
from tensorglass.api.engine import Engine
from tensorglass.errors import OptionError
from tensorglass.frontends.onnx.functions import NEWEST_OPSET, missing_operations
from tensorglass.frontends.onnx.model import read_model
from tensorglass.program.portable import named_tuple

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class Prepared(BackendRep):
    """A compiled model behind ONNX's `BackendRep`."""

    def __init__(self, engine: Engine, outputs: tuple[str, ...]) -> None:
        self.engine = engine
        self._outputs = named_tuple("Outputs", outputs)
        self._single = len(outputs) == 1

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run the model on a list of arrays, a dict of them by name, or one array."""
        listed = inputs if isinstance(inputs, list | tuple) else [inputs]
        results = self.engine(**inputs) if isinstance(inputs, Mapping) else self.engine(*listed)
        outputs: tuple[Any, ...] = self._outputs(results) if self._single else results
        return outputs


class TensorglassBackend(Backend):
    """ONNX's `Backend`, whose methods this module also gives as functions."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether every operator is known. `prepare` may still refuse a type or an attribute."""
        return not any(missing_operations(read_model(model))) and cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        """Compile a model. `kwargs` are `tg.compile`'s options, but for the tolerances that ONNX's test runner adds."""
        if not cls.supports_device(device):
            raise OptionError(f"The device should be 'CPU', not {device!r}.")
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return Prepared(compile(model, **options), tuple(x.name for x in model.graph.output))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Wrap one node in a model for these inputs, and run that."""
        helper = onnx.helper
        given = [name for name in node.input if name]
        named = inputs if isinstance(inputs, Mapping) else dict(zip(given, inputs, strict=True))
        arrays = {name: np.asarray(x) for name, x in named.items()}
        declared = [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for k, x in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = kwargs.pop("opset_version", min(NEWEST_OPSET, onnx.defs.onnx_opset_version()))
        graph = helper.make_graph([node], node.op_type, declared, outputs)
        return cls.prepare(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), device, **kwargs
        ).run(arrays)


is_compatible = TensorglassBackend.is_compatible
supports_device = TensorglassBackend.supports_device
prepare = TensorglassBackend.prepare
run_model = TensorglassBackend.run_model
run_node = TensorglassBackend.run_node
