"""Wraps a Transformers encoder-decoder as two steps over one paged KV cache, by replacing its decoder's attention.

`EncoderStep` runs once for each request, and writes cross-attention's keys and values to pages. `DecoderStep` runs in
each iteration. Both call the whole model's own code, and what either does not need becomes dead code.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from tensorglass.tasks.generation.attention_swap import eager_attention, named_attention, replacing_attention
from tensorglass.tasks.generation.paged_attention import paged_attention
from tensorglass.tasks.generation.paged_cache import PagedCache, empty_kv_cache


@dataclass(frozen=True)
class DecoderAttention:
    """One call of the attention function in a decoder.

    Attributes:
        layer: Its number among the calls of its own kind, which is its layer in the KV cache.
        biases: A table of biases by distance, as `paged_attention` takes it.
    """

    is_cross: bool
    layer: int
    biases: Tensor | None = None


@dataclass(frozen=True)
class DecoderSurvey:
    """What running a decoder has shown of it.

    Attributes:
        kv_shape: The number of KV heads, and the head dimensions of the keys and of the values.
        encoder_output: The class of the encoder's output.
        width: The number of features in that.
        positions: If the decoder counts positions itself, what its module `embed_positions` gives for each, as
            `[kind of token, position, feature]`. There is a second kind if the padding token is treated apart.
    """

    calls: list[DecoderAttention]
    kv_shape: tuple[int, int, int]
    encoder_output: Any
    width: int
    positions: Tensor | None

    @property
    def layers(self) -> int:
        return len(self.calls) // 2

    def empty_kv_cache(self, pages: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """Allocate zeroed keys and values for `pages` pages of each layer."""
        return list(empty_kv_cache(pages * self.layers, self.kv_shape, dtype))


def takes_positions(model: Any) -> bool:
    """Tell whether the model can be given its decoder's positions. Otherwise it counts them itself, or has none."""
    is_composite = isinstance(model, transformers.EncoderDecoderModel)  # It passes `decoder_*` keywords on.
    return is_composite or "decoder_position_ids" in inspect.signature(model.forward).parameters


def run_encoder(model: Any, front_end: nn.Module | None, source: Tensor, attention: str = "eager") -> Any:
    """Run the model's encoder on one input. `front_end` is as for `EncoderStep`."""
    with named_attention(model, attention):
        return model.get_encoder()(source[None] if front_end is None else front_end(source))


def run_decoder(
    model: Any, encoded: Any, tokens: Tensor, attend: Callable[..., Any] | None = None, **others: Any
) -> Tensor:
    """Compute the logits of one row of `tokens`, with the given attention function or the model's own."""
    with eager_attention(model) if attend is None else replacing_attention(model, attend):
        output = model.forward(encoder_outputs=encoded, decoder_input_ids=tokens[None], use_cache=False, **others)
    logits: Tensor = output.logits[0]
    return logits


def unused_attention(q: Tensor, v: Tensor) -> tuple[Tensor, None]:
    """Stand in for an attention's result where only its shape matters."""
    return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3]), None


class _Step(nn.Module):
    """A part of a model that gets compiled. It has the model's children as its own, so modules keep their paths."""

    original: Any
    survey: DecoderSurvey

    def __init__(self, model: Any, survey: DecoderSurvey) -> None:
        super().__init__()
        self._modules.update(model._modules)
        # A plain assignment would register the model as a child too.
        vars(self).update(original=model, survey=survey)
        for name, buffer in model.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        # As data, the layer's number is no part of a kernel, so all layers share their kernels.
        for layer in range(survey.layers):
            self.register_buffer(f"cache_layer_{layer}", torch.tensor(layer))


