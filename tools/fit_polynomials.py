"""Writes backends/cpu/kernels/vector_math/coefficients.py: the constants of the CPU's elementary functions.

Each polynomial or rational function is a near-minimax fit, by Lawson's reweighted least squares in mpmath.
"""

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mpmath import mp, mpf

mp.dps = 90  # The normal equations square a condition number that is already large.
OUTPUT = Path(__file__).parents[1] / "src/tensorglass/backends/cpu/kernels/vector_math/coefficients.py"
POINTS = 120
ITERATIONS = 8
TYPES = {"F32": np.float32, "F64": np.float64}
HEADER = '''"""The constants of the elementary functions. tools/fit_polynomials.py writes this file.

Coefficients start with the lowest power. A rational function is its numerator and then its denominator.
"""

from tensorglass.ir.types import DType

F32 = DType.F32
F64 = DType.F64

# fmt: off'''


class Fit(NamedTuple):
    """An approximation of `function` on `interval`, whose error is measured relative to `scale`, or else to itself.

    `terms` has the number of coefficients for each type, or a pair of those numbers for a rational function.
    An `even` function is fitted in the square of its argument.
    """

    name: str
    meaning: str
    function: Callable
    interval: tuple
    terms: dict
    scale: Callable | None = None
    even: bool = False


def odd_series(name, meaning, function, end, terms):
    """Describe the fit of P in `function(x) = x + x^3 P(x^2)`."""
    meaning = f"({meaning} - x) / x^3, in x^2"
    return Fit(name, meaning, lambda x: (function(x) - x) / x**3, (0, end), terms, lambda x: function(x) / x**3, True)


def exp2_series(name, meaning, terms):
    """Describe the fit of P in `2^x = 1 + x P(x)`."""
    return Fit(name, f"(2^x - 1) / x{meaning}", lambda x: (2**x - 1) / x, (-0.5, 0.5), terms, lambda x: 2**x / x)


def stirling_remainder(x):
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


# These reach a little past the reduced arguments, which rounding may push out of their ranges.
HALF_LN2 = 0.3466
QUARTER_PI = 0.7856
LOG_RATIO = 0.1716

FITS = (
    Fit(
        "EXP",
        "(exp(x) - 1 - x) / x^2",
        lambda x: (mp.expm1(x) - x) / x**2,
        (-HALF_LN2, HALF_LN2),
        {"F32": 5, "F64": 10},
        scale=lambda x: mp.expm1(x) / x**2,
    ),
    exp2_series("EXP2", "", {"F32": 6, "F64": 11}),
    exp2_series("SOFTMAX_EXP2", ", for attention", {"F32": 5}),
    exp2_series("POW_EXP2", ", for the pow of float32", {"F64": 7}),
    Fit(
        "LOG",
        "(2 atanh(x) - 2 x) / x^3, in x^2",
        lambda x: 2 * (mp.atanh(x) - x) / x**3,
        (0, LOG_RATIO),
        {"F32": 3, "F64": 7},
        scale=lambda x: 2 / x**2,
        even=True,
    ),
    Fit(
        "POW_LOG2",
        "2 atanh(x) / (x ln 2), in x^2, for the pow of float32",
        lambda x: 2 * mp.atanh(x) / (x * mp.ln2),
        (0, LOG_RATIO),
        {"F64": 5},
        even=True,
    ),
    Fit(
        "POW_LOG",
        "(2 atanh(x) - 2 x - 2 x^3 / 3) / x^5, in x^2",
        lambda x: 2 * (mp.atanh(x) - x - x**3 / 3) / x**5,
        (0, LOG_RATIO),
        {"F64": 8},
        scale=lambda x: 2 / x**4,
        even=True,
    ),
    odd_series("SIN", "sin(x)", mp.sin, QUARTER_PI, {"F32": 3, "F64": 6}),
    Fit(
        "COS",
        "(cos(x) - 1 + x^2 / 2) / x^4, in x^2",
        lambda x: (mp.cos(x) - 1 + x**2 / 2) / x**4,
        (0, QUARTER_PI),
        {"F32": 3, "F64": 6},
        scale=lambda x: mp.cos(x) / x**4,
        even=True,
    ),
    odd_series("SIN_PI", "sin(pi x) / pi", lambda x: mp.sinpi(x) / mp.pi, 0.5, {"F64": 8}),
    odd_series("ASIN", "asin(x)", mp.asin, 0.5, {"F32": 5, "F64": 12}),
    odd_series("ATAN", "atan(x)", mp.atan, 1, {"F32": 8, "F64": 20}),
    odd_series("SINH", "sinh(x)", mp.sinh, 1, {"F32": 3, "F64": 7}),
    odd_series("TANH", "tanh(x)", mp.tanh, 0.625, {"F32": 5}),
    Fit("ERF", "erf(x) / x, in x^2", lambda x: mp.erf(x) / x, (0, 3.92), {"F32": (6, 6)}, even=True),
    Fit(
        "ERF_EXPONENT",
        "-log(erfc(x)) / x - 1",
        lambda x: -mp.log(mp.erfc(x)) / x - 1,
        (0, 6),
        {"F64": 24},
        scale=lambda x: mp.erf(x) / (x * max(mp.erfc(x), 1e-15)),
    ),
    Fit("ERFCX", "exp(x^2) erfc(x)", lambda x: mp.exp(x**2) * mp.erfc(x), (0, 10.1), {"F32": (5, 6)}),
    Fit("ERFCX", "exp(x^2) erfc(x)", lambda x: mp.exp(x**2) * mp.erfc(x), (0, 27.3), {"F64": (10, 11)}),
    Fit(
        "NORMAL_TAIL",
        "log2 of the normal distribution's tail",
        lambda x: mp.log(mp.ncdf(-x), 2),
        (0, 6),
        {"F32": 9},
        # The tail is held to an absolute error where it is large, and to a relative one where it is small.
        scale=lambda x: 1 / max(mp.ncdf(-x), 2e-3),
    ),
    Fit(
        "LGAMMA",
        "lgamma(x) / ((x - 1) (x - 2))",
        lambda x: mp.loggamma(x) / ((x - 1) * (x - 2)),
        (0.5, 8),
        {"F64": (12, 12)},
    ),
    Fit(
        "STIRLING",
        "What Stirling's formula lacks of lgamma(1 / x), divided by x, in x^2",
        lambda x: stirling_remainder(1 / x) / x,
        (0, 1 / 8),
        {"F64": 6},
        scale=lambda x: mp.loggamma(1 / x) / x,
        even=True,
    ),
)


