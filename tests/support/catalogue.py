"""PyTorch's own catalogue of operators and sample inputs, run against eager.

    python tests/support/catalogue.py [DTYPE ...] [--samples N] [--only NAME ...] [--guard MODE ...] [--target TARGET]

prints each operator that is not native and right, and the share that is.
"""

import argparse
import collections
import functools
import itertools
import logging
import multiprocessing
import random
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import tensorglass as tg

LEFT_OUT = ("fft.", "linalg.", "special.", "sparse", "to_sparse")
# Their results are unset memory.
UNDEFINED = ("empty", "new_empty", "resize_", "resize_as_")
RANDOM = (
    *("rand", "normal", "uniform", "bernoulli", "multinomial", "cauchy", "exponential", "geometric", "log_normal"),
    *("dropout", "rrelu", "fractional_max_pool", "_lowrank"),
)
COMPLEX = ("complex", "polar", "chalf", "cfloat", "cdouble", "stft", "imag", "view_as_real")
# Among equal elements, PyTorch leaves open which position these report.
ANY_OF_EQUALS = ("topk", "kthvalue", "mode")
# Eager keeps these operators' inner values in 16 bits. Tensorglass computes in float32, so that run is the oracle.
ROUND_EACH_STEP = ("nn.functional.grid_sample", "grid_sampler_2d", "grid_sampler_3d", "nn.functional.soft_margin_loss")
# One sample has scores in the thousands, so rounding alone moves its result past the tolerance. That is reported as a
# miss, and is wrong only if it is over four times as far from a float64 run as eager is.
KNOWN_MISSES = ("nn.functional.multi_head_attention_forward",)
# The absolute part is relative to the largest expected value, since sums in another order differ by that much.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    torch.backends.__allow_nonbracketed_mutation_flag = True  # That import forbids it for the whole process.
    kept = (op for op in op_db if not op.name.startswith(LEFT_OUT))
    return {op.full_name: op for op in kept if not any(word in op.name for word in (*RANDOM, *COMPLEX))}


def names_for(dtype):
    return [name for name, op in operators().items() if dtype in op.supported_dtypes("cpu")]


def samples_of(name, dtype, count):
    torch.manual_seed(0)
    samples = list(operators()[name].sample_inputs("cpu", dtype))
    return random.Random(0).sample(samples, min(count, len(samples)))


def as_model(name, sample):
    """A function of the sample's tensors alone, and those tensors."""
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def model(*given):
        given = iter(given)
        args, kwargs = tree_unflatten([next(given) if isinstance(x, torch.Tensor) else x for x in leaves], structure)
        return operators()[name].op(*args, **kwargs)

    return model, [x for x in leaves if isinstance(x, torch.Tensor)]


def judge(name, sample, device="cpu", **options):
    """Returns a verdict and its detail, or raises if Tensorglass is wrong. The oracle runs on the CPU."""
    op, (model, tensors) = operators()[name], as_model(name, sample)

    def copies(device="cpu"):
        return tree_map_only(
            torch.Tensor, lambda x: x.to(device, copy=True, memory_format=torch.contiguous_format), tensors
        )

    try:
        want = model(*(theirs := copies()))
    except Exception:
        return "eager fails", ""
    try:
        engine = tg.compile(model, tuple(copies(device)), **options)
    except tg.CaptureError as error:
        return "does not export", str(error).splitlines()[-2:][0]
    got, ours = tree_map_only(torch.Tensor, torch.Tensor.cpu, (engine(*(ours := copies(device))), ours))
    if any("random" in fallback.reason for fallback in engine.report.fallbacks):
        return "random", ""
    if op.name in ("sort", "argsort") and not sample.kwargs.get("stable"):
        # Without `stable`, eager may order equal elements as it likes. Ours is always its stable order.
        settings = dict(zip(("dim", "descending"), sample.args, strict=False)) | sample.kwargs
        want = op.op(sample.input, **settings | {"stable": True})
    if op.name in ANY_OF_EQUALS and got[1].numel():
        got, want = _with_values_at_positions(op.name, sample, got), _with_values_at_positions(op.name, sample, want)
    if op.name in ROUND_EACH_STEP and want.dtype in (torch.float16, torch.bfloat16):
        want = model(*(x.float() for x in tensors)).to(want.dtype)
    for x, y in zip(tree_leaves((got, ours)), tree_leaves((want, theirs)), strict=True):
        if op.name.startswith(UNDEFINED):
            assert (x.shape, x.dtype) == (y.shape, y.dtype)
        elif op.name in KNOWN_MISSES and y.dtype is torch.float32 and _misses(x, y):
            truth = model(*(t.double() if t.is_floating_point() else t for t in tensors))[0]
            assert x is got[0] and (x - truth).abs().max() <= 4 * (y - truth).abs().max()
            return "MISSES THE TOLERANCE", f"by {(x - y).abs().max() / y.abs().max():.1e} of the largest value"
        else:
            _assert_close(x, y)
    return ("fallback", str(engine.report.fallbacks[0])) if engine.report.fallbacks else ("native", "")


