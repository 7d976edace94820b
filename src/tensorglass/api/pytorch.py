"""`tg.compile` for a PyTorch model."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tensorglass.api.engine import Engine
from tensorglass.backends.cuda.runtime.first_result import check_first_result
from tensorglass.backends.cuda.runtime.tensors import gpu_of
from tensorglass.backends.cuda.target import CudaTarget
from tensorglass.compiler.calibration import calibrate
from tensorglass.compiler.compilation import Compilation
from tensorglass.compiler.precision import with_precision
from tensorglass.compiler.targets import choose_target
from tensorglass.engine.instance import Instance
from tensorglass.errors import InputError, TensorglassWarning, UnsupportedOperator
from tensorglass.frontends.pytorch.export import capture
from tensorglass.frontends.pytorch.importer import import_graph
from tensorglass.frontends.pytorch.policy import Policy
from tensorglass.options import Options
from tensorglass.runtime.pytorch.eager_graph import EagerGraph
from tensorglass.runtime.pytorch.tensors import TORCH, from_numpy, to_numpy
from tensorglass.runtime.tensors import NeedsGradients
from tensorglass.system.garbage import without_full_collections
from tensorglass.system.pages import return_free_heap


@without_full_collections()
def compile_model(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, options: Options
) -> Engine:
    # Mistakes in the options are found before the seconds that tracing takes.
    owned = [*model.parameters(), *model.buffers()] if isinstance(model, torch.nn.Module) else []
    if isinstance(model, torch.export.ExportedProgram):
        owned = [node.meta.get("val") for node in model.graph.nodes]
    gpu = gpu_of([*owned, *tree_leaves((args, dict(kwargs) if isinstance(kwargs, Mapping) else None))])
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    target, policy = choose_target(options, gpu), Policy.parse(options.allow, options.deny)
    captured = capture(model, args, kwargs, dynamic_shapes)
    imported = import_graph(captured.module, captured.roles, policy)
    name = getattr(model, "__qualname__", type(getattr(model, "_orig_mod", model)).__qualname__)

    def build(chosen: Options) -> Engine:
        graph = with_precision(imported.graph, chosen)
        compilation = Compilation(name, graph, imported.signature, target, chosen, imported.host)
        instance = compilation.instance(TORCH, {name: x.detach().cpu() for name, x in imported.tensors.items()})
        rerun = _Rerun(instance, captured.replay, imported.foreign, device)
        if isinstance(target, CudaTarget):
            check_first_result(instance.runner, rerun.as_reference, device)
        return Engine(instance, captured.parameters, captured.result, chosen, rerun)

    engine = build(options) if options.calibration is None else calibrate(build, options)
    imported.tensors.clear()  # Cycles keep the importer alive for a while, and it must not keep the model's weights.
    return_free_heap()
    return engine


class _Rerun:
    """Runs a whole call in PyTorch, where native code can't serve it."""

    def __init__(
        self, instance: Instance, replay: EagerGraph, foreign: dict[str, Tensor], device: torch.device
    ) -> None:
        self._device = device
        self._instance, self._replay, self._foreign = instance, replay, foreign
        self._warned: set[type] = set()

    def __call__(self, arguments: Sequence[Any], reason: Exception, threads: int) -> list[Any]:
        instance, gradients = self._instance, isinstance(reason, NeedsGradients)
        if gradients:
            with torch.no_grad():
                instance.runner.check(TORCH, arguments, threads)
        if instance.options.strict and not gradients:
            raise UnsupportedOperator(f"PyTorch would have to run this call, since {reason}. Pass a copy.") from None
        if instance.options.memory_limit is not None:
            raise InputError(f"PyTorch would have to run this call, past memory_limit, since {reason}.") from None
        if type(reason) not in self._warned:
            self._warned.add(type(reason))
            advice = "Call it under torch.no_grad(), or detach the input," if gradients else "Pass a copy"
            warnings.warn(
                f"This call runs in PyTorch, since {reason}. {advice} to run the compiled code.", TensorglassWarning, 3
            )
        with instance.turn.held:
            tensors = self._tensors()
            results = self._replay(
                [from_numpy(x).to(self._device) if isinstance(x, np.ndarray) else x for x in arguments], tensors
            )
            for name, array in instance.state.items() if self._device.type != "cpu" else ():
                array[...] = to_numpy(tensors[name])
        return results

    def as_reference(self, arguments: list[Any]) -> Callable[[], list[Any]]:
        tensors = self._tensors()
        return functools.partial(
            self._replay, arguments, tensors | {x: tensors[x].clone() for x in self._instance.state}
        )

    def _tensors(self) -> dict[str, Tensor]:
        arrays = {**self._instance.state, **self._instance.weights}
        return {name: from_numpy(array).to(self._device) for name, array in arrays.items()} | self._foreign
