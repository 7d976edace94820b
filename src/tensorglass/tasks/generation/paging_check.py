"""Checks that a model's step gives the logits that Transformers gives, for a prompt and for a cached token after it."""

import contextlib
import inspect
import itertools
from typing import Any

import torch
from torch import Tensor

from tensorglass.tasks.generation.attention_swap import eager_attention
from tensorglass.tasks.generation.cache_arrays import cache_input
from tensorglass.tasks.generation.causal_lm import (
    MAX_ERROR,
    cache_keyword,
    refusing_on_failure,
    unsupported,
    vocabulary_size,
)
from tensorglass.tasks.generation.kv_cache import MAX_LENGTH, NO_PAGE, pages_for
from tensorglass.tasks.generation.paged_step import PagedStep
from tensorglass.tasks.generation.pretrained_model import context_length
from tensorglass.tasks.generation.survey import Survey

SEQUENCES = 2
PROMPT_TOKENS = 4
# PyTorch runs a recurrent model's step a token at a time, and each run reads all the weights.
RECURRENT_PROMPT_TOKENS = 2
# The prompts pass a sliding window of up to this many tokens, if that takes at most this many multiplications.
MAX_WINDOW = 128
MAX_WORK = 2 * 10**10


def check_paging(model: Any, survey: Survey) -> None:
    """Raise `CaptureError` unless `model` gives the same logits with paged attention as with its own cache.

    Two sequences share each batch, so this fails if tokens affect each other in any way that the survey missed.
    """
    shape = (SEQUENCES, _prompt_length(model, survey) + 1)
    tokens = torch.randint(vocabulary_size(model), shape, generator=torch.Generator().manual_seed(0))
    with refusing_on_failure(model):
        expected = _own_logits(model, tokens)
        got = _paged_logits(PagedStep(model, survey, range(survey.layer_count)), tokens)
    for ours, theirs in zip(got, expected, strict=True):
        if not theirs.isfinite().all():
            raise unsupported(model, "its logits are not finite in Transformers either. Its weights may be damaged")
        if not (ours - theirs).norm() <= MAX_ERROR * theirs.norm():
            raise unsupported(model, "its logits change when attention is paged: its tokens meet in some other way too")


def _prompt_length(model: Any, survey: Survey) -> int:
    if survey.states:
        return RECURRENT_PROMPT_TOKENS
    parameters = sum(x.numel() for x in model.parameters())
    longest = min(MAX_WINDOW + 1, MAX_WORK // (SEQUENCES * parameters))
    if survey.long_ropes:
        longest = min(longest, survey.long_ropes.threshold - 1)
    longest = min(longest, (context_length(model.config.get_text_config()) or MAX_LENGTH) - 1)
    past_windows = [x.window + 1 for x in survey.attention if x.window and x.window < longest]
    return max([PROMPT_TOKENS, *past_windows])


def _own_logits(model: Any, tokens: Tensor) -> list[Tensor]:
    """Give Transformers' logits at the last two positions: through its cache, if the model has one that works."""
    with eager_attention(model):
        with contextlib.suppress(RuntimeError):  # Some models' code sizes its masks wrongly, but only with a cache.
            return _cached_logits(model, tokens)
        return list(model(input_ids=tokens, use_cache=False).logits[:, -2:].unbind(1))


def _cached_logits(model: Any, tokens: Tensor) -> list[Tensor]:
    keyword = cache_keyword(model)
    arguments: dict[str, Any] = {"input_ids": tokens[:, -1:], "use_cache": True}
    if "position_ids" in inspect.signature(model.forward).parameters:  # As `generate` does. Some models need that.
        arguments["position_ids"] = torch.full((SEQUENCES, 1), tokens.shape[1] - 1)
    prefill = model(input_ids=tokens[:, :-1], use_cache=True)
    cache = getattr(prefill, keyword, None)
    decode = model(input_ids=tokens) if cache is None else model(**arguments, **{keyword: cache})
    return [prefill.logits[:, -1], decode.logits[:, -1]]


def _paged_logits(step: PagedStep, tokens: Tensor) -> list[Tensor]:
    """Give the logits at the last two positions, of which the last has an iteration of its own."""
    length = tokens.shape[1]
    pages = pages_for(length)
    arrays = step.empty_arrays(SEQUENCES * pages)
    sequences = torch.arange(SEQUENCES)
    fixed = {}
    for group, layers in enumerate(step.cache_groups.values()):
        fixed[cache_input("table", group)] = torch.arange(SEQUENCES * pages).flip(0) * len(layers)
    logits = []
    for start, end in itertools.pairwise(range(length + 1) if step.survey.states else (0, length - 1, length)):
        chunk_of = sequences.repeat_interleave(end - start)
        first_tokens = sequences * (end - start)
        last_tokens = first_tokens + (end - start - 1)
        old_slots = sequences if start else torch.full_like(sequences, NO_PAGE)
        result, *updated = step(
            tokens=tokens[:, start:end].flatten(),
            positions=torch.arange(start, end).repeat(SEQUENCES),
            starts=chunk_of * pages,
            wanted=last_tokens,
            chunk_of=chunk_of,
            chunks=torch.stack([first_tokens, last_tokens, old_slots, sequences], 1),
            is_long=torch.zeros_like(chunk_of),
            **fixed,
            **arrays,
        )
        arrays = dict(zip(arrays, updated, strict=True))
        logits.append(result)
    return logits[-2:]
