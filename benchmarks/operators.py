"""Time each operator of PyTorch's catalogue, `op_db`, at a large size beside eager, and list the slowest.

    python benchmarks/operators.py [PATTERN ...] [--dtype float32] [--samples 1] [--results FILE] [--seconds N]

A pattern is a name with wildcards, such as `'*pool*'`. The catalogue's samples are tiny, so each is enlarged until a
tensor has a million elements or eager takes some milliseconds. Where eager returns a view, it is timed with a copy.
With `--results`, a run adds to that file and skips what is in it, so `--seconds` can cut a sweep into pieces.
"""

import argparse
import fnmatch
import json
import logging
import random
import statistics
import sys
import time
import timeit
import warnings
from pathlib import Path

import torch
from torch.testing._internal.opinfo.core import SampleInput
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from turns import in_turns, ratio

import tensorglass as tg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import catalogue

# A sample doubles at each try, since an operator's work or result may grow much faster than its operands.
ELEMENT_COUNTS = [1 << bits for bits in range(4, 21)]
# Lets the other contender's spinning threads go to sleep.
SETTLE_SECONDS = 0.03
ENOUGH_SECONDS = 0.005
# Below this, a time is mostly that of a call.
TOO_FEW_SECONDS = 20e-6
# How many samples of an operator are tried, for each one that is asked for.
ATTEMPTS = 6
# Long sums in another order differ by more than the catalogue's small samples do.
TOLERANCE_FACTOR = 10
# Equal elements may come in any order, so only the values are compared.
VALUES_ONLY = (*catalogue.ANY_OF_EQUALS, "sort", "median", "nanmedian")
# Eager trusts these operators' indices, and crashes on the enlarged ones.
UNCHECKED = ("_segment_reduce", "_unsafe")
# By operator, the number of the tensor that must be sorted.
SORTED_OPERAND = {"searchsorted": 0, "bucketize": 1}


def all_axes(x, first):
    return range(x.dim())


def image_axes(x, first):
    return range(2, x.dim()) if x is first else ()


def batch_axis(x, first):
    return [0] if x.dim() and x.shape[:1] == first.shape[:1] else ()


def first_batch_axis(x, first):
    return [0] if x.dim() and x is first else ()


def ways_to_grow(name):
    """List the choices of axes to stretch, each with whether the integers that may be sizes or indices grow too."""
    ways = [(all_axes, False), (all_axes, True), (image_axes, False), (batch_axis, False), (first_batch_axis, False)]
    has_window = any(word in name for word in ("conv", "pool", "unfold"))
    return ways[2:] if has_window else ways


def stretched(x, axes, factor):
    """Make a tensor like `x`, but `factor` times as long on `axes`. Its random values stay in the range of `x`."""
    shape = [extent * factor if axis in axes and extent > 1 else extent for axis, extent in enumerate(x.shape)]
    if shape == list(x.shape):
        return x.contiguous()
    finite = x[x.isfinite()]
    if x.is_floating_point() and finite.numel():
        return torch.empty(shape, dtype=x.dtype).uniform_(finite.min().item(), finite.max().item())
    return x.flatten()[torch.randint(x.numel(), shape)]


def enlarged(name, sample, axes_of, scales_sizes, element_count):
    """Give a model and its inputs, of which the largest has about `element_count` elements."""
    tensors = catalogue.as_model(name, sample)[1]
    first = tensors[0]
    factors = []
    for x in tensors:
        if rank := sum(x.shape[axis] > 1 for axis in axes_of(x, first)):
            factors.append((element_count / x.numel()) ** (1 / rank))
    factor = max(1, round(min(factors)))
    extents = {extent for x in tensors for extent in x.shape if extent > 1}

    def grow(x):
        if isinstance(x, torch.Tensor):
            return stretched(x, axes_of(x, first), factor)
        return x * factor if scales_sizes and type(x) is int and x in extents else x

    first_input, args, kwargs = tree_map(grow, (sample.input, sample.args, sample.kwargs))
    model, inputs = catalogue.as_model(name, SampleInput(first_input, args=args, kwargs=kwargs))
    if name in SORTED_OPERAND:
        inputs[SORTED_OPERAND[name]] = inputs[SORTED_OPERAND[name]].sort().values
    return model, inputs


def with_views_copied(model, inputs):
    """Give a call of eager that, like an engine, returns tensors of its own."""
    storages = {x.untyped_storage().data_ptr() for x in inputs}

    def own(y):
        is_view = y.untyped_storage().data_ptr() in storages
        return y.clone(memory_format=torch.contiguous_format) if is_view else y

    results = [y for y in tree_leaves(model(*inputs)) if isinstance(y, torch.Tensor)]
    if all(own(y) is y for y in results):
        return lambda: model(*inputs)
    return lambda: tree_map_only(torch.Tensor, own, model(*inputs))


