"""Runs a Transformers model on a token or two, to find its attention layers and the states that its layers keep."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.masking_utils import eager_mask

from tensorglass.tasks.generation.attention_swap import replacing_attention
from tensorglass.tasks.generation.causal_lm import cache_keyword, refusing_on_failure, running_modules, unsupported
from tensorglass.tasks.generation.inline_attention import ScoreProbe
from tensorglass.tasks.generation.latent_attention import latent_kv_shape
from tensorglass.tasks.generation.long_rope import LongRopes, find_long_ropes
from tensorglass.tasks.generation.pretrained_model import context_length
from tensorglass.tasks.generation.recurrent_state import StateKey

# What a model may ask of its attention function, and ours does not do.
_UNSUPPORTED_SETTINGS = {
    "position_bias": "adds a bias",
    "alibi": "adds a bias",
}
# The types of layer whose tokens meet in a way that paged attention does not have.
_UNSUPPORTED_LAYER_TYPES = (
    "chunked_attention",
    "indexed_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)
# The keys over which a model's own bias is measured: as many as its context has, within these bounds.
_MIN_PROBED_KEYS = 64
_MAX_PROBED_KEYS = 8192
# Models mask a key by adding -inf, the lowest float or -1e9 to its score.
_MASKED = -1e8
# A bias counts as ALiBi if it is a straight line to within this part of its range, which allows for float32's rounding.
_LINE_TOLERANCE = 1e-5


@dataclass(frozen=True, kw_only=True)
class Mixer:
    """A part of a model through which earlier tokens affect later ones."""

    modules: tuple[nn.Module, ...]  # Those that were running when it was seen, the outermost first.
    layer: int = 0  # The number of its decoder layer.


@dataclass(frozen=True, kw_only=True)
class AttentionLayer(Mixer):
    """One of a model's attention layers."""

    kv_shape: tuple[int, int, int]  # The number of KV heads, and the head dimensions of the keys and of the values.
    window: int | None  # The length of its sliding window, if it has one.
    slopes: Tensor | None = None  # Each head's ALiBi slope.
    key_biases: Tensor | None = None  # Any other bias, as `[key's position, head]`.
    is_latent: bool = False  # Whether it caches latents, whose shape is then `kv_shape`.
    inline_scale: float | None = None  # The factor of its scores, if it does not use the attention interface.
    kv_source: int | None = None  # The earlier attention layer whose keys and values it reads, if it has none.


@dataclass(frozen=True, kw_only=True)
class StateLayer(Mixer):
    """One tensor that a recurrent, convolutional or linear-attention layer keeps for each sequence."""

    key: StateKey
    shape: tuple[int, ...]  # For a convolution, its last inputs as `[position, channel]`.


@dataclass(frozen=True)
class Survey:
    """All that a model's step has to know about it."""

    attention: list[AttentionLayer]
    states: list[StateLayer]
    long_ropes: LongRopes | None
    has_own_bias: bool  # Whether the model biases or masks its scores itself, and so needs masks to work on.
    layers_path: str | None  # The path of its list of decoder layers, if it has one.
    layer_count: int


def survey_model(model: Any) -> Survey:
    """Run `model` to find what it keeps between tokens. Raise `CaptureError` if that can't be paged."""
    for layer_type in getattr(model.config.get_text_config(), "layer_types", None) or ():
        if layer_type in _UNSUPPORTED_LAYER_TYPES:
            raise unsupported(model, f"it has layers of the type {layer_type}")
    with refusing_on_failure(model):
        attention, states, has_own_mask = _record_calls(model)
        if has_own_mask and states:
            raise unsupported(model, "it has recurrent layers, and its attention has a mask of its own")
        has_own_bias = has_own_mask or not (attention or states)
        if has_own_bias:
            attention = _measure_biases(model)
        if not (attention or states):
            raise unsupported(model, "it keeps neither keys and values nor a state in Transformers' cache")
        long_ropes = find_long_ropes(model)
    path, count, numbers = _number_layers(model, attention, states)
    attention = [replace(x, layer=number) for x, number in zip(attention, numbers, strict=False)]
    states = [replace(x, layer=number) for x, number in zip(states, numbers[len(attention) :], strict=True)]
    return Survey(attention, states, long_ropes, has_own_bias, path, count)


