"""Lowers ONNX's DFT and STFT to matmuls by roots of unity, and builds its mel filter bank.

A signal is `[..., length, parts]`, where `parts` is 1 if it is real, and 2 for a real and an imaginary part.
"""

import math

from tensorglass.frontends.onnx.lowering import OnnxLowering, axis_in
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.onnx.tensors import our_dtype
from tensorglass.frontends.shared.matrices import multiply_matrices
from tensorglass.frontends.shared.windows import read_padded
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.sizes import Size, ceil_divide, minimum
from tensorglass.ir.types import DType

# The longest transform that is one matmul. Its matrix then takes at most 1 MiB, and stays in the L2 cache.
MAX_DIRECT_LENGTH = 256
# A whole transform up to this length costs little. It is summed in float64, where sums seldom cancel to zero.
MAX_FLOAT64_LENGTH = 32

Complex = tuple[Node, Node]


def _roots_of_unity(g: OnnxLowering, turns: Node, period: Size, dtype: DType) -> Complex:
    """Compute `exp(-2 pi i * turns / period)` for integer `turns`.

    The sine of half a turn is left as it is computed, near 1e-16. Exported vocoders take a phase as `atan(im / re)`,
    and the last bin of a silent frame would give 0 / 0.
    """
    whole = g.scalar(period, DType.I64)
    turns = g.apply(pw.REMAINDER, turns, whole)
    fraction = g.apply(pw.DIVIDE, g.cast(turns, DType.F64), g.cast(whole, DType.F64))
    angle = g.apply(pw.MULTIPLY, fraction, -2 * math.pi)
    sine = g.apply(pw.FUNCTIONS["sin"], angle)
    return g.cast(g.apply(pw.FUNCTIONS["cos"], angle), dtype), g.cast(sine, dtype)


def _root_matrix(g: OnnxLowering, rows: Size, columns: Size, period: Size, dtype: DType) -> Complex:
    """Build the matrix whose element `[j, k]` is `exp(-2 pi i * j * k / period)`."""
    shape = (rows, columns)
    return _roots_of_unity(g, g.apply(pw.MULTIPLY, g.positions(shape, 0), g.positions(shape, 1)), period, dtype)


def _parts(g: OnnxLowering, z: Node) -> Complex:
    shape = z.shape[:-1]
    real = g.view(z, shape, (*identity(shape), 0))
    return real, g.view(z, shape, (*identity(shape), 1)) if z.shape[-1] == 2 else g.full(shape, 0, z.dtype)


def _joined(g: OnnxLowering, real: Node, imaginary: Node) -> Node:
    return g.concat([g.reshape(part, (*part.shape, 1)) for part in (real, imaginary)], real.rank)


def _conjugate(g: OnnxLowering, z: Node) -> Node:
    real, imaginary = _parts(g, z)
    return _joined(g, real, g.apply(pw.NEGATE, imaginary))


def _times(g: OnnxLowering, z: Node, factor: Complex) -> Node:
    a, b = _parts(g, z)
    c, d = factor
    real = g.apply(pw.SUBTRACT, g.apply(pw.MULTIPLY, a, c), g.apply(pw.MULTIPLY, b, d))
    imaginary = g.apply(pw.ADD, g.apply(pw.MULTIPLY, a, d), g.apply(pw.MULTIPLY, b, c))
    return _joined(g, real, imaginary)


def _with_length(g: OnnxLowering, z: Node, length: Size) -> Node:
    """Cut the signal to `length`, or pad it with zeros."""
    shape = (*z.shape[:-2], length, z.shape[-1])
    return z if shape == z.shape else read_padded(g, z, shape, identity(shape), 0)


def _direct(g: OnnxLowering, z: Node, bins: Size) -> Node:
    """Transform by one real matmul, in which each complex factor is a block of two by two."""
    *batch, length, parts = z.shape
    cosine, sine = _root_matrix(g, length, bins, length, z.dtype)
    block_rows = [_joined(g, cosine, sine), _joined(g, g.apply(pw.NEGATE, sine), cosine)][: g.specialize(parts)]
    blocks = g.concat([g.reshape(row, (length, 1, 2 * bins)) for row in block_rows], 1)
    rows = g.reshape(z, (*batch, length * parts))
    spectrum = multiply_matrices(g, rows, g.reshape(blocks, (length * parts, 2 * bins)))
    return g.reshape(spectrum, (*batch, bins, 2))


