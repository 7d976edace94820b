"""Turns an exception from `torch.export` into an error that names the user's line and says what to do."""

import inspect
import traceback
from typing import Any

from tensorglass.errors import CaptureError
from tensorglass.frontends.pytorch.sources import is_user_file, users_line

# PyTorch's messages can run to pages. Only the first paragraph is quoted, and at most this many lines of it.
_MAX_QUOTED_LINES = 8


def capture_error(error: Exception, model: Any) -> CaptureError:
    """Build the `CaptureError` that reports `error`, which PyTorch raised while it traced `model`."""
    file, line = users_line("".join(traceback.format_tb(error.__traceback__)))
    forward = inspect.unwrap(getattr(model, "forward", model))
    code = getattr(forward, "__code__", None)
    if code is not None and not is_user_file(file):  # Export rejected the graph after the model had returned.
        file = code.co_filename
        line = code.co_firstlineno
    first_paragraph = str(error).strip().split("\n\n")[0]
    cause = "\n".join(first_paragraph.splitlines()[:_MAX_QUOTED_LINES])
    advice = ""
    # PyTorch gives other faults in `dynamic_shapes` the same exception type, so only its text identifies this one.
    if "Constraints violated" in cause:
        advice = "Narrow the range, or use Dim.AUTO, which serves all the sizes that it can.\n"
    return CaptureError(
        f"The model can't be traced as one graph, at {file}:{line}.\n{type(error).__name__}: {cause}\n{advice}"
        "If it runs in PyTorch on this example, use torch.compile(model, backend='tensorglass'), "
        "which handles graph breaks."
    )