def _placeholder_mask(*, local_size: int | None = None, **_: Any) -> Tensor:
    """Make a tiny causal mask whose attribute `window` is the sliding window that the model asked for.

    The model's configuration may not say what that is.
    """
    mask = torch.ones(1, 1, 2, 2, dtype=torch.bool).tril()
    vars(mask)["window"] = local_size
    return mask


def _kv_shape(k: Tensor, v: Tensor) -> tuple[int, int, int]:
    return k.shape[1], k.shape[3], v.shape[3]


def _no_attention(q: Tensor, v: Tensor) -> tuple[Tensor, None]:
    """Give zeros in the shape of an attention function's result."""
    return q.new_zeros(q.shape[0], q.shape[2], q.shape[1], v.shape[3]), None


class _RecordingCache(transformers.DynamicCache):  # type: ignore[misc]
    """Transformers' cache, which also lists the states that are stored in it."""

    def __init__(self, config: Any, running: list[nn.Module]) -> None:
        super().__init__(config=config)
        self.states: list[StateLayer] = []
        self._running = running

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **settings: Any) -> Any:
        result = super().update_conv_state(conv_states, layer_idx, state_idx, **settings)
        _, channels, positions = self.get_conv_state(layer_idx, state_idx).shape
        self._record(StateKey(layer_idx, state_idx, is_convolution=True), (positions, channels))
        return result

    def update_recurrent_state(self, recurrent_states: Any, layer_idx: int, state_idx: int = 0, **settings: Any) -> Any:
        result = super().update_recurrent_state(recurrent_states, layer_idx, state_idx, **settings)
        self._record(StateKey(layer_idx, state_idx, is_convolution=False), tuple(result.shape[1:]))
        return result

    def _record(self, key: StateKey, shape: tuple[int, ...]) -> None:
        self.states.append(StateLayer(modules=tuple(self._running), key=key, shape=shape))


def _record_calls(model: Any) -> tuple[list[AttentionLayer], list[StateLayer], bool]:
    """Run `model` on two tokens, and record how it calls the attention function and which states it stores.

    The last result tells whether it changed a mask before it passed that on.
    """
    layers: list[AttentionLayer] = []
    entries: list[tuple[Tensor, Tensor]] = []  # Each layer's keys and values.
    masks = []

    def record(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any = None, **settings: Any) -> Any:
        _check_attention_call(model, module, settings)
        mask = settings.get("attention_mask", mask)
        if mask is not None and mask._base is not None and mask.shape == mask._base.shape:  # A slice of all of it.
            mask = mask._base
        masks.append(mask)
        window = getattr(mask, "window", None)
        same = (n for n, (keys, values) in enumerate(entries) if keys is k and values is v)
        source = next((n for n in same if layers[n].window == window), None)
        entries.append((k, v))
        layer = AttentionLayer(modules=tuple(running), kv_shape=_kv_shape(k, v), window=window, kv_source=source)
        if latent_shape := latent_kv_shape(module, layer.kv_shape):
            layer = replace(layer, kv_shape=latent_shape, is_latent=True)
        layers.append(layer)
        return _no_attention(q, v)

    with replacing_attention(model, record, _placeholder_mask), running_modules(model) as running:
        cache = _RecordingCache(model.config, running)
        has_states = any(hasattr(layer, "conv_states") for layer in cache.layers)
        caching = {cache_keyword(model): cache} if has_states else {}
        model(input_ids=torch.zeros(1, 2, dtype=torch.int64), use_cache=has_states, **caching)
    return layers, cache.states, any(mask is not None and not hasattr(mask, "window") for mask in masks)


def _check_attention_call(model: Any, module: nn.Module, settings: dict[str, Any]) -> None:
    """Refuse a call of the attention function that asks for more than a causal mask, a window, a soft cap and sinks."""
    for name, reason in _UNSUPPORTED_SETTINGS.items():
        if settings.get(name) is not None:
            raise unsupported(model, f"its attention {reason}")
    if False in (settings.get("is_causal"), getattr(module, "is_causal", True)):
        raise unsupported(model, "its attention is not causal")


