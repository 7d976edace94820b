"""Lowers the forms that operators had in opsets 7 to 10, and the experimental operators of that time.

Most took as attributes what are inputs today, so each of these builds the constants and calls today's lowering.
"""

from collections.abc import Sequence
from typing import Any

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.frontends.onnx.operators import indexing, norms, pointwise, resizing
from tensorglass.frontends.onnx.registry import LOWERINGS, lowers
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.sizes import product
from tensorglass.ir.types import DType


@lowers("Slice", before=10)
def slice_by_attributes(
    g: OnnxLowering, x: Node, *, starts: list[int], ends: list[int], axes: list[int] | None = None
) -> Any:
    return LOWERINGS["Slice"](g, x, *(g.size_vector(numbers) for numbers in (starts, ends, axes) if numbers))


@lowers("DynamicSlice")
def dynamic_slice(g: OnnxLowering, x: Node, starts: Node, ends: Node, axes: Node | None = None) -> Any:
    return LOWERINGS["Slice"](g, x, starts, ends, axes)


@lowers("Pad", before=11)
def pad_by_attributes(g: OnnxLowering, x: Node, *, pads: list[int], mode: str = "constant", value: float = 0) -> Any:
    return LOWERINGS["Pad"](g, x, g.size_vector(pads), g.full((), value, x.dtype), mode=mode)


@lowers("Clip", widened=True, before=11)
def clip_by_attributes(g: OnnxLowering, x: Node, *, min: float | None = None, max: float | None = None) -> Node:
    return pointwise.clip(g, x, *(None if bound is None else g.full((), bound, x.dtype) for bound in (min, max)))


@lowers("TopK", before=10)
def top_k_by_attribute(g: OnnxLowering, x: Node, *, k: int, axis: int = -1) -> list[Node]:
    return indexing.top_k(g, x, g.size_vector([k]), axis=axis)


@lowers("Dropout", before=10)
def dropout_with_a_float_mask(g: OnnxLowering, x: Node, *, ratio: float = 0.5) -> list[Node]:
    return [x, g.full(x.shape, 1, x.dtype)]


lowers("Scatter", widened=True)(indexing.scatter_elements)


@lowers("BatchNormalization", widened=True, before=9)
def batch_norm_by_position(g: OnnxLowering, x: Node, *parameters: Node, spatial: int = 1, **settings: Any) -> Any:
    """Lower a batch norm that, unless it is `spatial`, has parameters for each position of each channel."""
    if spatial:
        return norms.batch_norm(g, x, *parameters, **settings)
    features = product(x.shape[1:])
    vectors = (g.reshape(values, (features,)) for values in parameters)
    return g.reshape(norms.batch_norm(g, g.reshape(x, (x.shape[0], features)), *vectors, **settings)[0], x.shape)


@lowers("Upsample", widened=True)
def upsample(g: OnnxLowering, x: Node, scales: Node | Sequence[float], *, mode: str = "nearest") -> Node:
    return _resize_from_the_corner(g, x, scales, mode, "floor")


@lowers("Resize", widened=True, before=11)
def resize_by_scales(g: OnnxLowering, x: Node, scales: Node, *, mode: str = "nearest") -> Node:
    """Lower the first Resize. As in ONNX Runtime, the nearest pixel is rounded up along an axis that shrinks."""
    if mode != "nearest":
        return upsample(g, x, scales, mode=mode)
    shrunk = _resize_from_the_corner(g, x, g.apply(pw.MINIMUM, scales, 1), mode, "ceil")
    return upsample(g, shrunk, g.apply(pw.MAXIMUM, scales, 1))


def _resize_from_the_corner(g: OnnxLowering, x: Node, scales: Node | Sequence[float], mode: str, rounding: str) -> Node:
    factors = scales if isinstance(scales, Node) else g.constant_from(scales, DType.F32)
    return resizing.resize(
        g, x, None, factors, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode=rounding
    )


@lowers("Affine", widened=True)
def affine(g: OnnxLowering, x: Node, *, alpha: float = 1, beta: float = 0) -> Node:
    return g.apply(pw.ADD, g.apply(pw.MULTIPLY, x, alpha), beta)


@lowers("Scale", widened=True)
def scaled(g: OnnxLowering, x: Node, *, scale: float = 1) -> Node:
    return g.apply(pw.MULTIPLY, x, scale)


@lowers("ImageScaler", widened=True)
def scale_image(g: OnnxLowering, x: Node, *, bias: Sequence[float] = (0,), scale: float = 1) -> Node:
    return g.apply(pw.ADD, scaled(g, x, scale=scale), g.reshape(g.constant_from(bias, x.dtype), (len(bias), 1, 1)))


@lowers("Crop")
def crop(g: OnnxLowering, x: Node, *, border: list[int], scale: list[int] | None = None) -> Node:
    """Cut the `border` off an image. With `scale`, that is the height and the width that are left."""
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return g.slice(g.slice(x, 2, top, height), 3, left, width)


@lowers("ScaledTanh", widened=True)
def scaled_tanh(g: OnnxLowering, x: Node, *, alpha: float, beta: float) -> Node:
    return g.apply(pw.MULTIPLY, g.apply(pw.FUNCTIONS["tanh"], g.apply(pw.MULTIPLY, x, beta)), alpha)


@lowers("ParametricSoftplus", widened=True)
def parametric_softplus(g: OnnxLowering, x: Node, *, alpha: float, beta: float) -> Node:
    return g.apply(pw.MULTIPLY, pointwise.softplus(g, g.apply(pw.MULTIPLY, x, beta)), alpha)
