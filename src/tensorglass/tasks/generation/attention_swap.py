"""Replaces a Transformers model's attention function, and its masks, for the length of a `with` block."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import transformers

from tensorglass.tasks.generation.causal_lm import configuring

# The names under which our attention functions are registered. Only under the second does Transformers ask for masks.
_WITHOUT_MASKS = "tensorglass_paged"
_WITH_MASKS = "tensorglass_masked"


@contextlib.contextmanager
def replacing_attention(
    model: Any, function: Callable[..., Any], make_mask: Callable[..., Any] | None = None
) -> Iterator[None]:
    """Make `model` call `function` as its attention implementation. Its masks come from `make_mask`, or are None."""
    name = _WITHOUT_MASKS if make_mask is None else _WITH_MASKS
    transformers.AttentionInterface.register(name, function)
    if make_mask is not None:
        transformers.AttentionMaskInterface.register(name, make_mask)
    try:
        with named_attention(model, name):
            yield
    finally:
        transformers.AttentionInterface.register(name, None)  # So that it does not keep the model alive.


def eager_attention(model: Any) -> contextlib.AbstractContextManager[None]:
    """Make `model` use its own attention code. Transformers' fused one leaves out soft caps."""
    return named_attention(model, "eager")


def named_attention(model: Any, name: str) -> contextlib.AbstractContextManager[None]:
    """Make `model` use the attention that Transformers knows by this name."""
    # An encoder and a decoder may each have a copy of the configuration.
    found = (getattr(module, "config", None) for module in model.modules())
    configs = {id(x): x for x in found if isinstance(x, transformers.PreTrainedConfig)}.values()
    return configuring(list(configs), "_attn_implementation", name)
