"""The backend for `torch.compile`, which finds it through the package's entry point."""

import functools
import logging
import os
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from tensorglass.backends.cuda.runtime.first_result import check_first_result
from tensorglass.backends.cuda.runtime.tensors import gpu_of
from tensorglass.backends.cuda.target import CudaTarget
from tensorglass.compiler.compilation import Compilation
from tensorglass.compiler.precision import with_precision
from tensorglass.compiler.targets import choose_target
from tensorglass.engine.instance import Instance
from tensorglass.engine.report import report_on
from tensorglass.errors import OptionError, TensorglassWarning, UnsupportedOperator
from tensorglass.frontends.pytorch.dynamo import functionalize
from tensorglass.frontends.pytorch.importer import import_graph
from tensorglass.frontends.pytorch.policy import Policy
from tensorglass.frontends.pytorch.roles import Roles
from tensorglass.frontends.pytorch.sources import users_stack_level
from tensorglass.ir.graph import Graph, merged_sources
from tensorglass.options import Options
from tensorglass.runtime.native.thread_pool import shared_pool
from tensorglass.runtime.pytorch.tensors import TORCH
from tensorglass.runtime.runner import NeedsHost
from tensorglass.system.garbage import without_full_collections
from tensorglass.system.pages import Pages
from tensorglass.weights.live import LiveWeights

logger = logging.getLogger("tensorglass")
_warned_of_gradients = False


@without_full_collections()
def backend(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    if mode is not None:
        raise OptionError(f"mode={mode!r} is Inductor's. Tensorglass takes options={{...}} only.")
    parsed = Options.parse(options or {})
    if parsed.calibration is not None:
        raise OptionError("Calibrate with tg.compile, and pass its report's float32_layers here as keep_float32.")
    target, policy = choose_target(parsed, gpu := gpu_of(examples)), Policy.parse(parsed.allow, parsed.deny)
    # Dynamo guards on both of these, so the same model is compiled afresh when it is called without gradients.
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in examples):
        return _needs_gradients(module)

    def compile_functional(functional: fx.GraphModule, roles: Roles) -> Callable[[list[Any]], list[Any]]:
        if isinstance(target, CudaTarget):  # Kernels read the live weights where they are.
            roles = replace(roles, arguments=functional.graph.find_nodes(op="placeholder"), weights={})
        imported = import_graph(functional, roles, policy)
        name = f"a graph of torch.compile in {_first_file(imported.graph)}"
        compilation = Compilation(
            name,
            with_precision(imported.graph, parsed, is_whole_model=False),
            imported.signature,
            target,
            parsed,
            imported.host,
        )
        if logger.isEnabledFor(logging.INFO):
            layout = compilation.runner.layout(imported.signature.example_sizes(), compilation.threads)
            report = report_on(layout, str(target), compilation.compiled.weight_bytes)
            logger.info("Compiled a graph for torch.compile.\n%s", report)
        if isinstance(target, CudaTarget):
            device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
            check_first_result(compilation.runner, lambda given: functools.partial(functional, *given), device)
        tensors = dict(imported.tensors)
        imported.tensors.clear()  # Cycles keep the importer alive for a while.
        return CompiledGraph(functional, roles, compilation, tensors)

    compiled = functionalize(module, examples, policy, compile_functional, on_gradients=_warn_of_gradients)

    def run(*args: Any) -> Any:
        try:
            return compiled(*args)
        except NeedsHost as reason:
            if parsed.strict or parsed.memory_limit is not None:
                raise UnsupportedOperator(f"PyTorch would have to run this call, since {reason}.") from None
            warnings.warn(f"This call runs in PyTorch, since {reason}.", TensorglassWarning, users_stack_level())
            return module(*args)

    return run


def _first_file(graph: Graph) -> str:
    return next((os.path.basename(source.file) for source in merged_sources(graph.nodes) if source.file), "no file")


def _needs_gradients(module: fx.GraphModule) -> Callable[..., Any]:
    _warn_of_gradients()
    return module.forward


def _warn_of_gradients() -> None:
    global _warned_of_gradients
    if not _warned_of_gradients:
        _warned_of_gradients = True
        warnings.warn(
            "This call needs gradients, so PyTorch runs it. Call the model under torch.no_grad() or "
            "torch.inference_mode() to run Tensorglass's code.",
            TensorglassWarning,
            stacklevel=users_stack_level(),
        )


class CompiledGraph:
    """Takes the graph's inputs as one list, weights among them, and follows changes to those weights."""

    _boxed_call = True  # Tells PyTorch to pass that list.

    def __init__(
        self, module: fx.GraphModule, roles: Roles, compilation: Compilation, tensors: dict[str, Tensor]
    ) -> None:
        self.compilation = compilation
        placeholders = module.graph.find_nodes(op="placeholder")
        live = {roles.names[n]: placeholders.index(n) for n in roles.weights if roles.names[n] in tensors}
        constants = {name: tensor for name, tensor in tensors.items() if name not in live}
        self._argument_positions = [placeholders.index(node) for node in roles.arguments]
        self._weight_positions = list(live.values())

        def prepare(weights: Sequence[Tensor]) -> Any:
            given = constants | dict(zip(live, weights, strict=True))
            return compilation.prepare(TORCH, {name: x.detach().cpu() for name, x in given.items()})

        self._weights = LiveWeights(prepare, shared_pool(compilation.compiled.prepare.launcher).fingerprint)
        self._watcher: Any = None
        if compilation.options.wants_watching():
            from tensorglass.debug.watching import Watcher

            outputs = [f"output[{n}]" for n in range(len(roles.outputs))]
            self._watcher = Watcher(compilation.model, outputs, compilation.options.check_finite)
            self._instances: weakref.WeakKeyDictionary[Pages, Instance] = weakref.WeakKeyDictionary()

    def __call__(self, inputs: list[Any]) -> list[Any]:
        compilation = self.compilation
        block = self._weights.block_for([inputs[n] for n in self._weight_positions])
        threads = compilation.options.threads or min(torch.get_num_threads(), compilation.threads)
        arguments = [inputs[n] for n in self._argument_positions]
        if self._watcher is None:
            return compilation.runner(TORCH, arguments, block.address, 0, threads)
        if block not in self._instances:
            self._instances[block] = compilation.instance_over(block)
        return self._instances[block].run(TORCH, arguments, threads, None, self._watcher)
