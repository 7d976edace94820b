"""Runs a compiled model on a feed, which is a dict of inputs as ONNX Runtime takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.api.engine import Engine
from tensorglass.api.onnx import core_for
from tensorglass.compiler.driver import start_job
from tensorglass.compiler.specializations import OnnxSpecializations
from tensorglass.errors import InputError
from tensorglass.frontends.onnx.inputs import input_dtype
from tensorglass.frontends.onnx.model import DeclaredInput, OnnxModel, declared_input
from tensorglass.frontends.onnx.operators.sequence_outputs import as_list, tensor_names, with_tensor_outputs
from tensorglass.onnx.metadata import ModelDescription
from tensorglass.options import Options
from tensorglass.system.garbage import without_full_collections

Inputs = tuple[DeclaredInput, ...]


class FeedRunner:
    """A model's engine, and further engines for feeds that depart from what it declares. They share their weights."""

    @without_full_collections()
    def __init__(self, model: OnnxModel, options: Options) -> None:
        self.description = ModelDescription(model.skeleton)
        self._output_names = model.body.outputs
        model, self._sequences = with_tensor_outputs(model)
        self._model = model
        self._options = options
        self._specializations = OnnxSpecializations(model, start_job(options), reuses_examples=True)
        self._specializations.guess()
        self.engine = Engine(core_for(model, self._specializations, options))
        self._defaults = {name: declared_input(x) for name, x in self.description.defaults.items()}
        self._names = [x.name for x in model.inputs]
        self._scalars = [n for n, x in enumerate(model.inputs) if x.shape == ()]
        self._positions = {name: n for n, name in enumerate(model.body.outputs)}
        self._variants: dict[Inputs, Engine] = {}

    def run(self, output_names: Sequence[str] | None, feed: Mapping[str, Any]) -> list[Any]:
        if not isinstance(feed, Mapping):
            raise InputError(f"The input feed should be a dict of arrays by name, not a {type(feed).__name__}.")
        if output_names:
            self._check_output_names(output_names)
        inputs = self._model.inputs
        arrays: list[Any] = [*map(feed.get, self._names)]
        if len(feed) != len(arrays) or not all(type(x) is np.ndarray for x in arrays):
            inputs = self._inputs_in(feed)
            arrays = [_as_array(feed[x.name], x) for x in inputs]
        if any(arrays[n].ndim for n in self._scalars):
            # ONNX Runtime takes a tensor of any rank where a scalar is declared.
            inputs = tuple(replace(x, shape=None) if x.shape == () else x for x in inputs)
        engine = self.engine if inputs is self._model.inputs else self._variant(inputs)
        result = engine(*arrays)
        outputs = [result] if len(self._model.body.outputs) == 1 else [*result]
        if not output_names and not self._sequences:
            return outputs
        return [self._pick(name, outputs) for name in output_names or self._output_names]

    def _pick(self, name: str, outputs: list[Any]) -> Any:
        """Take one of the model's outputs from the engine's. A sequence is a list of arrays."""
        if name in self._sequences:
            return as_list(*(outputs[self._positions[part]] for part in tensor_names(name)))
        return outputs[self._positions[name]]

    def _check_output_names(self, output_names: Sequence[str]) -> None:
        if isinstance(output_names, str):
            raise InputError(f"output_names should be a list, as in ['{output_names}'], or None for them all.")
        for name in output_names:
            if name not in self._output_names:
                raise InputError(f"There is no output {name!r}. The outputs are {', '.join(self._output_names)}.")

    def _inputs_in(self, feed: Mapping[str, Any]) -> Inputs:
        """List the model's inputs, and then the initializers that the feed overrides. None stands for no value."""
        given = [name for name, x in feed.items() if x is not None]
        problems = [f"'{name}' is missing" for name in self._names if name not in given]
        problems += [f"there is no input '{x}'" for x in given if x not in self._names and x not in self._defaults]
        if problems:
            raise InputError(f"The inputs are {', '.join(self._names) or 'none'}, but {' and '.join(problems)}.")
        overridden = tuple(x for name, x in self._defaults.items() if name in given)
        return self._model.inputs + overridden if overridden else self._model.inputs

    def _variant(self, inputs: Inputs) -> Engine:
        if inputs not in self._variants:
            model = replace(self._model, inputs=inputs)
            core = core_for(model, self._specializations.with_inputs(inputs), self._options)
            self._variants.setdefault(inputs, Engine(core))
        engine = self._variants[inputs]
        engine.threads = self.engine.threads
        return engine


def _as_array(x: Any, declared: DeclaredInput) -> NDArray[Any]:
    """Convert an `OrtValue` or nested lists to an array. Lists take the type that the model declares."""
    if isinstance(x, np.ndarray | np.generic):
        return np.asarray(x)
    if hasattr(x, "numpy"):
        return np.asarray(x.numpy())
    dtype = input_dtype(declared)
    try:
        return np.array(x, dtype.numpy)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"Input '{declared.name}' can't be made an array of {dtype}: {error}") from None