def _cooley_tukey(g: OnnxLowering, z: Node, radix: int, rest: Size) -> Node:
    """Transform a signal of `radix * rest` samples: by columns, then by twiddle factors, and then by rows."""
    *batch, length, parts = z.shape
    columns = g.move_axis(g.reshape(z, (*batch, radix, rest, parts)), -3, -2)
    twiddled = _times(g, _direct(g, columns, radix), _root_matrix(g, rest, radix, length, z.dtype))
    rows = g.move_axis(twiddled, -3, -2)
    spectra = _factored(g, rows, rest) if isinstance(rest, int) else _direct(g, rows, rest)
    return g.reshape(g.move_axis(spectra, -3, -2), (*batch, length, 2))


def _bluestein(g: OnnxLowering, z: Node) -> Node:
    """Transform a signal of any length, as a circular convolution with a chirp at a length that has a factor."""
    length = z.shape[-2]
    rest = ceil_divide(2 * length, MAX_DIRECT_LENGTH)
    if isinstance(rest, int):
        rest = 1 << (rest - 1).bit_length()
    padded = MAX_DIRECT_LENGTH * rest

    def chirp(times: Node) -> Complex:
        return _roots_of_unity(g, g.apply(pw.MULTIPLY, times, times), 2 * length, z.dtype)

    def spectrum(signal: Node) -> Node:
        return _cooley_tukey(g, signal, MAX_DIRECT_LENGTH, rest)

    forwards = g.positions((padded,), 0)
    distance = g.apply(pw.MINIMUM, forwards, g.apply(pw.SUBTRACT, g.scalar(padded, DType.I64), forwards))
    response = spectrum(_conjugate(g, _joined(g, *chirp(distance))))
    weights = chirp(g.positions((length,), 0))
    filtered = _times(g, spectrum(_with_length(g, _times(g, z, weights), padded)), _parts(g, response))
    convolved = _conjugate(g, spectrum(_conjugate(g, filtered)))
    return g.apply(pw.DIVIDE, _times(g, _with_length(g, convolved, length), weights), g.scalar(padded, z.dtype))


def _transform(g: OnnxLowering, z: Node, bins: Size) -> Node:
    """Compute the first `bins` values of the discrete Fourier transform of `z`."""
    length = z.shape[-2]
    if isinstance(length, int) and length <= MAX_FLOAT64_LENGTH:
        return g.cast(_direct(g, g.cast(z, DType.F64), bins), z.dtype)
    return _factored(g, z, bins)


