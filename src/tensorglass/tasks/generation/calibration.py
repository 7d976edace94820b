"""Calibrates a language model's int4 weights on text, a decoder layer at a time. This needs PyTorch.

Two sets of hidden states go through the layers: the float model's, and those of the model as it is rounded so far.
Only the current layer's weights are held in float32.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tensorglass.compiler import progress
from tensorglass.errors import NotFinite
from tensorglass.tasks.generation.gptq import InputStatistics, round_with_feedback
from tensorglass.tasks.generation.rounded_weights import RoundedMatrix
from tensorglass.weights.lazy import LazyTensor

Weights = dict[str, Tensor]
Rounded = dict[str, RoundedMatrix]

_STAGE = "Calibrating"


@dataclass(frozen=True)
class _LayerCall:
    """The arguments of a decoder layer on one window, besides its hidden states."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def run(self, layer: nn.Module, hidden: Tensor, weights: Weights) -> Tensor:
        """Run `layer` with `weights` in place of those of its own that have the same names."""
        output = torch.func.functional_call(layer, weights, (hidden, *self.args), dict(self.kwargs))
        result: Tensor = output[0] if isinstance(output, tuple) else output
        return result


class _Enough(Exception):
    """Ends a forward pass once the input that was wanted has been seen."""


def calibrated_weights(
    model: nn.Module, layers: Mapping[str, nn.Module], windows: Sequence[list[int]], chosen: Collection[str]
) -> Rounded:
    """Round the weights of the linear modules at the paths `chosen`, within the decoder `layers`. `model` is unchanged.

    Returns the new weights by name.
    """
    progress.report(_STAGE, 0, len(layers))
    exact, calls = zip(*(_record_calls(model, list(layers.values()), window) for window in windows), strict=True)
    states = _HiddenStates(list(exact), list(exact))
    del exact
    rounded: Rounded = {}
    for number, (path, layer) in enumerate(layers.items()):
        linears = {
            name: module
            for name, module in layer.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and f"{path}.{name}" in chosen
        }
        weights = states.pass_through(layer, linears, [of_window[number] for of_window in calls])
        rounded |= {f"{path}.{name}": weight for name, weight in weights.items()}
        progress.report(_STAGE, number + 1, len(layers))
    return rounded


def _record_calls(model: nn.Module, layers: list[nn.Module], window: list[int]) -> tuple[Tensor, list[_LayerCall]]:
    """Run the model on one window. Returns the first layer's hidden states, and each layer's other arguments."""
    first: list[Tensor] = []
    calls = []

    def record(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        others = dict(kwargs)
        hidden = args[0] if args else others.pop("hidden_states")
        calls.append(_LayerCall(args[1:], others))
        if layer is layers[0]:
            first.append(hidden)
        if layer is layers[-1]:
            raise _Enough

    with _hooked(layers, record), contextlib.suppress(_Enough):
        model(input_ids=torch.tensor([window]), use_cache=False)
    return first[0], calls


@contextlib.contextmanager
def _hooked(modules: Collection[nn.Module], hook: Callable[..., None]) -> Iterator[None]:
    """Call `hook(module, args, kwargs)` before each of `modules` runs."""
    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield


@dataclass
class _HiddenStates:
    """Each window's hidden states before a layer: in the float model, and in the one that is rounded so far."""

    exact: list[Tensor]
    rounded: list[Tensor]

    def pass_through(self, layer: nn.Module, linears: Mapping[str, nn.Module], calls: list[_LayerCall]) -> Rounded:
        """Round a layer's `linears` in the order in which they run, and move on to the next layer's hidden states."""
        weights = _widened_matrices(layer)
        exact_inputs = self._run_exactly(layer, linears, calls, weights)
        rounded: Rounded = {}
        # Modules that read the same tensor, as the queries, keys and values do, share their statistics.
        groups: dict[int, list[str]] = {}
        for name, inputs in exact_inputs.items():
            if len(inputs) == len(calls):  # An expert may run for only some windows, and is then rounded plainly.
                groups.setdefault(id(inputs[0]), []).append(name)
        for names in groups.values():
            statistics = self._statistics(layer, linears[names[0]], calls, weights, exact_inputs[names[0]])
            if not statistics.gram.isfinite().all():
                raise NotFinite(f"On the calibration text, the input of '{names[0]}' is not finite.")
            for name in names:
                key = f"{name}.weight"
                rounded[key] = _rounded(linears[name], weights.get(key), statistics)
                weights[key] = rounded[key].decode()
                del exact_inputs[name]
        self.rounded = [call.run(layer, x, weights) for call, x in zip(calls, self.rounded, strict=True)]
        return rounded

    def _run_exactly(
        self, layer: nn.Module, linears: Mapping[str, nn.Module], calls: list[_LayerCall], weights: Weights
    ) -> dict[str, list[Tensor]]:
        """Advance the float model's hidden states. Returns each linear module's inputs, in the order of their calls."""
        names = {module: name for name, module in linears.items()}
        inputs: dict[str, list[Tensor]] = {}
        with _hooked(names, lambda module, args, _: inputs.setdefault(names[module], []).append(args[0])):
            self.exact = [call.run(layer, x, weights) for call, x in zip(calls, self.exact, strict=True)]
        return inputs

    def _statistics(
        self, layer: nn.Module, linear: nn.Module, calls: list[_LayerCall], weights: Weights, exact: list[Tensor]
    ) -> InputStatistics:
        """Run the rounded layer as far as `linear`, and compare that module's inputs with the `exact` ones."""
        features = exact[0].shape[-1]
        statistics = InputStatistics(features)
        seen: list[Tensor] = []

        def stop(_: nn.Module, args: tuple[Any, ...], __: Any) -> None:
            seen.append(args[0])
            raise _Enough

        with _hooked([linear], stop):
            for call, hidden, wanted in zip(calls, self.rounded, exact, strict=True):
                with contextlib.suppress(_Enough):
                    call.run(layer, hidden, weights)
                # A router may send an expert other tokens than it does in the float model.
                inputs = seen.pop() if seen and seen[-1].shape == wanted.shape else wanted
                statistics.add(inputs.reshape(-1, features), wanted.reshape(-1, features))
                seen.clear()
        return statistics


def _widened_matrices(layer: nn.Module) -> Weights:
    """Read a layer's lazy matrices once for all windows. A stack of experts is far larger, and stays lazy."""
    lazy = ((name, x) for name, x in layer.named_parameters() if isinstance(x, LazyTensor) and x.dim() == 2)
    return {name: x.materialize().contiguous() for name, x in lazy}


def _rounded(linear: Any, widened: Tensor | None, statistics: InputStatistics) -> RoundedMatrix:
    """Round a linear module's weight, or else its `widened` copy if it has one."""
    weight = linear.weight if widened is None else widened
    if isinstance(linear, Conv1D):  # Its weight is `[input, output]`.
        return round_with_feedback(weight, statistics)
    return replace(round_with_feedback(weight.T, statistics), is_transposed=True)
