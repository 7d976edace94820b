"""Compiles a Transformers model into the engine that runs one iteration on one rank. This needs PyTorch."""

import zlib
from dataclasses import replace
from typing import Any

import torch

from tensorglass.api.engine import Engine
from tensorglass.compiler.driver import compile_model, start_job
from tensorglass.compiler.precision import apply_precision
from tensorglass.compiler.progress import progress_bars
from tensorglass.engine.core import EngineCore
from tensorglass.errors import OptionError
from tensorglass.frontends.imported import ImportedModel
from tensorglass.frontends.pytorch.export import TRACING
from tensorglass.frontends.pytorch.importer import import_graph
from tensorglass.frontends.pytorch.policy import Policy
from tensorglass.options import Options
from tensorglass.passes.experts import keep_routers_in_float32
from tensorglass.passes.precision import layers_by_precision
from tensorglass.program.pytrees import PyTree, TreeForm
from tensorglass.system.garbage import without_full_collections
from tensorglass.tasks.evaluating import evaluating
from tensorglass.tasks.generation.calibration import calibrated_weights
from tensorglass.tasks.generation.causal_lm import unsupported, vocabulary_size
from tensorglass.tasks.generation.description import Description
from tensorglass.tasks.generation.encoder_decoder_compiling import compile_encoder_decoder
from tensorglass.tasks.generation.generation_config import read_generation_config
from tensorglass.tasks.generation.paged_step import PagedStep
from tensorglass.tasks.generation.paging_check import check_paging
from tensorglass.tasks.generation.pretrained_model import context_length, end_tokens, generation_config_of, open_model
from tensorglass.tasks.generation.prompts import PromptEncoder
from tensorglass.tasks.generation.ranks import Ranks
from tensorglass.tasks.generation.rounded_weights import RoundedWeights
from tensorglass.tasks.generation.step_tracing import stage_graph, trace_step
from tensorglass.tasks.generation.survey import survey_model
from tensorglass.tasks.generation.text_windows import WINDOW_TOKENS, windows_of
from tensorglass.tasks.pretrained_errors import explaining_lack_of_memory
from tensorglass.tasks.pretrained_tokenizer import open_tokenizer, tokenizer_fields
from tensorglass.weights.lazy import sampling_columns
from tensorglass.weights.sources import OverlaidWeights

# More text gains little, and both the time and the memory grow with it.
MAX_CALIBRATION_TOKENS = 16384


@without_full_collections()
@explaining_lack_of_memory("compile the model")
@progress_bars()
def compile_language_model(
    given: Any, tokenizer: Any, options: Options, ranks: Ranks, cache_dtype: str, calibration: Any, revision: str | None
) -> tuple[Engine, Description]:
    """Trace this rank's layers as one iteration over a paged KV cache, and compile that.

    With `calibration` texts, the int4 weights are rounded to suit those.
    """
    job = start_job(options, is_language_model=True)
    policy = Policy.parse(options.allow, options.deny)
    model = open_model(given, revision)
    tokenizer = open_tokenizer(tokenizer, given, model, revision)
    description = describe(model, end_tokens(given, model), tokenizer, options, ranks)
    if model.config.is_encoder_decoder:
        if ranks.count > 1 or calibration is not None:
            raise OptionError("An encoder-decoder takes no tensor_parallel, pipeline_parallel or calibration.")
        pair, description = compile_encoder_decoder(model, options, cache_dtype, description)
        return pair, _with_generation_config(description, given, model)
    description = _with_generation_config(description, given, model)
    windows = None if calibration is None else _calibration_windows(calibration, description)
    with TRACING.held, evaluating(model):
        # The first rank checks the model with its true weights, so the others need not read what is not theirs.
        with sampling_columns(ranks.rank > 0):
            step = _stage_step(model, ranks)
        with sampling_columns():
            traced = trace_step(step, getattr(torch, cache_dtype))

    imported = import_graph(type(model).__name__, traced.module, traced.roles, policy)
    imported.host.groups = ranks.groups
    # The caches' outputs become updates in place.
    signature = replace(imported.signature, output_orders=imported.signature.output_orders[:1])
    staged: ImportedModel = replace(imported, graph=stage_graph(imported.graph, step), signature=signature)
    if windows:
        staged = _calibrated(staged, step, windows, options, is_whole_model=ranks.count == 1)
    head = next((path for path, x in model.named_modules() if x is model.get_output_embeddings()), None)
    instance = compile_model(staged, replace(job, head=head, shard=ranks.shard, shards=ranks.shards))
    engine = Engine(EngineCore(instance, traced.parameters, PyTree(TreeForm.TENSOR), options))
    return engine, replace(description, **step.described())


