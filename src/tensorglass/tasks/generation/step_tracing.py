"""Traces a language model's step, and turns its graph into that of one pipeline stage with caches updated in place."""

import inspect
from dataclasses import replace
from typing import Any

import torch

from tensorglass.errors import CaptureError, OptionError
from tensorglass.frontends.pytorch.export import TracedModel, capture
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import Input, Iota, Weight
from tensorglass.ir.sizes import axes_in
from tensorglass.passes.cleanup import drop_dead_nodes
from tensorglass.tasks.generation.cache_arrays import cache_input, is_cache_array
from tensorglass.tasks.generation.causal_lm import unsupported
from tensorglass.tasks.generation.paged_step import PagedStep
from tensorglass.tasks.generation.short_convolutions import drop_unused_positions
from tensorglass.tasks.generation.token_loops import loop_over_tokens

# The example's sizes, which decide the tiles and the arena.
_EXAMPLE_SIZES = {"tokens": 64, "entries": 70, "wanted": 3, "chunks": 2}
_EXAMPLE_PAGES = 5


def trace_step(step: PagedStep, cache_dtype: torch.dtype) -> TracedModel:
    """Export `step` with the first axis of every input dynamic."""
    if cache_dtype is torch.int8 and any(layer.key_biases is not None for layer in step.survey.attention):
        raise OptionError("This model's attention bias is stored with its keys, which int8 is too coarse for.")
    inputs: dict[str, torch.Tensor] = {}
    dim_names: dict[str, str] = {}

    def add(name: str, dim: str, *row_shape: int, dtype: torch.dtype = torch.int64) -> None:
        inputs[name] = torch.zeros(_EXAMPLE_SIZES[dim], *row_shape, dtype=dtype)
        dim_names[name] = dim

    add("tokens", "tokens")
    add("positions", "tokens")
    for group, layers in enumerate(step.cache_groups.values()):
        if layers:
            add("starts", "tokens")
            add(cache_input("table", group), "entries")
    add("wanted", "wanted")
    if step.survey.states:
        add("chunk_of", "tokens")
        add("chunks", "chunks", 4)
    if step.survey.long_ropes:
        add("is_long", "tokens")
    for name, array in step.empty_arrays(_EXAMPLE_PAGES, cache_dtype).items():
        inputs[name] = array
        dim_names[name] = name.replace("keys", "pages").replace("values", "pages")
    if step.stage_layers.start > 0:
        add("hidden", "tokens", step.original.config.get_text_config().hidden_size, dtype=torch.float32)

    dims = {name: torch.export.Dim(name, min=1) for name in dim_names.values()}
    dynamic_shapes: dict[str, Any] = {name: {0: dims[dim]} for name, dim in dim_names.items()}
    try:
        return capture(_with_parameters(step, list(inputs)), tuple(inputs.values()), None, dynamic_shapes)
    except CaptureError as error:
        summary = " ".join(str(error).splitlines()[:2]).rstrip(".")
        raise unsupported(step.original, f"it can't be traced: {summary}") from error


def _with_parameters(step: PagedStep, names: list[str]) -> PagedStep:
    """Copy `step`, with a `forward` that takes these inputs by position. Export needs a parameter for each."""

    def forward(self: PagedStep, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return PagedStep.forward(self, **dict(zip(names, inputs, strict=True)))

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names)]
    vars(forward)["__signature__"] = inspect.Signature(parameters)
    subclass = type(PagedStep.__name__, (PagedStep,), {"forward": forward})
    copied: PagedStep = subclass(step.original, step.survey, step.stage_layers)
    return copied


def stage_graph(graph: Graph, step: PagedStep) -> Graph:
    """Turn the caches' outputs into updates in place, and drop the nodes and weights of other pipeline stages."""
    if graph.updates:
        raise unsupported(step.original, "it changes its own buffers on each call")
    result, *updated = graph.outputs
    inputs = {getattr(node.op, "name", ""): node for node in graph.inputs}
    arrays = [node for name, node in inputs.items() if is_cache_array(name)]
    updates = dict(zip(arrays, updated, strict=True))
    kept = drop_dead_nodes(replace(graph, outputs=[result], updates=updates, weights={}))
    iota_axes = axes_in(*(node.op.value for node in kept.nodes if isinstance(node.op, Iota)))
    if any(axis.extent == inputs["tokens"].shape[0] for axis in iota_axes):
        raise unsupported(step.original, "it counts its tokens itself, and does not go by position_ids")
    weight_names = [node.op.name for node in kept.nodes if isinstance(node.op, Weight)]
    if len(step.stage_layers) < step.survey.layer_count:
        _check_stage_is_separate(step, weight_names)
    kept = replace(kept, weights={name: graph.weights[name] for name in weight_names})
    return _with_token_loops(kept, step) if step.survey.states else kept


def _with_token_loops(graph: Graph, step: PagedStep) -> Graph:
    """Build the recurrent layers' loops, and let the caches be written before those have ended."""

    def mark_cache(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if isinstance(node.op, Input) and is_cache_array(node.op.name):
            return g.add(replace(node.op, allows_partial_update=True))
        return None

    graph = drop_dead_nodes(drop_unused_positions(graph))
    try:
        return rewrite(drop_dead_nodes(loop_over_tokens(graph)), mark_cache)
    except Unsupported as reason:
        raise unsupported(step.original, f"the update of its recurrent state {reason}") from None


def _check_stage_is_separate(step: PagedStep, weight_names: list[str]) -> None:
    """Refuse a pipeline stage whose graph still needs a weight from a decoder layer of another stage."""
    path, layers = step.decoder_layers()
    # A weight's name is its path in PyTorch's tree of modules.
    other_layers = tuple(f"{path}.{n}." for n in range(len(layers)) if n not in step.stage_layers)
    if any(name.startswith(other_layers) for name in weight_names):
        raise unsupported(step.original, "its layers pass on more than their hidden states, which a pipeline can't")