def _factored(g: OnnxLowering, z: Node, bins: Size) -> Node:
    """Transform `z` in its own type, by as many matmuls as its length needs."""
    length = z.shape[-2]
    if isinstance(length, int):
        if length <= MAX_DIRECT_LENGTH:
            return _direct(g, z, bins)
        factors = [n for n in range(2, MAX_DIRECT_LENGTH + 1) if length % n == 0]
        if factors:
            # The first stage of a real signal costs half as much for each element of its sums as the second.
            radix = min(factors, key=lambda n: n + 2 * length // n)
            return g.slice(_cooley_tukey(g, z, radix, length // radix), -2, 0, bins)
    return _with_length(g, _bluestein(g, z), bins)


def _inverse(g: OnnxLowering, z: Node) -> Node:
    length = z.shape[-2]
    return g.apply(pw.DIVIDE, _conjugate(g, _transform(g, _conjugate(g, z), length)), g.scalar(length, z.dtype))


def _both_sides(g: OnnxLowering, half: Node, length: Size) -> Node:
    """Complete the spectrum of a real signal of `length` from its first half, of which the rest is the conjugate."""
    half = _with_length(g, half, length // 2 + 1)
    shape = (*half.shape[:-2], length, half.shape[-1])
    *batch, position, part = identity(shape)
    mirrored = g.view(half, shape, (*batch, minimum(position, length - position), part))
    is_first_half = g.apply(pw.LESS_EQUAL, g.positions((length, 1), 0), g.scalar(length // 2, DType.I64))
    return g.apply(pw.Where(), is_first_half, mirrored, _conjugate(g, mirrored))


def _check_signal(g: OnnxLowering, z: Node, length: Size) -> Node:
    """Check that `z` is real or complex and that `length` is positive, and give `z` a static number of parts."""
    parts = g.specialize(z.shape[-1])
    if parts not in (1, 2):
        raise ValueError(f"its last axis should hold a real or a complex number, but has {parts} elements")
    g.require_valid(length - 1, "the transform's length is not positive")
    return g.conform(z, (parts,))


@lowers("DFT", widened=True)
def dft(
    g: OnnxLowering,
    x: Node,
    length: Node | None = None,
    axis: Node | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Node:
    """Transform along `axis`. If `onesided`, the signal is real, and its spectrum has only the first half."""
    if axis is None:
        axis = -2 if g.opset >= 20 else 1
    along = axis_in(g.integers(axis)[0] if isinstance(axis, Node) else axis, x.rank)
    if along == x.rank - 1:
        raise ValueError("its last axis holds the parts of a number, and can't be transformed")
    z = g.move_axis(x, along, -2)
    given = z.shape[-2]
    (count,) = g.sizes(length) if length else [2 * (given - 1) if inverse and onesided else given]
    z = _check_signal(g, z, count)
    if inverse and onesided:
        result = g.slice(_inverse(g, _both_sides(g, z, count)), -1, 0, 1)
    elif inverse:
        result = _inverse(g, _with_length(g, z, count))
    else:
        result = _transform(g, _with_length(g, z, count), count // 2 + 1 if onesided else count)
    return g.move_axis(result, -2, along)


@lowers("STFT", widened=True)
def stft(
    g: OnnxLowering, x: Node, step: Node, window: Node | None = None, length: Node | None = None, *, onesided: int = 1
) -> Node:
    """Transform each frame of `length` samples, times the window. The frames start `step` apart."""
    x = g.reshape(x, (*x.shape, 1)) if x.rank == 2 else x  # PyTorch's exporter leaves the parts' axis out.
    batch, samples, _ = x.shape
    (hop,) = g.integers(step)
    # A frame's length is specialized, since a symbolic one needs Bluestein's method, which is slower and less exact.
    (count,) = g.integers(length) if length else [window.shape[0] if window else samples]
    x = _check_signal(g, x, count)
    g.require_valid(hop - 1, "the step between frames is not positive")
    g.require_valid(samples - count, "the signal is shorter than a frame")
    shape = (batch, (samples - count) // hop + 1, count, x.shape[2])
    row, frame, sample, part = identity(shape)
    frames = g.view(x, shape, (row, frame * hop + sample, part))
    if window:
        frames = g.apply(pw.MULTIPLY, frames, g.reshape(window, (count, 1)))
    return _transform(g, frames, count // 2 + 1 if onesided else count)


@lowers("MelWeightMatrix")
def mel_weights(
    g: OnnxLowering, bands: Node, length: Node, rate: Node, low: Node, high: Node, *, output_datatype: int = 1
) -> Node:
    """Build a triangular filter for each band, as a column. Its corners are equally spaced in mels, at whole bins."""
    (count,) = g.sizes(bands)
    (samples,) = g.sizes(length)
    shape = (samples // 2 + 1, count)

    def number(x: Node) -> Node:
        return g.cast(g.reshape(x, ()), DType.F64)

    # A mel is proportional to log(1 + hertz / 700).
    first, last = (g.apply(pw.FUNCTIONS["log1p"], g.apply(pw.DIVIDE, number(x), 700)) for x in (low, high))
    spacing = g.apply(pw.DIVIDE, g.apply(pw.SUBTRACT, last, first), g.scalar(count + 2, DType.F64))
    bins_per_unit = g.apply(pw.DIVIDE, g.scalar(700 * (samples + 1), DType.F64), number(rate))

    def corner(offset: int) -> Node:
        steps = g.cast(g.apply(pw.ADD, g.positions((count,), 0), offset), DType.F64)
        mels = g.apply(pw.ADD, first, g.apply(pw.MULTIPLY, steps, spacing))
        return g.apply(pw.ROUNDINGS["floor"], g.apply(pw.MULTIPLY, g.apply(pw.FUNCTIONS["expm1"], mels), bins_per_unit))

    start, peak, end = map(corner, range(3))
    position = g.cast(g.positions(shape, 0), DType.F64)
    foot = g.apply(pw.Where(), g.apply(pw.LESS, position, peak), start, end)
    slope = g.apply(pw.DIVIDE, g.apply(pw.SUBTRACT, position, foot), g.apply(pw.SUBTRACT, peak, foot))
    side = g.apply(pw.Where(), g.apply(pw.EQUAL, foot, peak), 0, g.apply(pw.RELU, slope))
    return g.cast(g.apply(pw.Where(), g.apply(pw.EQUAL, position, peak), 1, side), our_dtype(output_datatype))
