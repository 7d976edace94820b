"""A Transformers causal language model as one step over a paged cache, through Transformers' attention interface."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from tensorglass.errors import CaptureError
from tensorglass.ir.paging import PAGE
from tensorglass.tasks.generation.paged_attention import paged_attention

# Only under the second name does Transformers ask for masks.
_INTERFACE, _SURVEY = "tensorglass_paged", "tensorglass_survey"
# These recompute their frequencies from the longest sequence in a batch.
_MOVING_ROPES = ("dynamic", "longrope")
# What a model may ask of its attention function, and ours does not do.
_REFUSED = {"softcap": "caps its scores", "s_aux": "has sinks", "position_bias": "adds a bias", "alibi": "adds a bias"}
_LAYER_TYPES = ("full_attention", "sliding_attention")
# The paged model and the original differ by rounding alone, which is far less than this relative error.
MAX_ERROR = 5e-4


@dataclass(frozen=True)
class Layer:
    """One call of attention. `shape` is the cache's heads, the keys' features and the values'."""

    module: nn.Module
    shape: tuple[int, int, int]
    window: int | None


def unsupported(model: Any, reason: str) -> CaptureError:
    return CaptureError(f"{type(model).__name__} can't be a LanguageModel, since {reason}.")


@contextlib.contextmanager
def _attending(model: Any, function: Callable[..., Any], name: str = _INTERFACE) -> Iterator[None]:
    before = model.config._attn_implementation
    transformers.AttentionInterface.register(name, function)
    model.config._attn_implementation = name
    try:
        yield
    finally:
        model.config._attn_implementation = before
        transformers.AttentionInterface.register(name, None)  # So that it does not keep the model alive.


def _mask(*, local_size: int | None = None, **_: Any) -> Tensor:
    """Stands for a causal mask. It says what window the model asked for, which its configuration may not."""
    vars(mask := torch.ones(1, 1, 2, 2, dtype=torch.bool).tril())["window"] = local_size
    return mask


def survey(model: Any) -> list[Layer]:
    """Runs the model to find its layers, and checks that it gives the same when attention is all that it remembers."""
    config, layers = model.config.get_text_config(), list[Layer]()
    if others := sorted(set(getattr(config, "layer_types", None) or ()) - set(_LAYER_TYPES)):
        raise unsupported(model, f"it has layers of the type {others[0]}")
    if ropes := [kind for x in model.modules() if (kind := getattr(x, "rope_type", None)) in _MOVING_ROPES]:
        raise unsupported(model, f"its rope scaling, '{ropes[0]}', changes with the length of the batch")

    def note(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any = None, **settings: Any) -> Any:
        reasons = [reason for name, reason in _REFUSED.items() if settings.get(name) is not None]
        reasons += ["is not causal"] * (False in (settings.get("is_causal"), getattr(module, "is_causal", True)))
        mask = settings.get("attention_mask", mask)
        reasons += ["has a mask of its own"] * (mask is not None and not hasattr(mask, "window"))
        if reasons:
            raise unsupported(model, f"its attention {reasons[0]}")
        layers.append(Layer(module, (k.shape[1], k.shape[3], v.shape[3]), getattr(mask, "window", None)))
        return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3]), None

    try:
        transformers.AttentionMaskInterface.register(_SURVEY, _mask)
        with _attending(model, note, _SURVEY):
            model(input_ids=torch.zeros(1, 2, dtype=torch.int64), use_cache=False)
        if not layers:
            raise unsupported(model, "it does not use Transformers' attention interface")
        if len({layer.shape for layer in layers}) > 1:
            raise unsupported(model, "its layers' keys and values have different shapes")
        _check_against_original(model, layers)
    except CaptureError:
        raise
    except Exception as error:  # Any model's code may fail in any way under an attention that it does not expect.
        raise unsupported(model, f"it fails with paged attention ({type(error).__name__}: {error})") from error
    return layers


