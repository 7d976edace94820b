"""Triton functions that generated kernels call. A kernel's module includes only the ones that it uses."""

from tensorglass.ir.operators import ScanKind

DOT_BFLOAT16 = "_dot_bfloat16"
# The combining function of each reduction, for `tl.reduce` and `tl.associative_scan`.
COMBINE_FUNCTIONS: dict[ScanKind, str] = {
    "sum": "_sum",
    "prod": "_prod",
    "max": "_max",
    "min": "_min",
    "logsumexp": "_logaddexp",
}

# The parameters and the returned expression of each helper, by name.
_DEFINITIONS = {
    "_sum": ("x, y", "x + y"),
    "_prod": ("x, y", "x * y"),
    "_max": ("x, y", "tl.where((x < y) | (y != y), y, x)"),
    "_min": ("x, y", "tl.where((x > y) | (y != y), y, x)"),
    "_logaddexp": ("x, y", "tl.where(x < y, y, x) + tl.log(1 + tl.exp(-tl.where(x == y, 0, tl.abs(x - y))))"),
    DOT_BFLOAT16: ("a, b, c", "tl.dot(a.to(tl.bfloat16, bitcast=True), b.to(tl.bfloat16, bitcast=True), c)"),
}


def helper_sources(names: set[str]) -> list[str]:
    """Return the Triton source of each named helper function, in an order that is the same in every process."""
    return [
        f"@triton.jit\ndef {name}({parameters}):\n    return {expression}"
        for name, (parameters, expression) in _DEFINITIONS.items()
        if name in names
    ]
