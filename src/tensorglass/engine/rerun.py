"""Runs a whole call in PyTorch, where native code can't serve it. Only an engine compiled from PyTorch imports this."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tensorglass.engine.instance import Instance
from tensorglass.errors import InputError, TensorglassWarning, UnsupportedOperator
from tensorglass.runtime.pytorch.eager_graph import EagerGraph
from tensorglass.runtime.pytorch.tensors import TORCH, TORCH_DTYPES, from_numpy, to_numpy
from tensorglass.runtime.tensors import NeedsGradients
from tensorglass.system.signals import deferring_signals


class EagerRerun:
    """Runs the traced graph on an instance's own weights and state, on the device where the model was traced.

    `host_weights` are the weights that only PyTorch can hold, such as complex ones.
    """

    def __init__(
        self, instance: Instance, graph: EagerGraph, host_weights: dict[str, Tensor], device: torch.device
    ) -> None:
        self._instance = instance
        self._graph = graph
        self._host_weights = host_weights
        self._device = device
        self._warned: set[type] = set()

    def __call__(self, arguments: Sequence[Any], reason: Exception, threads: int) -> list[Any]:
        """Run the call in PyTorch with a warning, unless `strict` or `memory_limit` forbids that."""
        instance = self._instance
        needs_gradients = isinstance(reason, NeedsGradients)
        if needs_gradients:
            with torch.no_grad():
                instance.runner.check(TORCH, arguments, threads)
        if instance.options.strict and not needs_gradients:
            raise UnsupportedOperator(f"PyTorch would have to run this call, since {reason}. Pass a copy.") from None
        if instance.options.memory_limit is not None:
            raise InputError(f"PyTorch would have to run this call, past memory_limit, since {reason}.") from None
        if type(reason) not in self._warned:
            self._warned.add(type(reason))
            advice = "Call it under torch.no_grad(), or detach the input," if needs_gradients else "Pass a copy"
            message = f"This call runs in PyTorch, since {reason}. {advice} to run the compiled code."
            warnings.warn(message, TensorglassWarning, stacklevel=3)

        arguments = [from_numpy(x).to(self._device) if isinstance(x, np.ndarray) else x for x in arguments]
        writes_in_place = instance.state or instance.runner.program.mutated
        with instance.turn.held, deferring_signals() if writes_in_place else contextlib.nullcontext():
            tensors = self._tensors()
            results = self._graph(arguments, tensors)
            if self._device.type != "cpu":  # Then the graph has updated copies of the state.
                for name, array in instance.state.items():
                    array[...] = to_numpy(tensors[name])
        return results

    def as_reference(self, arguments: list[Any]) -> Callable[[], list[Any]]:
        """Give a function that computes a call's results from a copy of the state as it is now."""
        tensors = self._tensors()
        state = {name: tensors[name].clone() for name in self._instance.state}
        return functools.partial(self._graph, arguments, tensors | state)

    def _tensors(self) -> dict[str, Tensor]:
        arrays = {**self._instance.state, **self._instance.weights}
        tensors = {name: from_numpy(array).to(self._device) for name, array in arrays.items()}
        # A quantized weight is read back as float32, though the model's may have 16 bits.
        for name in self._instance.program.quantized:
            tensors[name] = tensors[name].to(TORCH_DTYPES[self._instance.traced().weights[name].node.dtype])
        return tensors | self._host_weights
