"""`tg.compile` for a PyTorch model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tensorglass.compiler.driver import compile_model, start_job
from tensorglass.engine.core import EngineCore
from tensorglass.engine.rerun import EagerRerun
from tensorglass.frontends.pytorch.export import capture
from tensorglass.frontends.pytorch.importer import import_graph
from tensorglass.frontends.pytorch.policy import Policy
from tensorglass.options import Options
from tensorglass.runtime.pytorch.tensors import device_of, gpu_of
from tensorglass.system.prefault import PrefaultedPages


def read_pytorch_model(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any, options: Options
) -> Callable[[Options], EngineCore]:
    """Trace a model once. The result compiles it, and calibration calls that with several choices of precision."""
    examples = tree_leaves((args, dict(kwargs) if isinstance(kwargs, Mapping) else None))
    tensors = _tensors_of(model)
    gpu = gpu_of([*tensors, *examples])
    job = start_job(options, gpu)
    policy = Policy.parse(options.allow, options.deny)
    block = PrefaultedPages(_expected_weight_bytes(tensors, options))
    traced = capture(model, args, kwargs, dynamic_shapes)
    name = getattr(model, "__qualname__", type(getattr(model, "_orig_mod", model)).__qualname__)
    imported = import_graph(name, traced.module, traced.roles, policy, job.backend.has_control)

    def build(chosen: Options) -> EngineCore:
        instance = compile_model(imported, replace(job, options=chosen), block.take)
        rerun = EagerRerun(instance, traced.eager_graph, imported.host_weights, device_of(gpu))
        job.backend.check_first_result(instance.runner, rerun.as_reference)
        return EngineCore(instance, traced.parameters, traced.result, chosen, rerun)

    return build


def _expected_weight_bytes(tensors: list[Any], options: Options) -> int:
    """Estimate the size of the packed weights. It is 0 if they will shrink, or if no core is free to prefault them."""
    if options.precision != "float32" or options.thread_count() == 1:
        return 0
    plain = (x for x in tensors if type(x) in (torch.Tensor, torch.nn.Parameter))
    return sum(x.nbytes for x in plain if x.is_cpu and x.layout is torch.strided)


def _tensors_of(model: Any) -> list[Any]:
    if isinstance(model, torch.export.ExportedProgram):
        return [node.meta.get("val") for node in model.graph.nodes]
    return [*model.parameters(), *model.buffers()] if isinstance(model, torch.nn.Module) else []
