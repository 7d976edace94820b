"""Lets multi-head latent attention cache its latents, and not the keys and values of each head that they expand to.

A head's key is `[K @ latent, rotated]` and its value is `V @ latent`. With `K` absorbed into the query and `V` applied
to the result, all heads attend to one key, `[latent, rotated]`, and to one value, the latent.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tensorglass.tasks.generation.causal_lm import overriding


def latent_kv_shape(module: Any, expanded: tuple[int, int, int]) -> tuple[int, int, int] | None:
    """Give the shape of an attention module's latent cache, or None if it has none that is smaller than `expanded`.

    An expansion that is more than a matrix, as under an adapter, can't be absorbed.
    """
    expansion = getattr(module, "kv_b_proj", None)
    if not hasattr(module, "expand_kv") or type(expansion) is not nn.Linear or expansion.bias is not None:
        return None
    heads, key_features, value_features = expanded
    rank = expansion.in_features
    rotated_features = key_features + value_features - expansion.out_features // heads
    is_smaller = 2 * rank + rotated_features < heads * (key_features + value_features)
    return (1, rank + rotated_features, rank) if is_smaller else None


@contextlib.contextmanager
def keeping_latents(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Make these attention modules pass their latents to the attention function, as its keys and values."""

    def keep(latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([latent, rotated], -1), latent

    with contextlib.ExitStack() as changes:
        for module in modules:
            changes.enter_context(overriding(module, "expand_kv", keep))
        yield


def attend_to_latents(module: Any, q: Tensor, key_features: int, attend: Callable[[Tensor], Tensor]) -> Tensor:
    """Compute the attention of `q[token, head, feature]`, given a function that attends to the cached latents."""
    rank = module.kv_b_proj.in_features
    unrotated_features = q.shape[2] - (key_features - rank)
    by_head = module.kv_b_proj.weight.view(q.shape[1], -1, rank)
    absorbed = q[..., :unrotated_features].transpose(0, 1) @ by_head[:, :unrotated_features]
    latents = attend(torch.cat([absorbed.transpose(0, 1), q[..., unrotated_features:]], -1))
    values: Tensor = latents.transpose(0, 1) @ by_head[:, unrotated_features:].mT
    return values.transpose(0, 1)
