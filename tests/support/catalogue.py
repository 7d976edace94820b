"""PyTorch's own catalogue of operators and sample inputs, run against eager.

    python tests/support/catalogue.py [DTYPE ...] [--samples N] [--only NAME ...] [--guard MODE ...] [--target TARGET]

prints each operator that is not native and right, and the share that is.

    python tests/support/catalogue.py [DTYPE ...] --sweep quick|long [--only NAME ...] [--update]

runs one of the test suite's two sweeps, and also compares each operator's verdict with the recorded one.
`--update` records the new verdicts instead. The diff of tests/support/verdicts/ then shows what was gained or lost.
"""

import argparse
import collections
import contextlib
import functools
import gc
import logging
import multiprocessing
import random
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import tensorglass as tg
from tensorglass.api import pytorch as pytorch_api
from tensorglass.system.cores import available_cores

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

WORST_FIRST = ("WRONG", "MISSES THE TOLERANCE", "fallback", "native", "random", "does not export", "eager fails")
GUARDS = ("overflow", "underflow")
VERDICT_FOLDER = Path(__file__).with_name("verdicts")
VERDICT_HEADER = (
    "# Written by `catalogue.py --update`. Every other operator of this sweep is native in all its samples."
)
PROGRESS_SECONDS = 60


@dataclass(frozen=True)
class Coverage:
    """How much of the catalogue runs for one dtype."""

    # How many samples of each operator run with no guard, and how many under each of `guards`.
    plain_samples: int = 0
    guarded_samples: int = 0
    guards: tuple[str, ...] = GUARDS
    # How many operators are drawn, with a fixed seed. None takes them all.
    operator_count: int | None = None


# Each dtype's long coverage includes its quick one.
SWEEPS = {
    "quick": {
        torch.float32: Coverage(guarded_samples=1, operator_count=180),
        torch.int64: Coverage(guarded_samples=1, operator_count=50),
        torch.bool: Coverage(guarded_samples=1, operator_count=40),
        torch.bfloat16: Coverage(guarded_samples=1, operator_count=20),
        torch.float64: Coverage(guarded_samples=1, operator_count=20),
        torch.uint8: Coverage(guarded_samples=1, operator_count=20),
    },
    "long": {
        torch.float32: Coverage(plain_samples=100, guarded_samples=5),
        torch.int64: Coverage(plain_samples=100, guarded_samples=5),
        torch.bool: Coverage(plain_samples=100, guarded_samples=5),
        torch.float16: Coverage(plain_samples=5, guarded_samples=5),
        torch.bfloat16: Coverage(plain_samples=5, guarded_samples=1),
        torch.float64: Coverage(plain_samples=5, guarded_samples=1),
        torch.uint8: Coverage(plain_samples=5, guarded_samples=1),
        torch.int32: Coverage(plain_samples=5),
        torch.int16: Coverage(plain_samples=5),
        torch.int8: Coverage(plain_samples=5),
    },
}


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    torch.backends.__allow_nonbracketed_mutation_flag = True  # That import forbids it for the whole process.
    kept = (op for op in op_db if not op.name.startswith(LEFT_OUT))
    return {op.full_name: op for op in kept if not any(word in op.name for word in (*RANDOM, *COMPLEX))}


def names_for(dtype):
    return [name for name, op in operators().items() if dtype in op.supported_dtypes("cpu")]


def names_covered(dtype, coverage):
    if coverage.operator_count is None:
        return names_for(dtype)
    return random.Random(str(dtype)).sample(names_for(dtype), coverage.operator_count)


def samples_of(name, dtype, count):
    return _draw(_all_samples(name, dtype), count)


def _all_samples(name, dtype):
    torch.manual_seed(0)
    return list(operators()[name].sample_inputs("cpu", dtype))


def _draw(items, count):
    return random.Random(0).sample(items, min(count, len(items)))


def as_model(name, sample):
    """A function of the sample's tensors alone, and those tensors."""
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def model(*given):
        given = iter(given)
        args, kwargs = tree_unflatten([next(given) if isinstance(x, torch.Tensor) else x for x in leaves], structure)
        return operators()[name].op(*args, **kwargs)

    return model, [x for x in leaves if isinstance(x, torch.Tensor)]


