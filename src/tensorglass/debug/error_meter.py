"""Measures, for calibration, how far an engine in a lower precision is from the float32 one."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from tensorglass.debug.compare_engines import compare_engine
from tensorglass.debug.trial import Trial
from tensorglass.engine.core import EngineCore
from tensorglass.passes.precision import layers_by_precision
from tensorglass.program.pytrees import as_call

# Comparing every layer takes far longer than a call, and a few calls are enough to rank them.
MAX_RANKING_CALLS = 4


class ComparingMeter:
    """The `ErrorMeter` that `compiler/calibration.py` asks for. Each of `calls` is a tuple or a dict of arguments."""

    def __init__(self, exact: EngineCore, calls: Collection[Any]) -> None:
        self._exact = exact
        self._calls = [as_call(call, None) for call in calls]
        self._expected = self._outputs(exact)

    def output_error(self, engine: EngineCore) -> float:
        pairs = zip(self._outputs(engine), self._expected, strict=True)
        return max((_distance(got, want) for got, want in pairs), default=0)

    def layer_errors(self, engine: EngineCore) -> dict[str, float]:
        lowered, _ = layers_by_precision(Trial(engine, *self._calls[0]).locator.graph)
        errors = dict.fromkeys(lowered, 0.0)
        for args, kwargs in self._calls[:MAX_RANKING_CALLS]:
            for layer in compare_engine(engine, self._exact, args, kwargs, tolerance=None).layers:
                if layer.module in errors:
                    errors[layer.module] = max(errors[layer.module], layer.own_error or 0)
        return errors

    def _outputs(self, engine: EngineCore) -> list[Any]:
        """Give every output of every call, in one list."""
        trials = (Trial(engine, args, kwargs) for args, kwargs in self._calls)
        return [x for trial in trials for x in trial.record(list(trial.locator.outputs)).values()]


def _distance(got: Any, want: Any) -> float:
    """Measure the relative L2 error of `got`, or for integers the fraction of elements that differ.

    Elements that are equal, such as a mask's huge fill value, are left out of both norms.
    """
    if want.dtype.kind in "biu":
        return float(np.count_nonzero(got != want) / max(want.size, 1))
    with np.errstate(all="ignore"):
        got = got.astype(np.float64)
        want = want.astype(np.float64)
        differs = (got != want) & ~(np.isnan(got) & np.isnan(want))
        distance = float(differs.any() and np.linalg.norm((got - want)[differs]) / np.linalg.norm(want[differs]))
    return math.inf if math.isnan(distance) else distance
