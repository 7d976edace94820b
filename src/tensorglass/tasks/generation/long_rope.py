"""Makes RoPE scaling that depends on a sequence's length go by each token's own sequence, and not by the batch.

Transformers picks the frequencies from the largest position in a call. `longrope` has two sets, of which each token
here gets one. `dynamic` changes them only beyond the model's context length, so here they never change.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tensorglass.tasks.generation.causal_lm import cache_keyword, overriding, unsupported


@dataclass(frozen=True)
class LongRopes:
    """A model's rotary embeddings with `longrope`. `scheduler.LongRope` describes the first two fields."""

    threshold: int
    recomputes: bool
    frequencies: dict[nn.Module, Tensor]  # For each rotary embedding, its frequencies for long sequences.


def find_long_ropes(model: Any) -> LongRopes | None:
    """Find the rotary embeddings of `model` that have `longrope`, if any do."""
    frequencies = {}
    for module in model.modules():
        rope_type = getattr(module, "rope_type", None)
        if isinstance(rope_type, dict) and {"longrope", "dynamic"} & set(rope_type.values()):
            raise unsupported(model, "only some types of its layers have rope scaling that changes with the length")
        if rope_type == "longrope":
            threshold = module.config.rope_parameters["original_max_position_embeddings"]
            frequencies[module], _ = transformers.ROPE_INIT_FUNCTIONS["longrope"](module.config, seq_len=threshold + 1)
    return LongRopes(threshold, _drops_cache_at(model, threshold), frequencies) if frequencies else None


def _drops_cache_at(model: Any, length: int) -> bool:
    """Tell whether Transformers' `generate` computes a sequence again when that grows beyond `length` tokens."""
    cache = transformers.DynamicCache()
    cache.update(torch.zeros(1, 1, length, 1), torch.zeros(1, 1, length, 1), 0)
    keyword = cache_keyword(model)
    inputs = model.prepare_inputs_for_generation(torch.zeros(1, length + 1, dtype=torch.int64), **{keyword: cache})
    return inputs.get(keyword) is None


class _LastPosition(TorchFunctionMode):
    """A mode in which the largest of some positions is a given number, so that code which branches on it is traced."""

    def __init__(self, position: int) -> None:
        super().__init__()
        self._position = position

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.max, Tensor.max) and len(args) == 1 and not kwargs:
            return self._position
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def _with_frequencies(module: Any, frequencies: Tensor) -> Iterator[None]:
    """Give a rotary embedding these frequencies, and keep Transformers from changing them."""
    rope_type = module.rope_type
    before = module.inv_freq
    module.rope_type = "default"
    module._buffers["inv_freq"] = frequencies
    try:
        yield
    finally:
        module.rope_type = rope_type
        module._buffers["inv_freq"] = before


def _choosing_by_token(module: Any, long_ropes: LongRopes, is_long: Tensor) -> contextlib.AbstractContextManager[None]:
    """Make a rotary embedding run with both sets of frequencies, and pick each token's cosines and sines."""
    own_forward = module.forward

    def forward(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        with _LastPosition(0):
            short = own_forward(*args, **kwargs)
        with _with_frequencies(module, long_ropes.frequencies[module]), _LastPosition(long_ropes.threshold):
            long = own_forward(*args, **kwargs)
        return tuple(torch.where(is_long, x, y) for x, y in zip(long, short, strict=True))

    return overriding(module, "forward", forward)


@contextlib.contextmanager
def rope_by_token(model: Any, long_ropes: LongRopes | None, is_long: Tensor | None) -> Iterator[None]:
    """Give the tokens for which `is_long[batch, position, 1]` holds the long frequencies, and all others the short."""
    with contextlib.ExitStack() as changes:
        for module in model.modules():
            if getattr(module, "rope_type", None) in ("longrope", "dynamic"):
                changes.enter_context(_with_frequencies(module, module.original_inv_freq))
            if long_ropes and is_long is not None and module in long_ropes.frequencies:
                changes.enter_context(_choosing_by_token(module, long_ropes, is_long))
        yield
