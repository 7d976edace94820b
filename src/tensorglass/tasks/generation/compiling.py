"""From a Transformers model to the engine that runs one iteration on one rank. Only this needs PyTorch."""

import contextlib
import copy
import os
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers

from tensorglass.api.engine import Engine
from tensorglass.compiler.driver import compile_model, start_job
from tensorglass.engine.core import EngineCore
from tensorglass.errors import CaptureError, FileError, OptionError, TensorglassWarning
from tensorglass.frontends.pytorch.export import TRACING, TracedModel, capture
from tensorglass.frontends.pytorch.importer import import_graph
from tensorglass.frontends.pytorch.policy import Policy
from tensorglass.ir.graph import Graph
from tensorglass.ir.operators import Iota, Weight
from tensorglass.ir.sizes import axes_in
from tensorglass.options import Options
from tensorglass.passes.cleanup import drop_dead_nodes
from tensorglass.program.pytrees import PyTree, TreeForm
from tensorglass.system.garbage import without_full_collections
from tensorglass.tasks.generation.causal_lm import PagedStep, survey, unsupported
from tensorglass.tasks.generation.description import Description
from tensorglass.tasks.generation.ranks import Ranks
from tensorglass.tasks.generation.stepper import CACHES


@without_full_collections()
def compile_language_model(given: Any, tokenizer: Any, options: Options, ranks: Ranks) -> tuple[Engine, Description]:
    """Trace this rank's layers as one iteration over a paged KV cache, and compile that."""
    job = start_job(options, is_language_model=True)
    policy = Policy.parse(options.allow, options.deny)
    model = _open_model(given)
    description = _describe(model, _open_tokenizer(given, tokenizer), options, ranks)
    with TRACING.held, torch.no_grad(), _evaluating(model):
        layers = survey(model)
        if len(layers) < ranks.stages:
            raise OptionError(f"pipeline_parallel is {ranks.stages}, but the model has only {len(layers)} layers.")
        own = range(len(layers) * ranks.stage // ranks.stages, len(layers) * (ranks.stage + 1) // ranks.stages)
        step = PagedStep(model, layers, own)
        traced = _trace(step)

    imported = import_graph(type(model).__name__, traced.module, traced.roles, policy)
    imported.host.groups = ranks.groups
    # The KV cache's two outputs become updates in place.
    signature = replace(imported.signature, output_orders=imported.signature.output_orders[:1])
    imported = replace(imported, graph=_own_part(imported.graph, step), signature=signature)
    head = next((path for path, x in model.named_modules() if x is model.get_output_embeddings()), None)
    instance = compile_model(imported, replace(job, head=head, shard=ranks.shard, shards=ranks.shards))
    engine = Engine(EngineCore(instance, traced.parameters, PyTree(TreeForm.TENSOR), options))
    return engine, replace(description, layers=len(own))


def _open_model(given: Any) -> Any:
    if isinstance(given, str | os.PathLike):
        try:
            model, facts = transformers.AutoModelForCausalLM.from_pretrained(
                os.fspath(given), dtype=torch.float32, output_loading_info=True
            )
        except Exception as error:  # The hub's client raises many kinds, for a wrong name as for a lost connection.
            cause = str(error).strip().partition("\n")[0]
            raise FileError(f"Can't load '{os.fspath(given)}' as a causal language model: {cause}") from None
        if missing := sorted(facts["missing_keys"]):
            raise FileError(f"'{os.fspath(given)}' lacks weights that a language model needs, such as {missing[0]}.")
        return model
    if not isinstance(given, transformers.PreTrainedModel):
        raise CaptureError(
            f"A LanguageModel is made from a name, a folder or a Transformers model, not a {type(given).__name__}."
        )
    if given.config.is_encoder_decoder or not given.can_generate():
        raise unsupported(given, "it is no decoder with a language-model head")
    is_plain = all(x.dtype is torch.float32 and x.is_cpu for x in given.parameters())
    return given if is_plain else copy.deepcopy(given).to("cpu", torch.float32)


def _open_tokenizer(model: Any, given: Any) -> Any:
    """Unless one was asked for, a model that has none works on token ids."""
    source = given or getattr(model, "name_or_path", model)
    if not isinstance(source, str | os.PathLike):
        if not hasattr(source, "backend_tokenizer"):
            raise OptionError(f"tokenizer should be a name, a folder or a Transformers tokenizer, not {given!r}.")
        return source
    try:
        found: Any = transformers.AutoTokenizer.from_pretrained(os.fspath(source)) if source else None
    except Exception as error:
        problem = f"Can't load the tokenizer of '{source}': " + str(error).strip().partition("\n")[0]
        if given:
            raise FileError(problem) from None
        warnings.warn(f"{problem} Prompts must be token ids.", TensorglassWarning, stacklevel=2)
        return None
    # From a folder with no tokenizer, Transformers makes one that knows only its special tokens.
    return found if hasattr(found, "backend_tokenizer") and len(found) > len(found.all_special_ids) else None


def _describe(model: Any, tokenizer: Any, options: Options, ranks: Ranks) -> Description:
    config, samples = model.config.get_text_config(), [x.flatten()[:8].tolist() for x in model.parameters()]
    limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions"))
    ends = getattr(model.generation_config, "eos_token_id", None)
    template = getattr(tokenizer, "chat_template", None)
    return Description(
        vocabulary=model.get_input_embeddings().num_embeddings,
        context_length=next(filter(None, limits), 0),
        layers=0,
        stop_tokens=[ends] if isinstance(ends, int) else list(ends or ()),
        tokenizer=tokenizer.backend_tokenizer.to_str() if tokenizer else "",
        chat_template=(template.get("default") if isinstance(template, dict) else template) or "",
        special_tokens={k: v for k, v in getattr(tokenizer, "special_tokens_map", {}).items() if isinstance(v, str)},
        tensor_parallel=ranks.shards,
        pipeline_parallel=ranks.stages,
        rank=ranks.rank,
        fingerprint=zlib.crc32(repr([options.precision, sorted(options.keep_float32), samples]).encode()),
    )


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _trace(step: PagedStep) -> TracedModel:
    """The example's sizes are those that tiles and the arena are planned for."""
    tokens, entries, wanted, pages = (torch.export.Dim(x, min=1) for x in ("tokens", "entries", "wanted", "pages"))
    sizes = {tokens: 64, entries: 70, wanted: 3}
    dims = [tokens, tokens, tokens, entries, wanted, pages, pages]
    args = [torch.zeros(sizes[dim], dtype=torch.int64) for dim in dims[:5]] + step.empty_cache(5)
    if step.own.start:
        args.append(torch.zeros(sizes[tokens], step.original.config.get_text_config().hidden_size))
    try:
        return capture(step, tuple(args), None, [{0: dim} for dim in [*dims, tokens][: len(args)]])
    except CaptureError as error:
        raise unsupported(
            step.original, "it can't be traced: " + " ".join(str(error).splitlines()[:2]).rstrip(".")
        ) from error


def _own_part(graph: Graph, step: PagedStep) -> Graph:
    """The caches become updates in place, and what only other ranks' layers need is dropped."""
    result, *caches = graph.outputs
    inputs = {getattr(node.op, "name", ""): node for node in graph.inputs}
    updates = {inputs[name]: cache for name, cache in zip(CACHES, caches, strict=True)}
    kept = drop_dead_nodes(replace(graph, outputs=[result], updates=graph.updates | updates, weights={}))
    if graph.updates:
        raise unsupported(step.original, "it changes its own buffers on each call")
    counted = axes_in(*(node.op.value for node in kept.nodes if isinstance(node.op, Iota)))
    if any(axis.extent == inputs["tokens"].shape[0] for axis in counted):
        raise unsupported(step.original, "it counts its tokens itself, and does not go by position_ids")
    needed = [node.op.name for node in kept.nodes if isinstance(node.op, Weight)]
    if len(step.own) < len(step.attention_layers):
        path, blocks = step.blocks()
        others = tuple(f"{path}.{n}." for n in range(len(blocks)) if n not in step.own)
        if any(name.startswith(others) for name in needed):
            raise unsupported(step.original, "its layers pass on more than their hidden states, which a pipeline can't")
    return replace(kept, weights={name: graph.weights[name] for name in needed})
