"""ONNX's operators in terms of ours. What is not here goes through the function body in its schema."""

from tensorglass.frontends.onnx.operators import (  # noqa: F401
    indexing,
    matrices,
    norms,
    pointwise,
    quantization,
    recurrent,
    reductions,
    resizing,
    shapes,
    windows,
)
