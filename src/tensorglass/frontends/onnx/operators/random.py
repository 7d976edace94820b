"""Lowers ONNX's random operators to a counter-based generator, whose numbers don't depend on the thread count.

Each element is a hash of its position, of its node, of the seed and of the number of the call.
"""

import math
import struct
from collections.abc import Sequence

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.onnx.tensors import our_dtype
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Shape, flatten, identity
from tensorglass.ir.operators import Iota, Scan, State
from tensorglass.ir.types import DType, TensorType
from tensorglass.program.randomness import GENERATOR_STATE, GeneratorField


def _key(g: OnnxLowering, seed: float | None) -> Node:
    """Derive the key of one node in one call and iteration. A node's own `seed` takes the place of the engine's."""
    if g.generator is None:
        g.generator = g.add(State(GENERATOR_STATE, TensorType((len(GeneratorField),), DType.I64)))
    if seed is None:
        g.random_streams += 1
        key = g.apply(pw.SPLITMIX, g.view(g.generator, (), (int(GeneratorField.SEED),)), g.random_streams)
    else:
        key = g.full((), struct.unpack("q", struct.pack("d", seed))[0], DType.I64)
    for _, iteration in g.loops:
        key = g.apply(pw.SPLITMIX, key, g.scalar(iteration, DType.I64))
    return g.apply(pw.SPLITMIX, key, g.view(g.generator, (), (int(GeneratorField.CALLS),)))


def _uniform(g: OnnxLowering, key: Node, shape: Shape, dtype: DType) -> Node:
    """Draw from [0, 1) in the arithmetic type of `dtype`, with no more bits than `dtype` holds, so none rounds to 1."""
    if not dtype.is_float:
        raise TypeError(f"it draws floats, and not {dtype}")
    precision = {DType.BF16: 8, DType.F16: 11, DType.F32: 24, DType.F64: 53}[dtype]
    bits = g.apply(pw.SPLITMIX, key, g.add(Iota(flatten(identity(shape), shape), shape)))
    whole = g.cast(g.apply(pw.AND, bits, 2**precision - 1), DType.I64 if dtype is DType.F64 else DType.I32)
    return g.apply(pw.MULTIPLY, g.cast(whole, dtype.arithmetic), 2.0**-precision)


def _checked_shape(shape: Sequence[int]) -> Shape:
    if min(shape, default=0) < 0:
        raise ValueError("a size is negative")
    return tuple(shape)


def _draw_uniform(
    g: OnnxLowering, shape: Shape, dtype: DType, low: float, high: float, seed: float | None = None
) -> Node:
    fractions = _uniform(g, _key(g, seed), shape, dtype)
    return g.cast(g.apply(pw.ADD, g.apply(pw.MULTIPLY, fractions, high - low), low), dtype)


def _draw_normal(g: OnnxLowering, shape: Shape, dtype: DType, mean: float, scale: float, seed: float | None) -> Node:
    """Draw from a normal distribution by the Box-Muller transform."""
    key = _key(g, seed)
    first, second = (_uniform(g, g.apply(pw.SPLITMIX, key, n), shape, dtype.arithmetic) for n in range(2))
    radius = g.apply(pw.SQRT, g.apply(pw.MULTIPLY, g.apply(pw.LOG, g.apply(pw.SUBTRACT, 1, first)), -2))
    cosine = g.apply(pw.FUNCTIONS["cos"], g.apply(pw.MULTIPLY, second, 2 * math.pi))
    standard = g.apply(pw.MULTIPLY, radius, cosine)
    return g.cast(g.apply(pw.ADD, g.apply(pw.MULTIPLY, standard, scale), mean), dtype)


@lowers("RandomUniform")
def random_uniform(
    g: OnnxLowering, *, shape: list[int], dtype: int = 1, low: float = 0, high: float = 1, seed: float | None = None
) -> Node:
    return _draw_uniform(g, _checked_shape(shape), our_dtype(dtype), low, high, seed)


@lowers("RandomUniformLike")
def random_uniform_like(
    g: OnnxLowering, x: Node, *, dtype: int = 0, low: float = 0, high: float = 1, seed: float | None = None
) -> Node:
    return _draw_uniform(g, x.shape, our_dtype(dtype) if dtype else x.dtype, low, high, seed)


@lowers("RandomNormal")
def random_normal(
    g: OnnxLowering, *, shape: list[int], dtype: int = 1, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Node:
    return _draw_normal(g, _checked_shape(shape), our_dtype(dtype), mean, scale, seed)


@lowers("RandomNormalLike")
def random_normal_like(
    g: OnnxLowering, x: Node, *, dtype: int = 0, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Node:
    return _draw_normal(g, x.shape, our_dtype(dtype) if dtype else x.dtype, mean, scale, seed)


@lowers("Bernoulli")
def bernoulli(g: OnnxLowering, chances: Node, *, dtype: int = 0, seed: float | None = None) -> Node:
    """Draw 1 with each of the probabilities, and otherwise 0. The schema's own body has the two the other way round."""
    wide = g.cast(chances, chances.dtype.arithmetic)
    hits = g.apply(pw.LESS, _uniform(g, _key(g, seed), wide.shape, wide.dtype), wide)
    return g.cast(hits, our_dtype(dtype) if dtype else chances.dtype)


@lowers("Multinomial")
def multinomial(
    g: OnnxLowering, logits: Node, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Node:
    """Draw classes for each row of log-probabilities, by counting the cumulative weights below a uniform number."""
    batch, classes = logits.shape
    g.require_valid(classes - 1, "there are no classes")
    g.require_valid(sample_size, "sample_size is negative")
    wide = g.cast(logits, DType.F64)
    weights = g.apply(pw.EXP, g.apply(pw.SUBTRACT, wide, g.reduce("max", wide, [1])))
    cumulative = g.reshape(g.add(Scan("sum"), weights), (batch, 1, classes))
    total = g.slice(cumulative, 2, classes - 1, 1)
    targets = g.apply(pw.MULTIPLY, _uniform(g, _key(g, seed), (batch, sample_size, 1), DType.F64), total)
    passed = g.cast(g.apply(pw.LESS_EQUAL, cumulative, targets), DType.I32)
    return g.cast(g.reshape(g.reduce("sum", passed, [2]), (batch, sample_size)), our_dtype(dtype))
