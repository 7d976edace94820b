"""Compiles a Transformers encoder-decoder into its two engines. This needs PyTorch."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tensorglass.compiler.driver import compile_model, start_job
from tensorglass.compiler.precision import layers_named
from tensorglass.engine.core import EngineCore
from tensorglass.errors import CaptureError
from tensorglass.frontends.pytorch.export import TRACING, capture
from tensorglass.frontends.pytorch.importer import ImportedTorchModel, import_graph
from tensorglass.frontends.pytorch.policy import Policy
from tensorglass.ir.builder import GraphBuilder
from tensorglass.ir.operators import Gather, Iota, MatMul, Weight
from tensorglass.ir.sizes import axes_in, typical
from tensorglass.options import Options
from tensorglass.passes.cleanup import drop_dead_nodes
from tensorglass.passes.precision import matmul_layers
from tensorglass.program.pytrees import Parameters, PyTree
from tensorglass.tasks.evaluating import evaluating
from tensorglass.tasks.generation.causal_lm import refusing_on_failure, unsupported, vocabulary_size
from tensorglass.tasks.generation.decoder_survey import (
    check_against_original,
    survey_decoder,
    usual_tokens,
)
from tensorglass.tasks.generation.description import Description
from tensorglass.tasks.generation.encoder_config import EncoderConfig
from tensorglass.tasks.generation.encoder_decoder import DecoderStep, EncoderStep, run_encoder
from tensorglass.tasks.generation.engine_pair import EnginePair
from tensorglass.tasks.generation.pretrained_model import NOT_FROM_TEXT, context_length

# The example's sizes decide the tiles and the arena. No two are equal, so that tracing keeps them apart.
_EXAMPLE_SIZES = {"source": 48, "tokens": 64, "entries": 70, "wanted": 3}
_EXAMPLE_PAGES = 5
# The encoder's shape guards are tried at this many of the shortest lengths, and at the longest.
_TRIED_LENGTHS = 70


class FrontEnd(NamedTuple):
    """A module that makes the encoder's batch of one from an array, with an `example` of that array's fixed shape."""

    module: nn.Module
    example: Tensor


class _Traced(NamedTuple):
    imported: ImportedTorchModel
    parameters: Parameters


def compile_encoder_decoder(
    model: Any,
    options: Options,
    cache_dtype: str,
    description: Description,
    front_end: FrontEnd | None = None,
    aligned_heads: Sequence[tuple[int, int]] = (),
) -> tuple[EnginePair, Description]:
    """Compile `model`'s encoder and its decoder's iteration, and complete its `description`.

    The encoder reads token ids, unless there is a `front_end`. `aligned_heads` are as for `DecoderStep`.
    """
    job = start_job(options, is_language_model=True)
    policy = Policy.parse(options.allow, options.deny)
    head = model.get_output_embeddings()
    if head is None:
        raise unsupported(model, "it has no output layer")
    vocabulary = vocabulary_size(model.get_decoder())
    config = _encoder_config(model) if front_end is None else EncoderConfig()
    config = replace(config, aligned_heads=[list(pair) for pair in aligned_heads])
    limit = _position_limit(model.get_decoder().config, "decoder")
    sources = [front_end.example] if front_end else _sample_sources(model, config)
    is_tied = front_end is None and head.weight is model.get_encoder().get_input_embeddings().weight
    with TRACING.held, evaluating(model):
        with refusing_on_failure(model):
            module = front_end.module if front_end else None
            survey = survey_decoder(model, run_encoder(model, module, sources[0]), limit)
            encoder = EncoderStep(model, survey, module)
            decoder = DecoderStep(model, survey, aligned_heads)
            check_against_original(encoder, decoder, sources, vocabulary)
        cache = survey.empty_kv_cache(_EXAMPLE_PAGES, getattr(torch, cache_dtype))
        source = front_end.example if front_end else "source"
        traced_encoder = _trace(encoder, "encoder", [source, "entries"], cache, policy)
        axes = ["tokens", "tokens", "tokens", "entries", "wanted", "tokens", "tokens"]
        traced_decoder = _trace(decoder, "decoder", axes, cache, policy)
    _check_positions_are_given(model, traced_decoder.imported)
    if front_end is None:
        _check_any_length_is_served(model, traced_encoder.imported, config.source_length)
    # In a lower precision, the decoder has a plain copy of the table, as the encoder has.
    if is_tied and options.precision in ("float32", "bfloat16"):
        traced_encoder = traced_encoder._replace(
            imported=_with_table_packed(traced_encoder.imported, head.weight.shape)
        )

    def compile_part(traced: _Traced, keep_float32: Sequence[str], **changes: Any) -> EngineCore:
        own_options = replace(options, keep_float32=tuple(keep_float32))
        instance = compile_model(traced.imported, replace(job, options=own_options, **changes))
        return EngineCore(instance, traced.parameters, _result_tree(traced.imported), options)

    encoder_names = _names_in(traced_encoder.imported, options.keep_float32)
    # The decoder also gets the names that neither has, and reports them.
    decoder_names = _names_in(traced_decoder.imported, options.keep_float32)
    decoder_names += [name for name in options.keep_float32 if name not in encoder_names + decoder_names]
    head_path = next(path for path, x in model.named_modules() if x is head)
    # Batches of texts are bound by arithmetic. In T5, nine tenths of the error of channel scales is the output layer's.
    decoder_core = compile_part(traced_decoder, decoder_names, head=head_path, has_channel_scales=front_end is None)
    engines = EnginePair(decoder_core, compile_part(traced_encoder, encoder_names, has_channel_scales=True))
    return engines, replace(
        description, vocabulary=vocabulary, context_length=limit, layers=survey.layers, encoder=config.as_dict()
    )


def _encoder_config(model: Any) -> EncoderConfig:
    """Read the limits of a model whose encoder reads text."""
    if model.main_input_name != "input_ids":
        raise unsupported(model, NOT_FROM_TEXT)
    encoder = model.get_encoder()
    return EncoderConfig(_position_limit(encoder.config, "encoder"), vocabulary_size(encoder))


def _position_limit(config: Any, part: str) -> int:
    """Return the most positions that the encoder or the decoder is made for, or 0 if it states none."""
    config = getattr(config, part, config)  # A composite configuration has one for each part.
    return getattr(config, f"max_{part}_position_embeddings", None) or context_length(config)


def _sample_sources(model: Any, config: EncoderConfig) -> list[Tensor]:
    """Make two inputs of different lengths, of which one takes more than a page if the encoder reads that much."""
    lengths = [min(length, config.source_length or length) for length in (6, 19)]
    return [usual_tokens(model, config.source_vocabulary, length) for length in lengths]


def _trace(
    step: EncoderStep | DecoderStep, part: str, inputs: Sequence[str | Tensor], cache: list[Tensor], policy: Policy
) -> _Traced:
    """Export and import a step, and turn its last two results into updates of the KV cache in place.

    Each of `inputs` is an example of a fixed shape, or the name of an integer vector's dynamic length.
    """
    model = step.original
    dims = {name: torch.export.Dim(name, min=1) for name in (*_EXAMPLE_SIZES, "pages")}
    # The encoder's own code may bound its input's length.
    dims["source"] = torch.export.Dim.DYNAMIC
    limit = _position_limit(model.get_encoder().config, "encoder")
    sizes = _EXAMPLE_SIZES | {"source": min(_EXAMPLE_SIZES["source"], limit or _EXAMPLE_SIZES["source"])}
    args = [torch.zeros(sizes[x], dtype=torch.int64) if isinstance(x, str) else x for x in inputs]
    shapes = [{0: dims[x]} if isinstance(x, str) else None for x in (*inputs, "pages", "pages")]
    try:
        traced = capture(step, (*args, *cache), None, shapes)
    except CaptureError as error:
        summary = " ".join(str(error).splitlines()[:2]).rstrip(".")
        raise unsupported(model, f"its {part} can't be traced: {summary}") from error
    name = type(model).__name__ + (" encoder" if part == "encoder" else "")
    imported = import_graph(name, traced.module, traced.roles, policy)
    graph = imported.graph
    if graph.updates:
        raise unsupported(model, "it changes its own buffers on each call")
    updates = dict(zip(graph.inputs[-2:], graph.outputs[-2:], strict=True))
    kept = drop_dead_nodes(replace(graph, outputs=graph.outputs[:-2], updates=updates, weights={}))
    weights = {x.op.name: graph.weights[x.op.name] for x in kept.nodes if isinstance(x.op, Weight)}
    signature = replace(imported.signature, output_orders=imported.signature.output_orders[:-2])
    return _Traced(replace(imported, graph=replace(kept, weights=weights), signature=signature), traced.parameters)


def _check_positions_are_given(model: Any, decoder: ImportedTorchModel) -> None:
    """Refuse a decoder whose result still depends on a token's place in the batch."""
    graph = decoder.graph
    iota_axes = axes_in(*(node.op.value for node in graph.nodes if isinstance(node.op, Iota)))
    if any(axis.extent == graph.inputs[0].shape[0] for axis in iota_axes):
        raise unsupported(model, "its decoder counts its tokens itself, and can't be told their positions")


