"""Finds layers to leave in float32 so that a lower precision meets an error budget."""

import bisect
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tensorglass.api.comparing import Trial, compare
from tensorglass.api.engine import Engine
from tensorglass.compiler.precision import modules_by_precision
from tensorglass.options import Options

# Comparing every layer takes far longer than a call, and a few calls are enough to rank them.
MAX_RANKING_CALLS = 4

logger = logging.getLogger("tensorglass")


def calibrate(build: Callable[[Options], Engine], options: Options) -> Engine:
    """The error is the largest relative L2 distance of an output from float32's, over the calls."""
    calls = [
        ((), x) if isinstance(x, Mapping) else (tuple(x) if isinstance(x, tuple | list) else (x,), {})
        for x in options.calibration or ()
    ]
    budget, plain = options.error_budget or 0, replace(options, calibration=None, error_budget=None)
    trying = replace(plain, tune=False)
    exact, lowered = build(replace(trying, precision="float32", keep_float32=())), build(trying)
    expected = [_outputs(exact, *call) for call in calls]

    def error_of(engine: Engine) -> float:
        pairs = (
            pair
            for call, want in zip(calls, expected, strict=True)
            for pair in zip(_outputs(engine, *call), want, strict=True)
        )
        return max((_distance(*pair) for pair in pairs), default=0)

    if error_of(lowered) <= budget:
        return lowered if plain == trying else build(plain)
    own = dict.fromkeys(modules_by_precision(Trial(lowered, *calls[0]).locator.graph)[0], 0.0)
    for layer in (layer for call in calls[:MAX_RANKING_CALLS] for layer in compare(lowered, exact, *call).layers):
        if layer.module in own:
            own[layer.module] = max(own[layer.module], layer.own_error or 0)
    ranked = sorted(own, key=lambda module: -own[module])

    def keeping(count: int, others: Options) -> Engine:
        return build(replace(others, keep_float32=(*options.keep_float32, *ranked[:count])))

    # With all of them kept it is the float32 engine, which meets any budget.
    count = bisect.bisect_left(range(len(ranked)), True, 1, key=lambda n: error_of(keeping(n, trying)) <= budget)
    logger.info(
        "To meet an error of %g, %d of %d layers stay in float32: %s", budget, count, len(ranked), ranked[:count]
    )
    return keeping(count, plain)


def _outputs(engine: Engine, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
    trial = Trial(engine, args, kwargs)
    return list(trial.record(list(trial.locator.outputs)).values())


def _distance(got: Any, want: Any) -> float:
    """For integers, the share that differ. What is equal, such as a mask's huge filling, is no part of the norm."""
    if want.dtype.kind in "biu":
        return float(np.count_nonzero(got != want) / max(want.size, 1))
    with np.errstate(all="ignore"):
        got, want = got.astype(np.float64), want.astype(np.float64)
        differs = (got != want) & ~(np.isnan(got) & np.isnan(want))
        distance = float(differs.any() and np.linalg.norm((got - want)[differs]) / np.linalg.norm(want[differs]))
    return math.inf if math.isnan(distance) else distance