class _LongPast(transformers.Cache):  # type: ignore[misc]
    """A cache that pretends to have a long sequence, so that one token shows the bias at every distance."""

    def __init__(self, keys: int, probe: ScoreProbe) -> None:
        super().__init__(layers=[])
        self.kv_shape = (0, 0, 0)  # Of the layer that is running.
        self._keys = keys
        self._probe = probe

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.kv_shape = _kv_shape(key_states, value_states)
        self._probe.expect_scores()
        return key_states.expand(-1, -1, self._keys, -1), value_states.expand(-1, -1, self._keys, -1)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._keys - 1

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._keys, 0


def _measure_biases(model: Any) -> list[AttentionLayer]:
    """Run `model` on the last token of a long sequence, and read each attention layer's window and slopes."""
    layers: list[AttentionLayer] = []

    def record_inline(scale: float, bias: Tensor) -> None:
        layer = AttentionLayer(modules=tuple(running), kv_shape=cache.kv_shape, window=None, inline_scale=scale)
        layers.append(_with_bias(model, layer, bias))

    def record(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any = None, **settings: Any) -> Any:
        probe.expect_scores(False)
        layer = AttentionLayer(modules=tuple(running), kv_shape=_kv_shape(k, v), window=None)
        layers.append(_with_bias(model, layer, settings.get("attention_mask", mask)[0, :, -1].expand(q.shape[1], -1)))
        return _no_attention(q, v)

    keys = min(context_length(model.config.get_text_config()) or _MIN_PROBED_KEYS, _MAX_PROBED_KEYS)
    probe = ScoreProbe(record_inline)
    cache = _LongPast(keys, probe)
    with replacing_attention(model, record, eager_mask), running_modules(model) as running, probe:
        model(input_ids=torch.zeros(2, 1, dtype=torch.int64), use_cache=True, **{cache_keyword(model): cache})
    return layers


def _with_bias(model: Any, layer: AttentionLayer, bias: Tensor) -> AttentionLayer:
    """Describe in `layer` what a model adds to the scores of a sequence's last token, which is `bias[head, key]`.

    A bias that is not ALiBi is taken to depend on the key's position alone, which `check_paging` then tests.
    """
    is_visible = bias > _MASKED
    visible = int(is_visible[0].sum())
    if not visible or not is_visible[:, -visible:].all() or is_visible[:, :-visible].any():
        raise unsupported(model, "its attention has a mask of its own")
    line = bias[:, -visible:].double()
    rise = line[:, -1:] - line[:, :1]
    straight = line[:, :1] + rise * torch.linspace(0, 1, visible, dtype=torch.float64)
    if ((line - straight).abs() <= _LINE_TOLERANCE * rise.abs()).all():
        window = visible if visible < bias.shape[1] else None
        return replace(layer, window=window, slopes=(rise[:, 0] / (visible - 1)).float() if rise.any() else None)
    _, key_features, value_features = layer.kv_shape
    if visible != context_length(model.config.get_text_config()):
        raise unsupported(model, "its attention adds a bias that is not proportional to the distance")
    kv_shape = (len(bias), key_features + 1, value_features)
    return replace(layer, kv_shape=kv_shape, key_biases=bias.T.contiguous())


def _number_layers(
    model: Any, attention: list[AttentionLayer], states: list[StateLayer]
) -> tuple[str | None, int, list[int]]:
    """Find the model's list of decoder layers. Return its path, its length, and the layer that each mixer is in.

    If there is no such list, the whole model counts as one layer.
    """
    mixers: list[Mixer] = [*attention, *states]
    for path, candidate in model.named_modules():
        if isinstance(candidate, nn.ModuleList):
            number_of = {layer: number for number, layer in enumerate(candidate)}
            numbers = [next((number_of[x] for x in mixer.modules if x in number_of), -1) for mixer in mixers]
            runs_once = numbers[: len(attention)] == sorted(numbers[: len(attention)])
            if -1 not in numbers and runs_once:
                return path, len(candidate), numbers
    return None, 1, [0] * len(mixers)
