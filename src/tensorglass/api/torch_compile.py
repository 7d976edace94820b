"""The backend for `torch.compile`, which finds it through the package's entry point."""

import logging
import operator
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from tensorglass.compiler.driver import compile_without_weights, start_job
from tensorglass.compiler.job import Job
from tensorglass.engine.compiled import CompiledModel
from tensorglass.engine.instance import Watch
from tensorglass.engine.report import report_on
from tensorglass.engine.sharing import SharingInstance, instance_beside
from tensorglass.errors import OptionError, TensorglassWarning, UnsupportedOperator
from tensorglass.frontends.pytorch.argument_orders import argument_orders
from tensorglass.frontends.pytorch.dynamo import functionalize
from tensorglass.frontends.pytorch.importer import import_graph
from tensorglass.frontends.pytorch.policy import Policy
from tensorglass.frontends.pytorch.roles import Roles
from tensorglass.frontends.pytorch.sources import users_stack_level
from tensorglass.ir.graph import Graph, merged_sources
from tensorglass.options import Options
from tensorglass.runtime.native.thread_pool import shared_pool
from tensorglass.runtime.pytorch.guards.install import shorten_guards
from tensorglass.runtime.pytorch.tensors import TORCH, gpu_of
from tensorglass.runtime.pytorch.weights import TorchWeights
from tensorglass.runtime.runner import NeedsHost
from tensorglass.system.garbage import without_full_collections
from tensorglass.system.pages import return_free_heap
from tensorglass.weights.live import LiveWeights, Readers

logger = logging.getLogger("tensorglass")

_warned_of_gradients = False


@without_full_collections()
def backend(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs, and give the function that runs it."""
    if mode is not None:
        raise OptionError(f"mode={mode!r} is Inductor's. Tensorglass takes options={{...}} only.")
    parsed = Options.parse(options or {})
    if parsed.calibration is not None:
        raise OptionError("Calibrate with tg.compile, and pass its report's float32_layers here as keep_float32.")
    job = start_job(parsed, gpu_of(examples), is_whole_model=False)
    policy = Policy.parse(parsed.allow, parsed.deny)
    # Dynamo guards on both of these, so the same model is compiled afresh when it is called without gradients.
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in examples):
        _warn_of_gradients()
        return module.forward

    compiled = functionalize(module, examples, policy, partial(_compile, job, policy), on_gradients=_warn_of_gradients)

    def run(*args: Any) -> Any:
        try:
            return compiled(*args)
        except NeedsHost as reason:
            if parsed.strict or parsed.memory_limit is not None:
                raise UnsupportedOperator(f"PyTorch would have to run this call, since {reason}.") from None
            warnings.warn(f"This call runs in PyTorch, since {reason}.", TensorglassWarning, users_stack_level())
            return module(*args)

    return run


def _compile(job: Job, policy: Policy, module: fx.GraphModule, roles: Roles) -> "CompiledGraph":
    """Compile the functional form of Dynamo's graph."""
    if job.backend.reads_weights_in_place:
        roles = replace(roles, arguments=module.graph.find_nodes(op="placeholder"), weights={})
    else:
        roles = replace(roles, orders=argument_orders(module, roles))
    imported = import_graph("", module, roles, policy, job.backend.has_control)
    imported = replace(imported, name=f"a graph of torch.compile in {_first_file(imported.graph)}")
    compiled, _ = compile_without_weights(imported, job)
    if logger.isEnabledFor(logging.INFO):
        layout = compiled.runner.layout(imported.signature.example_sizes(), job.options.thread_count())
        report = report_on(layout, job.backend, compiled.programs.weight_bytes)
        logger.info("Compiled a graph for torch.compile.\n%s", report)
    job.backend.check_first_result(compiled.runner, lambda arguments: partial(module, *arguments))
    shorten_guards(shared_pool(compiled.programs.prepare.launcher).words_match)
    return CompiledGraph(module, roles, compiled, imported.weights.tensors)


def _first_file(graph: Graph) -> str:
    return next((os.path.basename(source.file) for source in merged_sources(graph.nodes) if source.file), "no file")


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


def _picker(positions: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Make a function that gives a sequence's items at these positions."""
    if len(positions) > 1:  # With one position, `itemgetter` gives the item itself.
        return operator.itemgetter(*positions)
    return lambda items: [items[n] for n in positions]


class CompiledGraph:
    """Takes the graph's inputs as one list, weights among them, and follows changes to those weights."""

    _boxed_call = True  # Tells PyTorch to pass that list.

    def __init__(
        self, module: fx.GraphModule, roles: Roles, compiled: CompiledModel, tensors: Mapping[str, Tensor]
    ) -> None:
        self._threads = compiled.options.threads
        self._max_threads = compiled.options.thread_count()
        placeholders = module.graph.find_nodes(op="placeholder")
        live = {roles.names[n]: placeholders.index(n) for n in roles.weights if roles.names[n] in tensors}
        constants = {name: tensor for name, tensor in tensors.items() if name not in live}
        types = [(tensors[name].shape, tensors[name].dtype) for name in live]
        self._arguments_among = _picker([placeholders.index(node) for node in roles.arguments])
        self._orders = {n: roles.orders[node] for n, node in enumerate(roles.arguments) if node in roles.orders}
        self._weights_among = _picker(list(live.values()))

        def prepare(weights: Sequence[Tensor], relatives: Sequence[SharingInstance]) -> SharingInstance:
            if [(x.shape, x.dtype) for x in weights] != types:  # PyTorch 2.11's guards miss an assignment to `.data`.
                raise NeedsHost("a weight has another shape or dtype than when the model was compiled")
            for relative in relatives:  # A graph with dynamic sizes takes the place of earlier ones, which stay idle.
                relative.release()
            named = TorchWeights(constants | dict(zip(live, weights, strict=True)))
            instance = instance_beside(compiled, named, relatives)
            return_free_heap()  # The first call comes after Dynamo has freed its own garbage too.
            return instance

        pool = shared_pool(compiled.programs.prepare.launcher)
        self._weights = LiveWeights(prepare, Readers(pool.fingerprint, pool.words_match))
        self._watch: Watch | None = None
        if compiled.options.wants_watching():
            from tensorglass.debug.watching import Watcher

            outputs = [f"output[{n}]" for n in range(len(roles.outputs))]
            self._watch = Watcher(compiled.runner.model, outputs, compiled.options.check_finite)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        instance = self._weights.prepared_from(self._weights_among(inputs))
        threads = self._threads or min(torch.get_num_threads(), self._max_threads)
        arguments = self._arguments_among(inputs)
        if orders := self._orders:
            arguments = [x.permute(orders[n]) if n in orders else x for n, x in enumerate(arguments)]
        return instance.run(TORCH, arguments, threads, None, self._watch)
