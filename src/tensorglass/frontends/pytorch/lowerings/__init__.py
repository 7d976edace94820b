"""ATen's operators in terms of ours. What is not here goes through PyTorch's decompositions into what is."""

from tensorglass.frontends.pytorch.lowerings import (  # noqa: F401
    convolution,
    indexing,
    layers,
    norms,
    pointwise,
    pooling,
    recurrent,
    reductions,
    resizing,
    shapes,
    sorting,
)
from tensorglass.frontends.pytorch.lowerings.registry import LOWERINGS, Lowering

__all__ = ["LOWERINGS", "Lowering"]
