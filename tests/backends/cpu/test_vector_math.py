"""Holds each elementary function to the error bound in docs/kernels.md, against a wider type."""

import functools
import itertools
import math
import re

import mpmath
import numpy as np
import pytest
import torch
from support.helpers import LONG, long_except

import tensorglass as tg
from tensorglass.backends.cpu.builder import Module
from tensorglass.backends.cpu.builder.machine import assembly
from tensorglass.backends.cpu.isa import AVX2, AVX512, ISAS, NEON, CpuTarget
from tensorglass.backends.cpu.kernels.frame import KernelFrame
from tensorglass.backends.cpu.kernels.pointwise import CpuMath
from tensorglass.ir.types import DType

# In ulp, for float32 and for float64.
BOUNDS = {
    **dict.fromkeys(("exp", "exp2", "log", "log1p", "sin", "cos", "acos", "sinh", "cosh", "hypot"), (2, 2)),
    **dict.fromkeys(("expm1", "log2", "log10", "asin", "atan", "atan2", "asinh", "acosh", "atanh"), (3, 3)),
    **dict.fromkeys(("fmod", "nextafter"), (0, 0)),
    "pow": (1, 2),
    "tanh": (2, 3),
    "tan": (4, 4),
    "erf": (8, 2),
    "erfc": (10, 10),
    "lgamma": (1, 10),
}
BINARY = ("pow", "atan2", "hypot", "fmod", "nextafter")
UNARY = tuple(name for name in BOUNDS if name not in BINARY)
# NumPy lacks these, and mpmath is slow, so in float64 they are checked at fewer points.
SPECIAL = {"erf": mpmath.erf, "erfc": mpmath.erfc, "lgamma": lambda x: mpmath.loggamma(x).real}
SAMPLES = 40_000 if LONG else 4_000
WIDER = {np.float32: np.float64, np.float64: np.longdouble}

each_type = pytest.mark.parametrize("dtype", WIDER)
# One ISA with a fused multiply-add and one without are enough for the quick tests.
most_isas = pytest.mark.parametrize("each_isa", long_except(list(ISAS), "avx2", "generic"), indirect=True)


def edges(dtype):
    info = np.finfo(dtype)
    limits = [info.max, info.smallest_normal, info.smallest_subnormal, info.smallest_subnormal * 5, 1 / info.eps]
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 8, 1 / info.eps + 1, np.inf, np.nan, *limits], dtype)
    return np.concatenate([magnitudes, -magnitudes])


@functools.cache
def arguments(dtype):
    """Floats of every size, and many more where the functions change their formulas or their results cancel."""
    rng = np.random.default_rng(0)
    count = SAMPLES * (4 if dtype is np.float32 else 1)
    info = np.finfo(dtype)
    overflow = math.log(info.max)
    signs = rng.choice([-1, 1], count)
    groups = [
        edges(dtype),
        np.frombuffer(rng.bytes(count * info.bits // 8), dtype),
        *(rng.uniform(-end, end, count) for end in (1, 2, 6, 30, 1.7 * overflow)),
        signs * 2 ** rng.uniform(-60, 60, count),
        signs * (1 + rng.normal(size=count) * 2 ** rng.uniform(-info.nmant, 0, count)),
        signs * (overflow + rng.uniform(-1, 1, count)),
        np.rint(2 ** rng.uniform(0, 44, count)) * np.pi / 2,
        # Of each type's floats, these two are the closest to a multiple of pi / 2.
        [16367173 * 2.0**72, 6381956970095103 * 2.0**797],
    ]
    with np.errstate(all="ignore"):
        return np.concatenate([np.asarray(group, dtype) for group in groups])


@functools.cache
def argument_pairs(dtype):
    rng = np.random.default_rng(1)
    x = arguments(dtype)
    with np.errstate(all="ignore"):
        # These exponents spread a power over the type's whole range.
        exponents = rng.uniform(-1.2, 1.2, len(x)) * np.finfo(dtype).maxexp / np.log2(abs(x))
        seconds = [rng.permutation(x), exponents, np.rint(exponents), x * rng.uniform(-2, 2, len(x))]
        corners = np.array(list(itertools.product(edges(dtype), repeat=2))).T
        return np.concatenate([corners[0], *[x] * 4]), np.concatenate([corners[1], *seconds], dtype=dtype)


@functools.cache
def truth(name, dtype):
    """Return the positions at which the function `name` is checked, and its values there in a wider type."""
    operands = argument_pairs(dtype) if name in BINARY else [arguments(dtype)]
    if name == "nextafter":
        return slice(None), np.nextafter(*operands)
    if name not in SPECIAL:
        return slice(None), getattr(np, name)(*(x.astype(WIDER[dtype]) for x in operands))
    (x,) = operands
    values = getattr(torch, name)(torch.from_numpy(x).double()).numpy().astype(WIDER[dtype])
    if dtype is np.float32:
        return slice(None), values
    positions = np.r_[: len(edges(dtype)), : len(x) : 40]
    with mpmath.workdps(25):
        for n in positions:
            if values[n] and np.isfinite(values[n]) and abs(x[n]) < 1e15:
                values[n] = np.longdouble(str(SPECIAL[name](mpmath.mpf(x[n]))))
    return positions, values[positions]


def compiled(names, *operands):
    tensors = tuple(map(torch.from_numpy, operands))
    engine = tg.compile(lambda *xs: [getattr(torch, name)(*xs) for name in names], tensors, strict=True)
    return dict(zip(names, (result.numpy() for result in engine(*tensors)), strict=True))


def worst_error(name, dtype, results):
    """Check the special values and the signs of a function's results, and return their largest error in ulp."""
    positions, want = truth(name, dtype)
    got = results[positions]
    rounded = want.astype(dtype)
    is_finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~is_finite], rounded[~is_finite], name)
    size = abs(rounded)
    if name == "lgamma":  # Near the zeros among the negative numbers, only the absolute error is small.
        is_negative = arguments(dtype)[positions] < 0
        size = np.where(is_negative, np.maximum(size, 4), size)
    np.testing.assert_array_equal(np.signbit(got[is_finite]), np.signbit(rounded[is_finite]), name)
    ulp = np.spacing(np.minimum(size, np.finfo(dtype).max / 2 * 1.5))
    return float((abs(got - want) / ulp)[is_finite].max())


