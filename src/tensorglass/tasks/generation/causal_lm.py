"""Wraps a Transformers causal language model as one step over a paged KV cache, by replacing its attention function."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from tensorglass.errors import CaptureError
from tensorglass.ir.paging import PAGE, SCALE_FEATURES
from tensorglass.tasks.generation.cache_encoding import encode_entries
from tensorglass.tasks.generation.experts import grouping_experts
from tensorglass.tasks.generation.inline_attention import InlineAttention, running_modules
from tensorglass.tasks.generation.paged_attention import paged_attention

# The names under which our attention functions are registered. Only under the second does Transformers ask for masks.
_PAGED_IMPLEMENTATION = "tensorglass_paged"
_SURVEY_IMPLEMENTATION = "tensorglass_survey"
# These kinds of RoPE scaling recompute their frequencies from the longest sequence in a batch.
_LENGTH_DEPENDENT_ROPES = ("dynamic", "longrope")
# What a model may ask of its attention function, and ours does not do.
_UNSUPPORTED_SETTINGS = {
    "position_bias": "adds a bias",
    "alibi": "adds a bias",
}
_LAYER_TYPES = ("full_attention", "sliding_attention")
# The paged model and the original differ by rounding alone, which is far less than this relative error.
MAX_ERROR = 5e-4


@dataclass(frozen=True)
class AttentionLayer:
    """One of a model's attention layers, as seen when it called the attention function."""

    module: nn.Module
    kv_shape: tuple[int, int, int]  # The number of KV heads, and the head dimensions of the keys and of the values.
    window: int | None  # The length of its sliding window, if it has one.
    slopes: Tensor | None = None  # Each head's ALiBi slope. Only a layer that `InlineAttention` intercepts has them.


def unsupported(model: Any, reason: str) -> CaptureError:
    """Make the error that says why `model` can't be a `LanguageModel`."""
    return CaptureError(f"{type(model).__name__} can't be a LanguageModel, since {reason}.")


def vocabulary_size(model: Any) -> int:
    """Count the rows of the model's embedding table. An adapter's wrapper around that has only its `weight`."""
    embedding = model.get_input_embeddings()
    return int(getattr(embedding, "num_embeddings", None) or len(embedding.weight))


@contextlib.contextmanager
def _replacing_attention(model: Any, function: Callable[..., Any], name: str) -> Iterator[None]:
    """Make `model` call `function` as its attention implementation, for the length of a `with` block."""
    before = model.config._attn_implementation
    transformers.AttentionInterface.register(name, function)
    model.config._attn_implementation = name
    try:
        yield
    finally:
        model.config._attn_implementation = before
        transformers.AttentionInterface.register(name, None)  # So that it does not keep the model alive.


@contextlib.contextmanager
def _eager_attention(model: Any) -> Iterator[None]:
    """Make `model` use its own attention code in a `with` block. Transformers' fused one leaves out soft caps."""
    before = model.config._attn_implementation
    model.config._attn_implementation = "eager"
    try:
        yield
    finally:
        model.config._attn_implementation = before


def _placeholder_mask(*, local_size: int | None = None, **_: Any) -> Tensor:
    """Make a tiny causal mask whose attribute `window` is the sliding window that the model asked for.

    The model's configuration may not say what that is.
    """
    mask = torch.ones(1, 1, 2, 2, dtype=torch.bool).tril()
    vars(mask)["window"] = local_size
    return mask


def find_attention_layers(model: Any) -> list[AttentionLayer]:
    """Run `model` to list its attention layers, and raise `CaptureError` unless it works with paged attention."""
    _check_configuration(model)
    try:
        layers = _record_attention_calls(model) or _record_inline_attention(model)
        if not layers:
            raise unsupported(model, "it does not use Transformers' attention interface")
        if len({layer.kv_shape for layer in layers}) > 1:
            raise unsupported(model, "its layers' keys and values have different shapes")
        _check_against_original(model, layers)
    except CaptureError:
        raise
    except Exception as error:  # Any model's code may fail in any way under an attention that it does not expect.
        raise unsupported(model, f"it fails with paged attention ({type(error).__name__}: {error})") from error
    return layers