def solve(fit, numerator_terms, denominator_terms=1):
    """Return the coefficients of P and Q, where Q(0) = 1, and the largest error of P / Q."""
    low, high = map(mpf, fit.interval)
    arguments = [low + (high - low) * mp.sinpi((n + mpf(0.5)) / (2 * POINTS)) ** 2 for n in range(POINTS)]
    xs = [x**2 if fit.even else x for x in arguments]
    ys = [fit.function(x) for x in arguments]
    scales = [fit.scale(x) for x in arguments] if fit.scale else ys
    columns = [[x**n for x in xs] for n in range(numerator_terms)]
    columns += [[-y * x**n for x, y in zip(xs, ys, strict=True)] for n in range(1, denominator_terms)]
    weights = [mpf(1)] * POINTS
    denominators = [mpf(1)] * POINTS
    attempts = []
    for _ in range(ITERATIONS):
        factors = [w / (scale * d) ** 2 for w, scale, d in zip(weights, scales, denominators, strict=True)]
        solution = least_squares(columns, ys, factors)
        p = solution[:numerator_terms]
        q = [mpf(1), *solution[numerator_terms:]]
        denominators = [mp.polyval(q[::-1], x) for x in xs]
        values = [mp.polyval(p[::-1], x) / d for x, d in zip(xs, denominators, strict=True)]
        errors = [abs((value - y) / scale) for value, y, scale in zip(values, ys, scales, strict=True)]
        weights = [w * error / max(errors) for w, error in zip(weights, errors, strict=True)]
        attempts.append((p, q, max(errors)))
    return min(attempts, key=lambda attempt: attempt[2])


def least_squares(columns, target, weights):
    weighted = [[w * x for w, x in zip(weights, column, strict=True)] for column in columns]
    normal = mp.matrix([[mp.fdot(row, column) for column in columns] for row in weighted])
    return list(mp.lu_solve(normal, [mp.fdot(row, target) for row in weighted]))


def parts(value, kind, count):
    """Split `value` into `count` floats, each of which is what the earlier ones lack."""
    found = []
    for _ in range(count):
        found.append(float(TYPES[kind](float(value - mp.fsum(found)))))
    return found


def short_and_rest(value, kind):
    """Split `value` into a float whose product with any exponent is exact, and the positive rest (Cody and Waite)."""
    info = np.finfo(TYPES[kind])
    unit = mpf(2) ** (info.nexp - info.nmant - 1)
    high = mp.floor(value / unit) * unit
    return [high, value - high]


def turn_digits(count):
    """List the first digits of 1 / (2 pi), in base 2^24."""
    with mp.workprec(24 * count + 64):
        digits = int(mp.floor(mp.ldexp(1 / (2 * mp.pi), 24 * count)))
    return [digits >> 24 * n & 0xFFFFFF for n in reversed(range(count))]


def wrapped(words, opening, closing):
    text = f"({', '.join(map(str, words))}){closing}"
    return textwrap.wrap(text, 120, initial_indent=opening, subsequent_indent=" " * (len(opening) + 1))


def entry(kind, numbers, denominator=()):
    """Write the lines of one type's entry in a table."""
    words, more = ([TYPES[kind](float(x)) for x in xs] for xs in (numbers, denominator))
    if len(more) <= 1:
        return wrapped(words, f"    {kind}: ", ",")
    return wrapped(words, f"    {kind}: (", ",") + wrapped(more, " " * 10, "),")


def main():
    tables = {}
    for name, meaning, split in (
        ("LN2", "ln 2: a part that any exponent multiplies exactly, and the rest", lambda k: short_and_rest(mp.ln2, k)),
        ("LOG10_2", "log10(2), likewise", lambda k: short_and_rest(mp.log10(2), k)),
        ("LOG2_E", "log2(e), and what rounding it loses", lambda k: parts(1 / mp.ln2, k, 2)),
        ("LOG10_E", "log10(e), likewise", lambda k: parts(1 / mp.ln10, k, 2)),
        ("HALF_PI", "pi / 2, likewise", lambda k: parts(mp.pi / 2, k, 3)),
    ):
        tables[name, meaning] = [line for kind in TYPES for line in entry(kind, split(kind))]
    for fit in FITS:
        for kind, terms in fit.terms.items():
            p, q, error = solve(fit, *np.atleast_1d(terms).tolist())
            print(f"{fit.name:14} {kind}: error {float(error):.1e}")
            tables.setdefault((fit.name, fit.meaning), []).extend(entry(kind, p, q))
    lines = [HEADER]
    for (name, meaning), entries in tables.items():
        lines += [f"# {meaning}.", f"{name} = {{", *entries, "}"]
    lines += ["# The digits of 1 / (2 pi), in base 2^24.", *wrapped(turn_digits(52), "TURN_DIGITS = ", "")]
    OUTPUT.write_text("\n".join([*lines, "# fmt: on", ""]))


if __name__ == "__main__":
    main()
