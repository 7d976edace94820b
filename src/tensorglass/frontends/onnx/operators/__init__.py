"""Lowers ONNX's operators to our IR. An operator with no lowering here is expanded to its schema's function body."""

from tensorglass.frontends.onnx.operators import (  # noqa: F401
    attention,
    determinant,
    fourier,
    fused,
    grouped_attention,
    indexing,
    legacy,
    matrices,
    norms,
    pointwise,
    quantization,
    random,
    recurrent,
    reductions,
    resizing,
    rotary,
    sampling,
    shapes,
    windows,
)
