"""`tg.compare`."""

import os
from collections.abc import Mapping
from typing import Any

from tensorglass.api.engine import Engine, core_of
from tensorglass.debug.compare_dumps import compare_dumps
from tensorglass.debug.compare_engines import compare_engine
from tensorglass.debug.comparison import Comparison, tolerance_for
from tensorglass.errors import OptionError
from tensorglass.program.pytrees import as_call


def compare(
    subject: Any,
    reference: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Run an engine and a reference on the same arguments, and report each layer's error. Neither is changed.

    Args:
        subject: An engine. Or the folder of a dump, and then so is `reference`.
        reference: The PyTorch model, or another engine.
        tolerance: For every layer. By default it follows the precision.
    """
    tolerance_for(tolerance, "float32")  # This refuses a bad tolerance before anything runs.
    if all(isinstance(x, str | os.PathLike) for x in (subject, reference)):
        return compare_dumps(subject, reference, tolerance)
    if not isinstance(subject, Engine) or not (callable(reference) or hasattr(reference, "graph_signature")):
        kinds = " and a ".join(type(x).__name__ for x in (subject, reference))
        raise OptionError(f"compare takes an engine and a model, two engines or two dump folders, not a {kinds}.")
    other = core_of(reference) if isinstance(reference, Engine) else reference
    return compare_engine(core_of(subject), other, *as_call(args, kwargs), tolerance)
