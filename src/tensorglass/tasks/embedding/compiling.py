"""Compiles a sentence-transformers model into an engine for ragged batches of texts. This needs PyTorch."""

import copy
import logging
from dataclasses import replace
from typing import Any

import torch

from tensorglass.api.engine import Engine
from tensorglass.compiler.driver import compile_model, start_job
from tensorglass.engine.core import EngineCore
from tensorglass.errors import OptionError
from tensorglass.frontends.imported import ImportedModel
from tensorglass.frontends.pytorch.export import TRACING, capture
from tensorglass.frontends.pytorch.importer import import_graph
from tensorglass.frontends.pytorch.policy import Policy
from tensorglass.ir.builder import rewrite
from tensorglass.ir.graph import Graph
from tensorglass.ir.operators import Input
from tensorglass.ir.sizes import Symbol, typical, variables
from tensorglass.options import Options
from tensorglass.passes.attention import AttentionMatcher
from tensorglass.passes.cleanup import drop_dead_nodes
from tensorglass.passes.masks import fold_masks
from tensorglass.passes.matching import literal_value
from tensorglass.passes.ragged import NotRagged, batch_ragged
from tensorglass.program.pytrees import Parameters, PyTree, TreeForm
from tensorglass.program.signature import Argument, Signature
from tensorglass.system.garbage import without_full_collections
from tensorglass.tasks.embedding.description import TextModelDescription
from tensorglass.tasks.embedding.one_text import OneText
from tensorglass.tasks.embedding.pretrained import open_model
from tensorglass.tasks.evaluating import evaluating

logger = logging.getLogger("tensorglass")

# The length of the traced text, which guides the choice of tiles and the plan of the arena.
EXAMPLE_LENGTH = 61
# The texts in a typical batch. With more, matmuls would get coarser tasks, too few to share out a single query.
EXAMPLE_TEXTS = 2
# The limit of a model that states none.
MAX_LENGTH = 1 << 20
# Shape guards are checked at each length up to this, and at the model's limit.
CHECKED_LENGTHS = 4096


@without_full_collections()
def compile_text_model(
    given: Any, is_reranker: bool, max_length: int | None, revision: str | None, options: Options
) -> tuple[Engine, TextModelDescription, bytes]:
    """Trace a model on one text, derive the graph of a ragged batch, and compile that. Also gives its tokenizer.

    A model whose graph has no such form is compiled as it was traced, and then runs one text at a time.
    """
    job = start_job(options)
    if job.backend.family != "cpu":
        raise OptionError(f"An Embedder or a Reranker runs only on the CPU, and not on {job.backend.name}.")
    if options.calibration is not None:
        raise OptionError("calibration does not apply here. Name the layers to leave out in keep_float32.")
    policy = Policy.parse(options.allow, options.deny)
    model = open_model(given, is_reranker, revision)
    tokenizer = model[0].tokenizer
    limit = max_length or min(model.max_seq_length, MAX_LENGTH)
    if limit <= tokenizer.num_special_tokens_to_add(pair=is_reranker):
        raise OptionError(f"A limit of {limit} tokens leaves no room beside the tokenizer's special tokens.")

    with TRACING.held, evaluating(model):
        module = OneText(model).eval()
        length = max(min(EXAMPLE_LENGTH, limit - 1), 2)
        example = {name: torch.zeros(1, length, dtype=torch.int64) for name in module.input_names}
        traced = capture(module, (), example, {name: {1: torch.export.Dim.AUTO} for name in example})
        name = type(model[0].model).__name__
        imported: ImportedModel = import_graph(name, traced.module, traced.roles, policy, job.backend.has_control)
        width = typical(imported.graph.outputs[0].shape[1])
        empty_result = module.empty_result(width)

    # Each of these modules returns all the features so far, so its name would stand for the token ids.
    named = {name: x for name, x in imported.graph.names.items() if name.partition(":")[0] not in module.module_names}
    imported = replace(imported, graph=replace(imported.graph, names=named))
    if max_length and (reason := _why_unfit(imported.signature, max_length)):
        raise OptionError(f"The model can't take {max_length} tokens. {reason}")
    try:
        imported = _ragged(imported, limit)
        is_packed = True
    except NotRagged as reason:
        logger.info("%s runs one text at a time, since %s.", name, reason)
        is_packed = False
    names = tuple(argument.name for argument in imported.signature.arguments)
    parameters = Parameters(dict.fromkeys(names, PyTree(TreeForm.TENSOR)), names)
    engine = Engine(EngineCore(compile_model(imported, job), parameters, PyTree(TreeForm.TENSOR), options))

    description = TextModelDescription(
        width=width,
        max_length=limit,
        is_packed=is_packed,
        prompts=dict(model.prompts),
        default_prompt_name=model.default_prompt_name or "",
        split_special_tokens=bool(tokenizer.split_special_tokens),
        special_tokens=list(tokenizer.all_special_ids),
        empty_result=empty_result,
    )
    if not is_reranker:
        description = replace(description, similarity=model.similarity_fn_name, truncate_dim=model.truncate_dim or 0)
    return engine, description, _definition(tokenizer, limit)


def _definition(tokenizer: Any, limit: int) -> bytes:
    """Serialize a Transformers tokenizer's backend, set to truncate as sentence-transformers does and not to pad."""
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.no_padding()
    backend.enable_truncation(limit, strategy="longest_first", direction=tokenizer.truncation_side)
    definition: str = backend.to_str()
    return definition.encode()


def _why_unfit(signature: Signature, length: int) -> str | None:
    return signature.why_unfit([(1, length)] * len(signature.arguments))


def _ragged(model: ImportedModel, limit: int) -> ImportedModel:
    """Turn the model of one text into that of a ragged batch of texts of up to `limit` tokens."""
    signature = model.signature
    lengths = variables(*(x.shape[1] for x in model.graph.inputs))
    if len(lengths) != 1:
        raise NotRagged("its inputs were not traced with one dynamic length")
    (length,) = lengths
    assert isinstance(length, Symbol)
    # In a batch, only the longest text is held to the guards.
    for n in (*range(1, min(limit, CHECKED_LENGTHS)), limit):
        if _why_unfit(signature, n):
            raise NotRagged(f"its trace does not hold for {n} tokens")

    tokens = Symbol("tokens", low=1, hint=EXAMPLE_TEXTS * EXAMPLE_LENGTH)
    texts = Symbol("texts", low=1, hint=EXAMPLE_TEXTS)
    graph = batch_ragged(_with_fused_attention(model.graph), length, tokens, texts)
    arguments = tuple(Argument(x.op.name, x.shape, x.dtype) for x in graph.inputs if isinstance(x.op, Input))
    return replace(model, graph=graph, signature=replace(signature, arguments=arguments, output_orders=((0, 1),)))


class _BiasedAttentionMatcher(AttentionMatcher):
    max_masks = 2  # A relative bias, and the padding mask.


def _with_fused_attention(graph: Graph) -> Graph:
    """Make each attention one node, however the model writes it, and drop what the result does not need."""
    graph = fold_masks(graph)
    graph = fold_masks(rewrite(graph, _BiasedAttentionMatcher(graph, literal_value).rule))
    needed = drop_dead_nodes(replace(graph, weights={}))
    live = set(needed.nodes)
    return replace(needed, weights={name: alias for name, alias in graph.weights.items() if alias.node in live})
