"""Makes a session's errors instances of ONNX Runtime's classes too, so that `except` clauses still match."""

import functools
import sys

from tensorglass.errors import FileError, IndexOutOfRange, InputError, TensorglassError, UnsupportedOperator

# The class that ONNX Runtime raises for the same fault, by its name there. For any other it raises `Fail`.
_COUNTERPARTS: dict[type, str] = {
    FileError: "InvalidProtobuf",
    InputError: "InvalidArgument",
    IndexOutOfRange: "InvalidArgument",
    UnsupportedOperator: "NotImplemented",
}


def as_onnx_runtime_error(error: TensorglassError, counterpart: str | None = None) -> TensorglassError:
    """Give `error` under a class that also derives from ONNX Runtime's, which `counterpart` may name.

    A program that has not imported that package can't be catching its classes, and gets `error` as it is.
    """
    runtime = sys.modules.get("onnxruntime.capi.onnxruntime_pybind11_state")
    if runtime is None:
        return error
    if counterpart is None:
        counterpart = next((name for kind, name in _COUNTERPARTS.items() if isinstance(error, kind)), "Fail")
    ours: type = type(error)
    both = _derived_from_both(ours, getattr(runtime, counterpart))(*error.args)
    vars(both).update(vars(error))
    return both.with_traceback(error.__traceback__)


@functools.cache
def _derived_from_both(ours: type[TensorglassError], theirs: type[Exception]) -> type[TensorglassError]:
    if issubclass(ours, theirs):
        return ours

    def reduce(error: TensorglassError) -> tuple[object, ...]:
        """Pickle the error under our class, which another process can find by its name."""
        return ours, error.args, vars(error)

    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__, "__reduce__": reduce})
