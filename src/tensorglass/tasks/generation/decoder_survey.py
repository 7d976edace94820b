"""Runs an encoder-decoder to learn how its decoder attends and counts positions, and checks the paged steps."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from tensorglass.ir.paging import PAGE
from tensorglass.tasks.generation.causal_lm import MAX_ERROR, unsupported
from tensorglass.tasks.generation.encoder_decoder import (
    DecoderAttention,
    DecoderStep,
    DecoderSurvey,
    EncoderStep,
    run_decoder,
    run_encoder,
    takes_positions,
    unused_attention,
)
from tensorglass.tasks.generation.paged_attention import bias_table

# The surveyed decoder gets this many positions of the encoder's output, and always more tokens of its own.
_SOURCE_LENGTH = 2


class _Interception(Exception):
    """Ends a model's call as soon as a hook has seen what it wanted."""


def survey_decoder(model: Any, encoded: Any, context_length: int) -> DecoderSurvey:
    """Find what the steps need to know of `model`'s decoder. `encoded` is any output of its encoder."""
    hidden = encoded[0]
    encoded = type(encoded)(last_hidden_state=hidden[:, :_SOURCE_LENGTH])
    calls, kv_shapes = _record_attention_calls(model, encoded)
    if not calls:
        raise unsupported(model, "its decoder does not use Transformers' attention interface")
    if 2 * sum(call.is_cross for call in calls) != len(calls):
        raise unsupported(model, "its decoder does not have one cross-attention for each self-attention")
    if len(kv_shapes) > 1:
        raise unsupported(model, "its layers' keys and values have different shapes")
    positions = _tabulate_positions(model, encoded, context_length)
    return DecoderSurvey(calls, kv_shapes.pop(), type(encoded), hidden.shape[-1], positions)


def _record_attention_calls(model: Any, encoded: Any) -> tuple[list[DecoderAttention], set[tuple[int, int, int]]]:
    """Run the decoder with an attention function that only checks and records how it is called."""
    calls: list[DecoderAttention] = []
    kv_shapes = set()

    def record(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any = None, **settings: Any) -> Any:
        is_cross = k.shape[2] == _SOURCE_LENGTH
        if settings.get("attention_mask", mask) is not None or settings.get("s_aux") is not None:
            raise unsupported(model, "its decoder's attention has a mask or sinks of its own")
        biases = _biases_by_distance(model, settings.get("position_bias"), is_cross)
        calls.append(DecoderAttention(is_cross, sum(x.is_cross == is_cross for x in calls), biases))
        kv_shapes.add((k.shape[1], k.shape[3], v.shape[3]))
        return unused_attention(q, v)

    # This reaches past the distance from which a relative bias stays the same.
    length = getattr(model.config, "relative_attention_max_distance", 0) + _SOURCE_LENGTH + 1
    _output_of(model.get_decoder(), model, encoded, torch.zeros(length, dtype=torch.int64), record)
    return calls, kv_shapes


def _biases_by_distance(model: Any, bias: Tensor | None, is_cross: bool) -> Tensor | None:
    """Turn an attention's `bias[1, head, query, key]` into a table by distance, or None if it adds nothing."""
    if bias is None or not bias.any():
        return None
    if is_cross:
        raise unsupported(model, "its cross-attention adds a bias")
    bias = bias[0]
    goes_by_distance = torch.equal(bias[:, 1:, 1:].tril(), bias[:, :-1, :-1].tril())
    if not goes_by_distance or not torch.equal(bias[:, -1, 0], bias[:, -1, 1]):
        raise unsupported(model, "its attention's bias is not one of the distance alone, up to some greatest distance")
    return bias_table(bias[:, -1])


def _tabulate_positions(model: Any, encoded: Any, context_length: int) -> Tensor | None:
    """Have the decoder embed every position, if it can't be told its positions. See `DecoderSurvey.positions`."""
    module = getattr(model.get_decoder(), "embed_positions", None)
    if module is None or takes_positions(model):
        return None
    if not context_length:
        raise unsupported(model, "its decoder counts positions itself, and states no limit to them")
    padding = getattr(model.config, "pad_token_id", None) or 0
    tables = []
    for token in int(padding == 0), padding:
        output = _output_of(module, model, encoded, torch.full((context_length,), token), None)
        tables.append(output.reshape(context_length, -1))
    return torch.stack(tables[:1] if torch.equal(*tables) else tables)


def _output_of(module: nn.Module, model: Any, encoded: Any, tokens: Tensor, attend: Any) -> Any:
    """Run the decoder until one of its modules returns, and give that module's output."""
    outputs = []

    def intercept(_: nn.Module, __: Any, output: Any) -> None:
        outputs.append(output)
        raise _Interception

    with module.register_forward_hook(intercept), contextlib.suppress(_Interception):
        run_decoder(model, encoded, tokens, attend)
    return outputs[0]


def usual_tokens(model: Any, vocabulary: int, count: int) -> Tensor:
    """Draw some tokens, other than the padding token. A model that runs without its cache may mask that one."""
    tokens = torch.randint(vocabulary, (count,), generator=torch.Generator().manual_seed(count))
    padding = getattr(model.config, "pad_token_id", None)
    return tokens if padding is None else torch.where(tokens == padding, (tokens + 1) % vocabulary, tokens)


def check_against_original(encoder: EncoderStep, decoder: DecoderStep, sources: list[Tensor], vocabulary: int) -> None:
    """Raise `CaptureError` unless the steps give the model's own logits, in a prefill and one decode step.

    Two sequences share each batch, so this fails if tokens affect each other in any way but through attention. They
    have the first and the last of `sources`.
    """
    model = decoder.original
    survey = decoder.survey
    tokens = usual_tokens(model, vocabulary, 10).reshape(2, 5)
    outputs = [run_encoder(model, encoder.front_end, source) for source in sources]
    ends = [0, len(sources) - 1]
    expected = torch.stack([run_decoder(model, outputs[n], row)[-1] for n, row in zip(ends, tokens, strict=True)])

    lengths = torch.tensor([output[0].shape[1] for output in outputs])
    source_pages = -(-int(lengths.max()) // PAGE)
    # The table has one page for each sequence, and then each source's pages.
    source_starts = 2 + source_pages * torch.arange(len(sources))
    table = torch.arange(2 + source_pages * len(sources)).flip(0) * survey.layers
    cache = survey.empty_kv_cache(len(table))
    for source, start in zip(sources, source_starts.tolist(), strict=True):
        cache = encoder(source, table[start:], *cache)[-2:]
    for positions in torch.arange(4), torch.tensor([4]):
        starts = torch.arange(2).repeat_interleave(len(positions))
        batch = (tokens[:, positions].flatten(), positions.repeat(2), starts, table, torch.arange(2))
        results = decoder(*batch, lengths[ends][starts] - 1, source_starts[ends][starts], *cache)
        cache = results[-2:]
    if not (results[0] - expected).norm() <= MAX_ERROR * expected.norm():
        raise unsupported(model, "its logits change when attention is paged: its tokens meet in some other way too")