class EncoderStep(_Step):
    """The encoder on one input, followed by each decoder layer's projections for cross-attention.

    A `front_end` turns the input into the batch of one that the encoder takes. Without it, the input is token ids.
    """

    def __init__(self, model: Any, survey: DecoderSurvey, front_end: nn.Module | None) -> None:
        super().__init__(model, survey)
        self.front_end = front_end
        # PyTorch's fused attention becomes one kernel, but Transformers leaves soft caps out of it.
        has_cap = any(getattr(x, "attn_logit_softcapping", None) for x in model.get_encoder().modules())
        self.attention = "sdpa" if model._supports_sdpa and not has_cap else "eager"

    def forward(self, source: Tensor, table: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        """Return the encoder's output, and the updated `keys` and `values`. `table` is the source's page table."""
        encoded = run_encoder(self.original, self.front_end, source, self.attention)
        hidden = encoded[0][0]
        positions = torch.arange(hidden.shape[0])
        cache = PagedCache(keys, values, positions, torch.zeros_like(positions), table)
        calls = iter(self.survey.calls)

        def keep(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
            call = next(calls)
            if call.is_cross:
                cache.write(self.get_buffer(f"cache_layer_{call.layer}"), k[0].transpose(0, 1), v[0].transpose(0, 1))
            return unused_attention(q, v)

        run_decoder(self.original, encoded, torch.zeros(1, dtype=torch.int64), keep)
        return hidden, cache.keys, cache.values


class DecoderStep(_Step):
    """One iteration of the decoder on a flat batch of tokens.

    `aligned_heads` are pairs of a layer and a head. Their cross-attention's queries are a further result.
    """

    def __init__(self, model: Any, survey: DecoderSurvey, aligned_heads: Sequence[tuple[int, int]] = ()) -> None:
        super().__init__(model, survey)
        self.aligned_heads = tuple(aligned_heads)
        self.register_buffer("position_table", survey.positions)
        for call in survey.calls:
            if not call.is_cross:
                self.register_buffer(f"position_biases_{call.layer}", call.biases)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        starts: Tensor,
        table: Tensor,
        wanted: Tensor,
        source_ends: Tensor,
        source_starts: Tensor,
        keys: Tensor,
        values: Tensor,
    ) -> tuple[Tensor, ...]:
        """Return the logits, any aligned heads' queries, and the updated `keys` and `values`.

        The parameters are those of `PagedStep.forward`, and two more.

        Args:
            source_ends: For each token, the last position of its encoder's output.
            source_starts: For each token, where the page table of that output starts in `table`.
        """
        cache = PagedCache(keys, values, positions, starts, table)
        calls = iter(self.survey.calls)
        cross_queries = []

        def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **settings: Any) -> Any:
            call = next(calls)
            offset = self.get_buffer(f"cache_layer_{call.layer}")
            q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
            scale = q.shape[-1] ** -0.5 if settings.get("scaling") is None else settings["scaling"]
            softcap = settings.get("softcap") or None
            if call.is_cross:
                cross_queries.append(q * scale)
                operands = (q, cache.keys, cache.values, source_ends, source_starts, table, offset)
                return paged_attention(*operands, scale, None, softcap)[None], None
            cache.write(offset, k, v)
            biases = getattr(self, f"position_biases_{call.layer}")
            return cache.attend(offset, q, scale, settings.get("sliding_window"), softcap=softcap, biases=biases)[
                None
            ], None

        model = self.original
        # Only the keys and values would be computed from this, and those are in the cache.
        encoded = self.survey.encoder_output(last_hidden_state=torch.zeros(1, 1, self.survey.width))
        placing = {"decoder_position_ids": positions[None]} if takes_positions(model) else {}
        selecting = model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][:, wanted])
        with selecting, self._looking_up_positions(tokens, positions):
            logits = run_decoder(model, encoded, tokens, attend, **placing)
        if not self.aligned_heads:
            return logits, cache.keys, cache.values
        queries = torch.stack([cross_queries[layer][:, head] for layer, head in self.aligned_heads], 1)
        return logits, queries, cache.keys, cache.values

    @contextlib.contextmanager
    def _looking_up_positions(self, tokens: Tensor, positions: Tensor) -> Iterator[None]:
        """Have a decoder that counts its tokens from 0 get the embeddings of their true positions instead."""
        if self.survey.positions is None:
            yield
            return
        table = self.get_buffer("position_table")
        kinds = 0 if len(table) == 1 else (tokens == self.original.config.pad_token_id).long()
        module = self.original.get_decoder().embed_positions
        before = dict(vars(module))
        module.forward = lambda *_, **__: table[kinds, positions]
        try:
            yield
        finally:
            del module.forward
            vars(module).update(before)  # A library's wrapper may have had that place.