def _with_values_at_positions(name, sample, result):
    x, (values, positions) = torch.atleast_1d(sample.input), result
    dim = sample.kwargs.get("dim", (*sample.args[name != "mode" :], -1)[0])
    positions = positions if positions.dim() == x.dim() else positions.unsqueeze(dim)
    assert positions.sort(dim).values.diff(dim=dim).all()
    return values, x.gather(dim, positions)


def _misses(got, want):
    try:
        _assert_close(got, want)
    except AssertionError:
        return True
    return False


def _assert_close(got, want):
    if not isinstance(want, torch.Tensor) or want.dtype not in TOLERANCES:
        return torch.testing.assert_close(got, want, equal_nan=True)
    tolerance, largest = TOLERANCES[want.dtype], want.to_dense().nan_to_num(0, 0, 0).abs().flatten().tolist()
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * max([1, *largest]), equal_nan=True)


def judge_operator(name, dtype, count, guards=(None,), **options):
    verdicts = {}
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for sample, guard in itertools.product(samples_of(name, dtype, count), guards):
            try:
                verdict, detail = judge(name, sample, guard=guard, **options)
            except Exception as error:
                verdict, detail = "WRONG", f"{type(error).__name__}: {error} {sample.summary()}"
            verdicts.setdefault(verdict, " ".join(detail.split()))
    worst = next(
        (
            v
            for v in ("WRONG", "MISSES THE TOLERANCE", "fallback", "native", "random", "does not export")
            if v in verdicts
        ),
        "eager fails",
    )
    return worst, verdicts.get(worst, "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtypes", nargs="*", default=["float32"])
    parser.add_argument("--samples", type=int, default=10)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--guard", nargs="+", default=[None], choices=("overflow", "underflow"))
    parser.add_argument("--target", help="cuda needs TRITON_INTERPRET=1 and TENSORGLASS_CUDA_CHECK=0")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    wrong = 0
    for dtype in (getattr(torch, name) for name in options.dtypes):
        names = [name for name in names_for(dtype) if not options.only or name in options.only]
        tally = collections.Counter()
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
            verdicts = pool.map(
                functools.partial(
                    judge_operator, dtype=dtype, count=options.samples, guards=options.guard, target=options.target
                ),
                names,
            )
            for name, (verdict, detail) in zip(names, verdicts, strict=True):
                tally[verdict] += 1
                if verdict != "native":
                    print(f"{verdict} {name}: {detail[:500]}", flush=True)
        exported = tally["native"] + tally["fallback"] + tally["WRONG"] + tally["MISSES THE TOLERANCE"]
        print(f"{dtype}: {dict(tally)}; {tally['native'] / max(exported, 1):.1%} of those that export are native")
        wrong += tally["WRONG"]
    return bool(wrong)


if __name__ == "__main__":
    raise SystemExit(main())
