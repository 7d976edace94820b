"""Reads the activations that recurrent and fused operators name in their attributes."""

import math
from collections.abc import Iterable, Sequence

from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir.activations import Activation

# The parameters that each takes, with the defaults of the operator that has its name.
_DEFAULTS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("relu", "tanh", "sigmoid", "softsign", "softplus", "hardswish"), ()),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "elu": (1.0,),
    "selu": (1.6732632423543772, 1.0507009873554805),
    "affine": (1.0, 0.0),
    "clip": (-math.inf, math.inf),
    "hardsigmoid": (0.2, 0.5),
    "scaledtanh": (1.0, 1.0),
    "parametricsoftplus": (1.0, 1.0),
}


def read_activations(names: Iterable[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Describe each of `names`. Those that have an alpha or a beta take the next one, or else its default."""
    remaining = (iter(alphas), iter(betas))
    activations = []
    for name in names:
        if name.lower() not in _DEFAULTS:
            raise Unsupported(f"there is no kernel for the activation '{name}'")
        parameters = [next(given, default) for given, default in zip(remaining, _DEFAULTS[name.lower()], strict=False)]
        activations.append(Activation(name.lower(), *parameters))
    return activations