def _check_any_length_is_served(model: Any, encoder: ImportedTorchModel, limit: int) -> None:
    """Refuse an encoder whose trace holds only for some lengths, as when it pads its input to whole blocks."""
    signature = encoder.signature
    _, *other_shapes = ([typical(size) for size in x.shape or ()] for x in signature.arguments)
    for length in (*range(1, _TRIED_LENGTHS), limit or _TRIED_LENGTHS):
        if reason := signature.why_unfit([[min(length, limit or length)], *other_shapes]):
            raise unsupported(model, f"its encoder's code depends on the input's length: {reason.rstrip('.')}")


def _with_table_packed(encoder: ImportedTorchModel, shape: tuple[int, ...]) -> ImportedTorchModel:
    """Have the encoder lay its embedding table out as the decoder's output layer does, so that they can share it.

    To that end it gets a further output: the table's matmul with no rows, which costs nothing.
    """
    graph = encoder.graph
    gathered = (node.inputs[0] for node in graph.nodes if isinstance(node.op, Gather))
    table = next((x for x in gathered if isinstance(x.op, Weight) and x.shape == tuple(shape)), None)
    if table is None:
        return encoder
    g = GraphBuilder()
    g.sources = table.sources
    empty = g.add(MatMul(), g.full((0, shape[1]), 0, table.dtype), g.permute(table, (1, 0)))
    graph = replace(graph, nodes=graph.nodes + g.nodes, outputs=[*graph.outputs, empty])
    signature = replace(encoder.signature, output_orders=(*encoder.signature.output_orders, (0, 1)))
    return replace(encoder, graph=graph, signature=signature)


def _names_in(imported: ImportedTorchModel, patterns: Iterable[str]) -> list[str]:
    """List those of `keep_float32`'s paths and globs that name a layer of this part of the model."""
    layers = set(matmul_layers(imported.graph).values())
    return [pattern for pattern in patterns if layers_named(pattern, layers)]


def _result_tree(imported: ImportedTorchModel) -> PyTree:
    """Describe a result that is one tensor, or else a tuple of them."""
    outputs = tuple(imported.graph.outputs)
    return PyTree.of(outputs if len(outputs) > 1 else outputs[0], lambda x: x is not outputs, [])