def judge(name, sample, device="cpu", **options):
    """Returns a verdict and its detail, or raises if Tensorglass is wrong. A native engine's oracle is the CPU."""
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
    if device != "cpu" and engine.report.fallbacks:
        # PyTorch's GPU kernels run those. Some are missing, and some choose otherwise than the CPU's, as for signs.
        try:
            want, theirs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (model(*(theirs := copies(device))), theirs))
        except Exception:
            return "eager fails", ""
    generators = _generator_states(device)
    got, ours = tree_map_only(torch.Tensor, torch.Tensor.cpu, (engine(*(ours := copies(device))), ours))
    if _generator_states(device) != generators:  # The engine drew random numbers, so eager is no oracle.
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
            if engine.report.fallbacks:
                break
            return "MISSES THE TOLERANCE", f"by {(x - y).abs().max() / y.abs().max():.1e} of the largest value"
        else:
            _assert_close(x, y)
    return ("fallback", str(engine.report.fallbacks[0])) if engine.report.fallbacks else ("native", "")


def _generator_states(device):
    states = [torch.get_rng_state()]
    if device == "cuda":
        states.append(torch.cuda.get_rng_state())
    return [state.numpy().tobytes() for state in states]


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


@contextlib.contextmanager
def _tracing_once():
    """Make each `tg.compile` in the block reuse the first one's trace, which is most of a small model's time."""
    capture = pytorch_api.capture
    traces = []

    def first_trace(*arguments):
        if not traces:
            traces.append(capture(*arguments))
        return traces[0]

    with mock.patch.object(pytorch_api, "capture", first_trace):
        yield


def judge_samples(name, dtype, coverage, **options):
    """Give each verdict that any sample of an operator gets, with the detail of the first sample to get it."""
    verdicts = {}
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = _all_samples(name, dtype)
        guards_of_sample = collections.defaultdict(list)
        for number in _draw(range(len(samples)), coverage.plain_samples):
            guards_of_sample[number].append(None)
        for number in _draw(range(len(samples)), coverage.guarded_samples):
            guards_of_sample[number].extend(coverage.guards)

        for number, guards in guards_of_sample.items():
            with _tracing_once():
                for guard in guards:
                    try:
                        verdict, detail = judge(name, samples[number], guard=guard, **options)
                    except Exception as error:
                        verdict = "WRONG"
                        detail = f"{type(error).__name__}: {error} {samples[number].summary()}"
                    verdicts.setdefault(verdict, " ".join(detail.split()))
    return verdicts


def worst_of(verdicts):
    """Give the worst verdict of an operator's samples, and its detail."""
    worst = min(verdicts, key=WORST_FIRST.index, default="eager fails")
    return worst, verdicts.get(worst, "")


def judge_operator(name, dtype, count, **options):
    """Give the worst verdict of `count` unguarded samples, and its detail."""
    return worst_of(judge_samples(name, dtype, Coverage(plain_samples=count), **options))


def as_recorded(verdicts):
    """Spell an operator's verdicts as the files do, without what depends on the CPU or on PyTorch alone."""
    # Whether a known miss passes the tolerance depends on the order of the sums, and so on the ISA.
    kept = {"native" if verdict == "MISSES THE TOLERANCE" else verdict for verdict in verdicts}
    kept.discard("eager fails")
    return ", ".join(sorted(kept, key=WORST_FIRST.index)) or "eager fails"


def verdict_file(sweep, dtype):
    return VERDICT_FOLDER / sweep / f"{str(dtype).removeprefix('torch.')}.txt"


def read_verdicts(path):
    return dict(line.split(": ") for line in path.read_text().splitlines() if not line.startswith("#"))


def verdict_changes(sweep, dtype, results):
    """Describe, a line each, how the verdicts in `results`, by operator, differ from the recorded ones."""
    path = verdict_file(sweep, dtype)
    if not path.exists():
        return [f"{path} is missing. Write it with `catalogue.py {path.stem} --sweep {sweep} --update`."]
    recorded = read_verdicts(path)
    covered = names_covered(dtype, SWEEPS[sweep][dtype])
    changes = [f"{name} is recorded, but is not in the sweep" for name in recorded if name not in covered]
    for name, verdicts in results.items():
        expected = recorded.get(name, "native")
        if as_recorded(verdicts) != expected:
            changes.append(f"{name} was '{expected}', and is now '{as_recorded(verdicts)}': {verdicts}")
    return changes


def record_verdicts(sweep, dtype, results):
    """Write the verdicts in `results` to their file. Operators that did not run, or were wrong, keep their lines."""
    path = verdict_file(sweep, dtype)
    recorded = read_verdicts(path) if path.exists() else {}
    recorded |= {name: as_recorded(verdicts) for name, verdicts in results.items() if "WRONG" not in verdicts}
    covered = sorted(names_covered(dtype, SWEEPS[sweep][dtype]))
    lines = [f"{name}: {recorded[name]}" for name in covered if recorded.get(name, "native") != "native"]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([VERDICT_HEADER, *lines]) + "\n")


