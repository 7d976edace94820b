"""ATen's operators in terms of ours. What is not here goes through PyTorch's decompositions into what is."""

from tensorglass.frontends.pytorch.lowerings import indexing, layers, pointwise, reductions, shapes  # noqa: F401
from tensorglass.frontends.pytorch.lowerings.registry import LOWERINGS, Lowering

__all__ = ["LOWERINGS", "Lowering"]