def _check_against_original(model: Any, layers: list[Layer]) -> None:
    """Two sequences share a first step, and each gets its last token in a second."""
    vocabulary = model.get_input_embeddings().num_embeddings
    tokens = torch.randint(vocabulary, (2, 5), generator=torch.Generator().manual_seed(0))
    expected = model(input_ids=tokens, use_cache=False).logits[:, -1]
    step = PagedStep(model, layers, range(len(layers)))
    caches, table = step.empty_cache(2), torch.tensor([len(layers), 0])
    for span in torch.arange(4), torch.tensor([4]):
        starts = torch.arange(2).repeat_interleave(len(span))
        got, *caches = step(tokens[:, span].flatten(), span.repeat(2), starts, table, torch.arange(2), *caches)
    if not (got - expected).norm() <= MAX_ERROR * expected.norm():
        raise unsupported(model, "its logits change when attention is paged: its tokens meet in some other way too")


class PagedStep(nn.Module):
    """The `own` layers on a flat batch of tokens. It has the model's children, so that modules keep their paths.

    It gives the logits of the `wanted` rows, or the hidden states if later layers are another rank's, and then the
    updated caches. Likewise it starts from `hidden` if earlier layers are.
    """

    def __init__(self, model: Any, layers: list[Layer], own: range) -> None:
        super().__init__()
        self._modules.update(model._modules)
        vars(self).update(original=model, attention_layers=layers, own=own)
        # As data, the layer's number is no part of a kernel, so all layers share theirs.
        for number in range(len(own)):
            self.register_buffer(f"cache_layer_{number}", torch.tensor(number))

    original: Any
    attention_layers: list[Layer]
    own: range

    def empty_cache(self, pages: int) -> list[Tensor]:
        (heads, features, value_features), count = self.attention_layers[0].shape, pages * len(self.own)
        return [torch.zeros(count, heads, features, PAGE), torch.zeros(count, heads, PAGE, value_features)]

    def blocks(self) -> tuple[str, nn.ModuleList]:
        """The list of decoder layers, and its path."""
        for path, found in self.original.named_modules():
            if isinstance(found, nn.ModuleList) and len(found) == len(self.attention_layers):
                pairs = zip(found, self.attention_layers, strict=True)
                if all(layer.module in set(block.modules()) for block, layer in pairs):
                    return path, found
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
        pages, slots = table[starts + positions // PAGE], positions % PAGE
        calls, passed_on = iter(enumerate(self.attention_layers)), []

        def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, scaling: Any = None, **__: Any) -> Any:
            nonlocal keys, values
            (number, layer), (q, k, v) = next(calls), (x[0].transpose(0, 1) for x in (q, k, v))
            if number not in self.own:  # Nothing that is kept reads this.
                return q[None, ..., :1].expand(-1, -1, -1, v.shape[-1]).contiguous(), None
            offset = self.get_buffer(f"cache_layer_{number - self.own.start}")
            keys = torch.ops.aten.index_put(keys, [pages + offset, None, None, slots], k)
            values = torch.ops.aten.index_put(values, [pages + offset, None, slots], v)
            scale = q.shape[-1] ** -0.5 if scaling is None else scaling
            return paged_attention(q, keys, values, positions, starts, table, offset, scale, layer.window)[None], None

        def enter(block: Any, args: Any, kwargs: Any) -> Any:
            assert hidden is not None
            return ((hidden[None], *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden[None]})

        def leave(block: Any, args: Any, output: Any) -> None:
            passed_on.append(output[0] if isinstance(output, tuple) else output)

        forward = self.original.forward
        kept = {"logits_to_keep": wanted} if "logits_to_keep" in inspect.signature(forward).parameters else {}
        with _attending(self.original, attend), contextlib.ExitStack() as hooks:
            if self.own.start:
                hooks.enter_context(self.blocks()[1][self.own.start].register_forward_pre_hook(enter, with_kwargs=True))
            if self.own.stop < len(self.attention_layers):
                hooks.enter_context(self.blocks()[1][self.own.stop - 1].register_forward_hook(leave))
            logits = forward(input_ids=tokens[None], position_ids=positions[None], use_cache=False, **kept).logits[0]
        return passed_on[0][0] if passed_on else logits if kept else logits[wanted], keys, values