def large_case(name, sample):
    """Give a model and inputs that are large enough to time, or None if eager accepts no such growth of the sample."""
    for axes_of, scales_sizes in ways_to_grow(name):
        try:
            for element_count in ELEMENT_COUNTS:
                model, inputs = enlarged(name, sample, axes_of, scales_sizes, element_count)
                eager = with_views_copied(model, inputs)
                largest = max(y.numel() for y in tree_leaves(eager()) if isinstance(y, torch.Tensor))
                seconds = timeit.timeit(eager, number=1)
                if seconds > ENOUGH_SECONDS or largest >= ELEMENT_COUNTS[-1]:
                    break
        except Exception:
            continue
        if seconds > TOO_FEW_SECONDS:
            return model, inputs
    return None


def agree(name, got, want):
    got, want = tree_leaves(got), tree_leaves(want)
    if name.split(".")[0] in VALUES_ONLY:
        got, want = got[:1], want[:1]
    for x, y in zip(map(torch.as_tensor, got), map(torch.as_tensor, want), strict=True):
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            return False
        tolerance = TOLERANCE_FACTOR * catalogue.TOLERANCES.get(y.dtype, 0)
        largest = max(1, y.nan_to_num(0, 0, 0).abs().max().item()) if tolerance and y.numel() else 0
        if not torch.allclose(x, y, rtol=tolerance, atol=tolerance * largest, equal_nan=True):
            return False
    return True


def measure(name, model, inputs):
    """Compile one case, and give its times and whether it agrees with eager."""
    eager = with_views_copied(model, inputs)
    try:
        engine = tg.compile(model, tuple(inputs))
    except tg.CaptureError:
        return {"note": "does not export"}
    if engine.report.fallbacks:
        return {"note": "fallback"}
    start = time.perf_counter()
    got = engine(*inputs)
    rounds, repeat = (3, 3) if time.perf_counter() - start < 2 * ENOUGH_SECONDS else (1, 1)
    theirs, ours = in_turns([eager, lambda: engine(*inputs)], rounds, repeat, settle=SETTLE_SECONDS)
    note = "" if agree(name, got, eager()) else "DIFFERS"
    return {"lead": ratio(theirs, ours), "milliseconds": 1e3 * statistics.median(ours), "note": note}


def sweep_operator(name, dtype, count):
    """Measure `count` of an operator's samples. Those with a matrix or more come first, as they offer more axes."""
    samples = catalogue.samples_of(name, dtype, 100)
    random.Random(name).shuffle(samples)
    ranks = {}
    for sample in samples:
        tensors = catalogue.as_model(name, sample)[1]
        if tensors and all(x.numel() and x.layout is torch.strided for x in tensors):
            ranks[sample] = min(2, sum(extent > 1 for extent in tensors[0].shape))
    rows = []
    for sample in sorted(ranks, key=ranks.get, reverse=True)[: ATTEMPTS * count]:
        if len(rows) < count and (case := large_case(name, sample)):
            shapes = " ".join("x".join(map(str, x.shape)) or "()" for x in case[1])
            settings = [x for x in (*sample.args, *sample.kwargs.items()) if "tensor" not in repr(x)]
            rows.append({"case": f"{shapes} {' '.join(map(str, settings))}", **measure(name, *case)})
    return rows or [{"case": "", "note": "no large sample"}]


def show(row):
    figures = f"{row['lead']:6.2f}x {row['milliseconds']:8.2f} ms" if "lead" in row else " " * 19
    print(f"{figures}  {row['name']} {row['case'][:110]} {row['note']}", flush=True)


def summarize(rows, count):
    timed = sorted((row for row in rows if "lead" in row), key=lambda row: row["lead"])
    print("\nThe slowest, and those that differ from eager:")
    for row in timed[:count] + [row for row in timed[count:] if row["note"]]:
        show(row)
    if timed:
        mean = statistics.geometric_mean(row["lead"] for row in timed)
        slow_count = sum(row["lead"] < 0.8 for row in timed)
        print(f"{len(timed)} cases: geometric mean {mean:.2f}x eager, {slow_count} below 0.8x")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, default=1)
    parser.add_argument("--results", type=Path)
    parser.add_argument("--seconds", type=float, default=float("inf"))
    parser.add_argument("--slowest", type=int, default=40)
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    dtype = getattr(torch, options.dtype)
    names = [name for name in catalogue.names_for(dtype) if not name.startswith(catalogue.UNDEFINED + UNCHECKED)]
    names = [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns)]
    rows = []
    if options.results and options.results.exists():
        rows = [json.loads(line) for line in options.results.read_text().splitlines()]
        rows = [row for row in rows if row["name"] in names and row["dtype"] == options.dtype]
    remaining = [name for name in names if all(row["name"] != name for row in rows)]
    while remaining and time.monotonic() < deadline:
        name = remaining.pop(0)
        print(f"{name}...", end="\r", file=sys.stderr, flush=True)
        for measured in sweep_operator(name, dtype, options.samples):
            rows.append({"name": name, "dtype": options.dtype, **measured})
            show(rows[-1])
            if options.results:
                with options.results.open("a") as file:
                    print(json.dumps(rows[-1]), file=file)
    summarize(rows, options.slowest)
    if remaining:
        print(f"{len(remaining)} operators remain.")


if __name__ == "__main__":
    main()
