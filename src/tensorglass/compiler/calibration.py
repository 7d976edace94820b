"""Finds the layers to leave in float32 so that a lower precision meets an error budget."""

import bisect
import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Protocol

from tensorglass.engine.core import EngineCore
from tensorglass.options import Options

logger = logging.getLogger("tensorglass")


class ErrorMeter(Protocol):
    """Measures engines against the float32 one, on the calibration calls. The debugger provides it."""

    def output_error(self, engine: EngineCore) -> float:
        """Give the largest relative L2 distance of any output from float32's."""

    def layer_errors(self, engine: EngineCore) -> dict[str, float]:
        """Give the error that each layer in a lower precision adds by itself."""


def calibrate(
    build: Callable[[Options], EngineCore],
    options: Options,
    make_meter: Callable[[EngineCore, Collection[Any]], ErrorMeter],
) -> EngineCore:
    """Build the engine with as few of its worst layers in float32 as bring its error within `options.error_budget`."""
    budget = options.error_budget or 0
    final = replace(options, calibration=None, error_budget=None)
    trial = replace(final, tune=False)
    meter = make_meter(build(replace(trial, precision="float32", keep_float32=())), options.calibration or ())
    lowered = build(trial)
    if meter.output_error(lowered) <= budget:
        return lowered if final == trial else build(final)

    errors = meter.layer_errors(lowered)
    worst_first = sorted(errors, key=lambda layer: -errors[layer])

    def keeping(count: int, others: Options) -> EngineCore:
        return build(replace(others, keep_float32=(*options.keep_float32, *worst_first[:count])))

    def meets_budget(count: int) -> bool:
        return meter.output_error(keeping(count, trial)) <= budget

    # With all of them kept it is the float32 engine, which meets any budget.
    count = bisect.bisect_left(range(len(worst_first)), True, lo=1, key=meets_budget)
    kept = worst_first[:count]
    logger.info("To meet an error of %g, %d of %d layers stay in float32: %s", budget, count, len(errors), kept)
    return keeping(count, final)