def _parse_arguments():
    """Give the command line's options, and the coverage that they ask for, by dtype."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dtypes", nargs="*", help="by default float32, or all of a sweep's")
    parser.add_argument("--samples", type=int, help="by default 10")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--guard", nargs="+", choices=GUARDS)
    parser.add_argument("--target", help="cuda needs TRITON_INTERPRET=1 and TENSORGLASS_CUDA_CHECK=0")
    parser.add_argument("--sweep", choices=SWEEPS)
    parser.add_argument("--update", action="store_true")
    options = parser.parse_args()
    dtypes = [getattr(torch, name) for name in options.dtypes]

    if options.sweep:
        sweep = SWEEPS[options.sweep]
        if options.samples or options.guard:
            parser.error("a sweep has its own samples and guards")
        if not sweep.keys() >= set(dtypes):
            parser.error(f"the {options.sweep} sweep has only {list(sweep)}")
        return options, {dtype: sweep[dtype] for dtype in dtypes or sweep}
    if options.update:
        parser.error("--update goes with --sweep")
    samples = options.samples or 10
    if options.guard:
        coverage = Coverage(guarded_samples=samples, guards=tuple(options.guard))
    else:
        coverage = Coverage(plain_samples=samples)
    return options, dict.fromkeys(dtypes or [torch.float32], coverage)


def _check_selection(options, coverages):
    """Exit if `--only` names an operator that would not run, or would start a verdict file that claims the rest."""
    if not options.only:
        return
    covered = {name for dtype, coverage in coverages.items() for name in names_covered(dtype, coverage)}
    if missing := set(options.only) - covered:
        raise SystemExit(f"This run does not cover {', '.join(sorted(missing))}, so there is nothing to check.")
    if options.update and not all(verdict_file(options.sweep, dtype).exists() for dtype in coverages):
        raise SystemExit("Record the sweep in full before updating one operator.")


def _collect(dtype, futures, start):
    """Wait for one dtype's operators, and print those that are not native, the progress and a summary."""
    results = {}
    tally = collections.Counter()
    last_progress = time.monotonic()
    for name, future in futures.items():
        results[name] = future.result()
        verdict, detail = worst_of(results[name])
        tally[verdict] += 1
        if verdict != "native":
            print(f"{verdict} {name}: {detail[:500]}", flush=True)
        if time.monotonic() - last_progress > PROGRESS_SECONDS:
            last_progress = time.monotonic()
            print(f"[{(last_progress - start) / 60:.0f} min] {dtype}: {len(results)} of {len(futures)}", flush=True)
    exported = tally["native"] + tally["fallback"] + tally["WRONG"] + tally["MISSES THE TOLERANCE"]
    share = tally["native"] / max(exported, 1)
    print(f"{dtype}: {dict(tally)}; {share:.1%} of those that export are native", flush=True)
    return results


def main():
    options, coverages = _parse_arguments()
    _check_selection(options, coverages)
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    operators()
    gc.freeze()  # Or else each full collection in a worker walks, and so copies, the whole catalogue.
    start = time.monotonic()
    problems = []
    pool = ProcessPoolExecutor(available_cores(), mp_context=multiprocessing.get_context("fork"))
    try:
        # All dtypes are queued at once, so that no core waits for one dtype's last operator.
        futures = {dtype: {} for dtype in coverages}
        for dtype, coverage in coverages.items():
            for name in names_covered(dtype, coverage):
                if not options.only or name in options.only:
                    futures[dtype][name] = pool.submit(judge_samples, name, dtype, coverage, target=options.target)

        gc.unfreeze()  # The workers have forked. Objects still frozen at exit would be reported as leaks.

        for dtype in coverages:
            results = _collect(dtype, futures[dtype], start)
            problems += [f"{dtype}: {name} is WRONG" for name, verdicts in results.items() if "WRONG" in verdicts]
            if options.update:
                record_verdicts(options.sweep, dtype, results)
            elif options.sweep:
                problems += [f"{dtype}: {change}" for change in verdict_changes(options.sweep, dtype, results)]
    finally:
        pool.shutdown(cancel_futures=True)
    print(*problems, f"The catalogue found {len(problems)} problems.", sep="\n")
    return bool(problems)


if __name__ == "__main__":
    raise SystemExit(main())