def _stage_step(model: Any, ranks: Ranks) -> PagedStep:
    """Check that `model` can be paged, and make the step that computes this rank's share of its layers."""
    with sampling_columns():  # The survey needs only shapes.
        survey = survey_model(model)
    check_paging(model, survey)
    if survey.layers_path is None and ranks.stages > 1:
        raise unsupported(model, "it has no list of layers to cut into a pipeline")
    layers = survey.layer_count
    if layers < ranks.stages:
        raise OptionError(f"pipeline_parallel is {ranks.stages}, but the model has only {layers} layers.")
    first_layer = layers * ranks.stage // ranks.stages
    end_layer = layers * (ranks.stage + 1) // ranks.stages
    return PagedStep(model, survey, range(first_layer, end_layer))


def _with_generation_config(description: Description, given: Any, model: Any) -> Description:
    config = read_generation_config(
        generation_config_of(given, model), description.stop_tokens, description.vocabulary, bool(description.encoder)
    )
    return replace(description, generation=config.as_dict())


def _calibration_windows(texts: Any, description: Description) -> list[list[int]]:
    length = min(WINDOW_TOKENS, description.context_length or WINDOW_TOKENS)
    encoder = PromptEncoder(description, length)
    windows = windows_of(texts, lambda text: encoder.tokenizer.encode(text), length, MAX_CALIBRATION_TOKENS)
    return [encoder.encode(window, {}) for window in windows]  # Which checks the ids.


def _calibrated(
    imported: ImportedModel, step: PagedStep, windows: list[list[int]], options: Options, is_whole_model: bool
) -> ImportedModel:
    """Replace the weights that are to be int4 with ones that are already rounded."""
    chosen, _ = layers_by_precision(keep_routers_in_float32(apply_precision(imported.graph, options, is_whole_model)))
    path, layers = step.decoder_layers()
    by_path = {f"{path}.{n}": layers[n] for n in range(step.stage_layers.stop)}
    with TRACING.held, evaluating(step.original):
        rounded = calibrated_weights(step.original, by_path, windows, set(chosen))
    return replace(imported, weights=OverlaidWeights(RoundedWeights(rounded), imported.weights))


def describe(model: Any, stop_tokens: list[int], tokenizer: Any, options: Options, ranks: Ranks) -> Description:
    """Collect what generation needs to know of a model and its tokenizer. The caller fills in `layers`."""
    first_rows = (x.detach()[(0,) * (x.dim() - 1)] for x in model.parameters() if x.numel())
    weight_samples = [row.flatten()[:8].tolist() for row in first_rows]
    description = Description(
        vocabulary=vocabulary_size(model),
        context_length=context_length(model.config.get_text_config()),
        layers=0,
        stop_tokens=stop_tokens,
        tokenizer="",
        chat_template="",
        special_tokens={},
        tensor_parallel=ranks.shards,
        pipeline_parallel=ranks.stages,
        rank=ranks.rank,
        fingerprint=zlib.crc32(repr([options.precision, sorted(options.keep_float32), weight_samples]).encode()),
    )
    return description if tokenizer is None else replace(description, **tokenizer_fields(tokenizer))