def _check_configuration(model: Any) -> None:
    """Refuse a model with layers other than full or sliding-window attention, or RoPE that depends on the length."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    other_types = sorted(set(layer_types) - set(_LAYER_TYPES))
    if other_types:
        raise unsupported(model, f"it has layers of the type {other_types[0]}")
    for module in model.modules():
        rope_type = getattr(module, "rope_type", None)
        if rope_type in _LENGTH_DEPENDENT_ROPES:
            raise unsupported(model, f"its rope scaling, '{rope_type}', changes with the length of the batch")


def _record_attention_calls(model: Any) -> list[AttentionLayer]:
    """Run `model` on two tokens, with an attention function that only checks and records how it is called."""
    layers = []

    def record(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any = None, **settings: Any) -> Any:
        mask = settings.get("attention_mask", mask)
        _check_attention_call(model, module, mask, settings)
        kv_shape = (k.shape[1], k.shape[3], v.shape[3])
        layers.append(AttentionLayer(module, kv_shape, getattr(mask, "window", None)))
        return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3]), None

    transformers.AttentionMaskInterface.register(_SURVEY_IMPLEMENTATION, _placeholder_mask)
    with _replacing_attention(model, record, _SURVEY_IMPLEMENTATION):
        model(input_ids=torch.zeros(1, 2, dtype=torch.int64), use_cache=False)
    return layers


def _record_inline_attention(model: Any) -> list[AttentionLayer]:
    """Run `model` on two tokens, and record the layers that compute attention with ALiBi themselves."""
    layers = []

    def record(_: None, q: Tensor, k: Tensor, v: Tensor, alibi: Tensor, **__: Any) -> Any:
        kv_shape = (k.shape[1], k.shape[3], v.shape[3])
        layers.append(AttentionLayer(modules[-1], kv_shape, window=None, slopes=alibi[:, 1] - alibi[:, 0]))
        return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3]), None

    def causal_mask(*, local_size: int | None = None, **_: Any) -> Tensor:
        if local_size is not None:  # Nothing would tell which layers use this mask.
            raise unsupported(model, "it has a sliding window, and does not use Transformers' attention interface")
        return _placeholder_mask()

    transformers.AttentionMaskInterface.register(_SURVEY_IMPLEMENTATION, causal_mask)
    surveying = _replacing_attention(model, record, _SURVEY_IMPLEMENTATION)
    with surveying, running_modules(model) as modules, InlineAttention(record):
        model(input_ids=torch.zeros(1, 2, dtype=torch.int64), use_cache=False)
    return layers


def _check_attention_call(model: Any, module: nn.Module, mask: Any, settings: dict[str, Any]) -> None:
    """Refuse a call of the attention function that asks for more than a causal mask, a window, a soft cap and sinks."""
    for name, reason in _UNSUPPORTED_SETTINGS.items():
        if settings.get(name) is not None:
            raise unsupported(model, f"its attention {reason}")
    if False in (settings.get("is_causal"), getattr(module, "is_causal", True)):
        raise unsupported(model, "its attention is not causal")
    if mask is not None and not hasattr(mask, "window"):
        raise unsupported(model, "its attention has a mask of its own")


def _check_against_original(model: Any, layers: list[AttentionLayer]) -> None:
    """Check that the model gives the same logits with paged attention as without, on a prefill and one decode step.

    Two sequences share each batch, so this fails if tokens affect each other in any way but through attention.
    """
    vocabulary = vocabulary_size(model)
    tokens = torch.randint(vocabulary, (2, 5), generator=torch.Generator().manual_seed(0))
    with _eager_attention(model):
        expected = model(input_ids=tokens, use_cache=False).logits[:, -1]
    step = PagedStep(model, layers, range(len(layers)))
    kv_cache = step.empty_kv_cache(2)
    table = torch.tensor([len(layers), 0])
    wanted = torch.arange(2)
    prefill = torch.arange(4)
    decode = torch.tensor([4])
    for positions in prefill, decode:
        starts = torch.arange(2).repeat_interleave(len(positions))
        got, *kv_cache = step(tokens[:, positions].flatten(), positions.repeat(2), starts, table, wanted, *kv_cache)
    if not (got - expected).norm() <= MAX_ERROR * expected.norm():
        raise unsupported(model, "its logits change when attention is paged: its tokens meet in some other way too")


class PagedStep(nn.Module):
    """One iteration of a language model on a flat batch of tokens, with a paged KV cache. This is what gets compiled.

    It computes the layers in `stage_layers`, which is all of them unless there is a pipeline. It has the model's
    children as its own, so that modules keep their paths.
    """

    original: Any
    attention_layers: list[AttentionLayer]
    stage_layers: range

    def __init__(self, model: Any, layers: list[AttentionLayer], stage_layers: range) -> None:
        super().__init__()
        self._modules.update(model._modules)
        # A plain assignment would register the model as a child too.
        vars(self).update(original=model, attention_layers=layers, stage_layers=stage_layers)
        # As data, the layer's number is no part of a kernel, so all layers share their kernels.
        for number in range(len(stage_layers)):
            self.register_buffer(f"cache_layer_{number}", torch.tensor(number))
        for number in stage_layers:
            self.register_buffer(f"alibi_slopes_{number}", layers[number].slopes)

    def empty_kv_cache(self, pages: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """Allocate zeroed keys and values for `pages` pages of each of this stage's layers."""
        heads, key_features, value_features = self.attention_layers[0].kv_shape
        if dtype is torch.int8:
            key_features += SCALE_FEATURES
        rows = pages * len(self.stage_layers)
        keys = torch.zeros(rows, heads, key_features, PAGE, dtype=dtype)
        values = torch.zeros(rows, heads, PAGE, value_features, dtype=dtype)
        return [keys, values]

    def decoder_layers(self) -> tuple[str, nn.ModuleList]:
        """Find the model's list of decoder layers, one for each attention layer. Return its path and the list."""
        for path, candidate in self.original.named_modules():
            if isinstance(candidate, nn.ModuleList) and len(candidate) == len(self.attention_layers):
                pairs = zip(candidate, self.attention_layers, strict=True)
                if all(attention.module in set(decoder.modules()) for decoder, attention in pairs):
                    return path, candidate
        raise unsupported(self.original, "it has no list of layers to cut into a pipeline")

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        starts: Tensor,
        table: Tensor,
        wanted: Tensor,
        keys: Tensor,
        values: Tensor,
        hidden: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run the model on a batch of tokens, and return the logits and the updated `keys` and `values`.

        A pipeline stage other than the last returns its hidden states in place of the logits. The parameters' names
        are stored in engine files and dumps.

        Args:
            tokens: The token ids of all the batch's chunks, end to end.
            positions: Each token's position in its sequence.
            starts: For each token, where its sequence's page table starts in `table`.
            table: The sequences' page tables, end to end. An entry plus a layer's number is a row of the KV cache.
            wanted: The indices of the tokens whose logits are needed.
            hidden: The previous pipeline stage's hidden states, unless this is the first.
        """
        pages = table[starts + positions // PAGE]
        slots = positions % PAGE
        remaining_layers = enumerate(self.attention_layers)

        def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **settings: Any) -> Any:
            """Write the next layer's new keys and values to the KV cache, and then attend over the cache."""
            nonlocal keys, values
            number, layer = next(remaining_layers)
            q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
            if number not in self.stage_layers:  # Only the shape matters, since this becomes dead code.
                return q[None, ..., :1].expand(-1, -1, -1, v.shape[-1]).contiguous(), None
            offset = self.get_buffer(f"cache_layer_{number - self.stage_layers.start}")
            k, v = encode_entries(k, v, keys.dtype)
            keys = torch.ops.aten.index_put(keys, [pages + offset, None, None, slots], k)
            values = torch.ops.aten.index_put(values, [pages + offset, None, slots], v)
            scale = q.shape[-1] ** -0.5 if settings.get("scaling") is None else settings["scaling"]
            modifiers = {
                "softcap": settings.get("softcap") or None,
                "sinks": settings.get("s_aux"),
                "slopes": getattr(self, f"alibi_slopes_{number}"),
            }
            output = paged_attention(
                q, keys, values, positions, starts, table, offset, scale, layer.window, **modifiers
            )
            return output[None], None

        forward = self.original.forward
        selects_logits = "logits_to_keep" in inspect.signature(forward).parameters
        selection = {"logits_to_keep": wanted} if selects_logits else {}
        is_inline = self.attention_layers[0].slopes is not None
        intercepting = InlineAttention(attend) if is_inline else contextlib.nullcontext()
        with _replacing_attention(self.original, attend, _PAGED_IMPLEMENTATION), self._cut_stage(hidden) as outgoing:
            with grouping_experts(self.original), intercepting:
                output = forward(input_ids=tokens[None], position_ids=positions[None], use_cache=False, **selection)
            logits = output.logits[0]
        if outgoing:
            return outgoing[0][0], keys, values
        if not selects_logits:
            logits = logits[wanted]
        return logits, keys, values

    @contextlib.contextmanager
    def _cut_stage(self, hidden: Tensor | None) -> Iterator[list[Tensor]]:
        """Hook the decoder layers at this pipeline stage's two ends, where it has a neighbour.

        The stage's first layer gets `hidden` as its input. The last one's output is appended to the yielded list.
        """
        outgoing: list[Tensor] = []

        def replace_input(layer: Any, args: Any, kwargs: Any) -> Any:
            assert hidden is not None
            if args:
                return (hidden[None], *args[1:]), kwargs
            return args, kwargs | {"hidden_states": hidden[None]}

        def keep_output(layer: Any, args: Any, output: Any) -> None:
            outgoing.append(output[0] if isinstance(output, tuple) else output)

        with contextlib.ExitStack() as hooks:
            if self.stage_layers.start > 0:
                _, layers = self.decoder_layers()
                first = layers[self.stage_layers.start]
                hooks.enter_context(first.register_forward_pre_hook(replace_input, with_kwargs=True))
            if self.stage_layers.stop < len(self.attention_layers):
                _, layers = self.decoder_layers()
                last = layers[self.stage_layers.stop - 1]
                hooks.enter_context(last.register_forward_hook(keep_output))
            yield outgoing
