"""Prints the coefficients in backends/cpu/kernels/vector_math.py, lowest power first.

Each is a near-minimax fit of the relative error, by Lawson's reweighted least squares.
"""

import math

import numpy as np


def fit(x, y, degree, denominator_degree=0, scale=None):
    """Return P and Q, with Q(0) = 1, such that P(x) / Q(x) is close to y. Errors are relative to `scale`, or y."""
    scale = y if scale is None else scale
    weights, denominator = np.ones_like(x), np.ones_like(x)
    top, bottom = np.vander(x, degree + 1, True), np.vander(x, denominator_degree + 1, True)[:, 1:]
    for _ in range(300):
        rows = np.sqrt(weights) / np.abs(scale * denominator)
        system = np.hstack([top, -y[:, None] * bottom]) * rows[:, None]
        norms = np.linalg.norm(system, axis=0)
        solution = np.linalg.lstsq(system / norms, y * rows, rcond=None)[0] / norms
        p, q = solution[: degree + 1], solution[degree + 1 :]
        denominator = 1 + bottom @ q
        error = np.abs((top @ p / denominator - y) / scale)
        weights = weights * error / (weights * error).sum() + 1e-30
    return p, [1.0, *q], error.max()


def show(name, p, q, error):
    print(name, f"(relative error {error:.1e})")
    for coefficients in (p, q)[: 1 + (len(q) > 1)]:
        print("   ", ", ".join(str(np.float32(c)) for c in coefficients))


def points(low, high):
    return (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(4000) + 0.5) / 4000)


if __name__ == "__main__":
    r = points(-math.log(2) / 2, math.log(2) / 2)
    show("(exp(r) - 1 - r) / r^2", *fit(r, (np.expm1(r) - r) / r**2, 4))
    x = points(1e-2, 0.625)
    show("(tanh(x) - x) / x^3, in x^2", *fit(x**2, (np.tanh(x) - x) / x**3, 4))
    s = points(1e-2, 3 - 2 * math.sqrt(2))
    show("(2 atanh(s) - 2 s) / s^3, in s^2", *fit(s**2, 2 * (np.arctanh(s) - s) / s**3, 2))
    x = points(1e-2, math.pi / 4)
    show("(sin(x) - x) / x^3, in x^2", *fit(x**2, (np.sin(x) - x) / x**3, 2))
    show("(cos(x) - 1 + x^2 / 2) / x^4, in x^2", *fit(x**2, (np.cos(x) - 1 + x**2 / 2) / x**4, 2))
    x = points(1e-4, 3.92)
    show("erf(x) / x, in x^2", *fit(x**2, np.vectorize(math.erf)(x) / x, 5, 5))
    r = points(-0.5, 0.5)
    show("(2^r - 1) / r", *fit(r, np.expm1(r * math.log(2)) / r, 5))
    show("The same, for attention", *fit(r, np.expm1(r * math.log(2)) / r, 4, scale=np.exp2(r) / np.abs(r)))
    x = points(0, 6)
    tail = np.vectorize(math.erfc)(x / math.sqrt(2)) / 2
    # The tail is held to an absolute error where it is large, and to a relative one where it is small.
    show("log2 of the normal tail", *fit(x, np.log2(tail), 8, scale=1 / np.maximum(tail, 2e-3)))