@most_isas
@each_type
def test_error_bounds(each_isa, dtype):
    results = compiled(UNARY, arguments(dtype)) | compiled(BINARY, *argument_pairs(dtype))
    with np.errstate(all="ignore"):
        errors = {name: worst_error(name, dtype, results[name]) for name in BOUNDS}
    assert {name: error for name, error in errors.items() if not error <= BOUNDS[name][dtype is np.float64]} == {}


@most_isas
@each_type
def test_representable_results_are_exact(each_isa, dtype):
    info = np.finfo(dtype)
    cases = [(x, y) for x in range(-300, 300) for y in range(64) if abs(x**y) < 2 << info.nmant]
    cases = [(x, y, x**y) for x, y in cases] + [(x * x, 1.5, x**3) for x in range(200)]
    cases += [(2, n, 2.0**n) for n in range(info.minexp - info.nmant, info.maxexp)]
    x, y, powers = np.array(cases, dtype).T.copy()
    np.testing.assert_array_equal(compiled(["pow"], x, y)["pow"], powers)
    np.testing.assert_array_equal(compiled(["exp2"], y)["exp2"][x == 2], powers[x == 2])
    logarithms = compiled(["log2", "log10"], powers)
    np.testing.assert_array_equal(logarithms["log2"][x == 2], y[x == 2])
    np.testing.assert_array_equal(logarithms["log10"][x == 10], y[x == 10])


@pytest.mark.long
@each_type
def test_a_scalar_has_the_bits_of_a_lane(dtype):
    """A result depends neither on its neighbours, which may take a rare path, nor on being in a vector."""
    x, y = (torch.from_numpy(operand[::499].copy()) for operand in argument_pairs(dtype))

    def model(x, y):
        return [getattr(torch, name)(*[x, y][: 1 + (name in BINARY)]) for name in BOUNDS]

    together = torch.stack(tg.compile(model, (x, y), strict=True)(x, y), 1)
    engine = tg.compile(model, (x[0], y[0]), strict=True)
    alone = torch.stack([torch.stack(engine(*pair)) for pair in zip(x, y, strict=True)])
    torch.testing.assert_close(alone, together, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("isa", long_except([AVX512, AVX2, NEON], NEON), ids=lambda isa: isa.name)
@pytest.mark.parametrize("dtype", long_except([DType.F16, DType.F32, DType.F64], DType.F64), ids=str)
def test_no_function_calls_the_c_library(isa, dtype):
    module = Module(CpuTarget(isa, isa))
    with module.function("kernel", 4) as b:
        frame = KernelFrame(b, (dtype,))
        m = CpuMath(frame)
        (buffer,) = frame.buffers
        for n, name in enumerate((*BOUNDS, "floor")):
            operands = [m.convert(buffer.load(64 * n + 16 * k), dtype.arithmetic) for k in range(1 + (name in BINARY))]
            buffer.store(64 * n, m.convert(m.function(name, *operands), dtype))
    assert not re.findall(r"\b(?:callq?|bl)\s+\w+", assembly(module))


@pytest.mark.usefixtures("each_isa")
def test_sigmoid_is_accurate_until_it_is_subnormal():
    x = torch.cat([torch.linspace(-120, 120, 400_001), torch.tensor([-np.inf, np.inf, np.nan])])
    got = tg.compile(torch.sigmoid, (x,), strict=True)(x)
    torch.testing.assert_close(got.double(), x.double().sigmoid(), rtol=3e-7, atol=2.0**-127, equal_nan=True)
    assert got[-3:-1].tolist() == [0, 1]


@pytest.mark.usefixtures("each_isa")
def test_gelu_is_accurate_in_its_tail():
    x = torch.cat([torch.linspace(-8, 8, 400_001), torch.tensor([-1e30, 1e30, np.nan])])
    got = tg.compile(torch.nn.functional.gelu, (x,), strict=True)(x).double()
    truth = x * torch.special.erfc(-x.double() / 2**0.5) / 2
    assert got[-1].isnan() and got[-3] == 0
    assert ((got - truth).abs() <= 2e-7 * x.abs())[:-1].all()
    assert ((got - truth).abs() <= 1e-4 * truth.abs())[x >= -6].all()
