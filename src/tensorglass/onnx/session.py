"""`InferenceSession`, which stands in for ONNX Runtime's."""

import contextlib
import dataclasses
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorglass.api.engine import Engine
from tensorglass.debug.onnx_runtime import session_class
from tensorglass.errors import InputError, OptionError, TensorglassError, TensorglassWarning, UnsupportedOperator
from tensorglass.frontends.onnx.model import OnnxModel, read_model
from tensorglass.onnx.binding import IOBinding, to_ort_value
from tensorglass.onnx.errors import as_onnx_runtime_error
from tensorglass.onnx.feeds import FeedRunner
from tensorglass.onnx.metadata import ModelMetadata, NodeArg
from tensorglass.onnx.settings import (
    CPU_PROVIDER,
    ProviderOptions,
    Providers,
    SessionOptions,
    external_data_folder,
    for_onnx_runtime,
    threads_of,
    unmet_requests,
)
from tensorglass.options import Options
from tensorglass.system.files import FileKind, recognise
from tensorglass.system.locks import Lock

_OUR_KEYWORDS = frozenset(option.name for option in dataclasses.fields(Options))
# These need examples or PyTorch, which a session has neither of.
_REFUSED_KEYWORDS = frozenset({"allow", "deny", "calibration", "error_budget"})


class InferenceSession:
    """A compiled ONNX model behind the interface of `onnxruntime.InferenceSession`.

    A model that Tensorglass refuses is handed over to ONNX Runtime with a warning, if that is installed.

    Args:
        path_or_bytes: The model's path, or the bytes of its file.
        sess_options: ONNX Runtime's `SessionOptions`, or ours.
        kwargs: Options of `tg.compile`, such as `precision`. With `strict=True` nothing is handed over. Any others are
            ONNX Runtime's.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        self._runner: FeedRunner | None = None
        self._theirs: Any = None
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise InputError(f"A session takes a model's path or its bytes, not a {type(path_or_bytes).__name__}.")
        if refused := _REFUSED_KEYWORDS.intersection(kwargs):
            raise OptionError(f"A session takes no {min(refused)}.")
        # Libraries read these two from ONNX Runtime's sessions, under these names.
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._sess_options = SessionOptions() if sess_options is None else sess_options
        self._requested = (providers, provider_options)
        self._their_keywords = {name: value for name, value in kwargs.items() if name not in _OUR_KEYWORDS}
        self._handing_over = Lock()
        ours = {name: value for name, value in kwargs.items() if name in _OUR_KEYWORDS}
        self._options = Options.parse({"threads": threads_of(self._sess_options)} | ours)
        unmet = unmet_requests(self._sess_options, providers, provider_options)
        try:
            self._runner = FeedRunner(_read(path_or_bytes, self._sess_options), self._options)
        except UnsupportedOperator as refusal:
            self._hand_over(refusal)
        except TensorglassError as error:
            is_absent = self._model_path is not None and not os.path.exists(self._model_path)
            raise as_onnx_runtime_error(error, "NoSuchFile" if is_absent else None) from error.__cause__
        else:
            _warn_of_unmet(unmet)

    @property
    def engine(self) -> Engine | None:
        """The engine that runs the model, to record, compare or save. None if the model was handed over."""
        return self._runner.engine if self._runner else None

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Compute the named outputs, or with None all of them, from a dict of arrays or of nested lists."""
        if runner := self._runner:
            if run_options is not None and getattr(run_options, "terminate", False):
                raise as_onnx_runtime_error(
                    TensorglassError("The call was not made, since run_options.terminate is set.")
                )
            try:
                return runner.run(output_names, input_feed)
            except UnsupportedOperator as refusal:
                self._hand_over(refusal)
            except TensorglassError as error:
                raise as_onnx_runtime_error(error) from error.__cause__
        outputs: list[Any] = self._theirs.run(output_names, input_feed, run_options)
        return outputs

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], Any],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, and then call `callback(outputs, user_data, error)`. No error is an empty string."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs = self.run(output_names, feed, run_options)
            except Exception as error:  # The callback is the only way to tell the caller.
                callback([], user_data, str(error))
            else:
                callback(outputs, user_data, "")

        threading.Thread(target=work, name="tensorglass run_async").start()

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        if self._runner is None:
            return list(self._theirs.run_with_ort_values(output_names, input_dict_ort_values, run_options))
        return [*map(to_ort_value, self.run(output_names, input_dict_ort_values, run_options))]

    def io_binding(self) -> Any:
        return IOBinding() if self._runner else self._theirs.io_binding()

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding):
            if self._runner:
                raise InputError("run_with_iobinding takes what this session's io_binding() returns.")
            self._theirs.run_with_iobinding(iobinding, run_options)
        elif not iobinding.targets:
            raise InputError("No output is bound. Call bind_output for at least one.")
        else:
            iobinding.deliver(self.run(list(iobinding.targets), iobinding.inputs, run_options))

    def get_inputs(self) -> list[NodeArg]:
        """List the inputs that every call must give."""
        return list(self._runner.description.inputs if self._runner else self._theirs.get_inputs())

    def get_outputs(self) -> list[NodeArg]:
        return list(self._runner.description.outputs if self._runner else self._theirs.get_outputs())

    def get_overridable_initializers(self) -> list[NodeArg]:
        """List the inputs that have a default. The first call that gives one compiles again."""
        runner = self._runner
        return list(runner.description.overridable if runner else self._theirs.get_overridable_initializers())

    def get_modelmeta(self) -> ModelMetadata:
        return self._runner.description.metadata if self._runner else self._theirs.get_modelmeta()

    def get_providers(self) -> list[str]:
        """List the providers in use. Compiled code goes by the CPU's name, since programs test for that."""
        return [CPU_PROVIDER] if self._runner else list(self._theirs.get_providers())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}} if self._runner else dict(self._theirs.get_provider_options())

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        if self._runner is None:
            self._theirs.set_providers(providers, provider_options)
        else:
            _warn_of_unmet(unmet_requests(None, providers, provider_options))
        self._requested = (providers, provider_options)

    def get_session_options(self) -> Any:
        return self._sess_options

    def disable_fallback(self) -> None:
        """Forbid ONNX Runtime to retry a failed call with another provider. Compiled code has no other to try."""
        if self._runner is None:
            self._theirs.disable_fallback()

    def enable_fallback(self) -> None:
        if self._runner is None:
            self._theirs.enable_fallback()

    def end_profiling(self) -> str:
        """Give the path of ONNX Runtime's profile, or "" if it wrote none. `tg.profile` measures compiled code."""
        return "" if self._runner else str(self._theirs.end_profiling())

    def __getattr__(self, name: str) -> Any:
        """Give the rest of ONNX Runtime's interface, if the model was handed over."""
        if (theirs := vars(self).get("_theirs")) is None:
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return getattr(theirs, name)

    def _hand_over(self, refusal: UnsupportedOperator) -> None:
        """Have ONNX Runtime run the model from now on. Raises the refusal if that may not or can't be done."""
        their_class = None if self._options.strict else session_class()
        if their_class is None:
            raise as_onnx_runtime_error(refusal) from None
        with self._handing_over.held:
            if self._theirs is not None:
                return
            source = self._model_bytes if self._model_path is None else self._model_path
            options = for_onnx_runtime(self._sess_options)
            try:
                self._theirs = their_class(source, options, *self._requested, **self._their_keywords)
            except Exception as error:  # ONNX Runtime's errors have no common base.
                refusal = UnsupportedOperator(f"{refusal}\nONNX Runtime can't run it either: {error}")
                raise as_onnx_runtime_error(refusal) from error
            self._runner = None
        warnings.warn(f"ONNX Runtime runs this model instead of Tensorglass. {refusal}", TensorglassWarning, 3)


def _read(source: str | bytes | os.PathLike[str], sess_options: Any) -> OnnxModel:
    """Read a session's model. One in ONNX Runtime's own format is refused, and so handed over."""
    start = source[:32] if isinstance(source, bytes) else b""
    if not isinstance(source, bytes) and os.path.isfile(source):
        with contextlib.suppress(OSError), open(source, "rb") as file:  # Reading the model reports the error.
            start = file.read(32)
    if recognise(start) is FileKind.ORT:
        raise UnsupportedOperator(f"The model is {FileKind.ORT}. Give the .onnx file that it was converted from.")
    return read_model(source, external_data_folder(sess_options))


def _warn_of_unmet(unmet: list[str]) -> None:
    if unmet:
        message = f"This session runs compiled code on the CPU, and passes over {' and '.join(unmet)}."
        warnings.warn(message, UserWarning, stacklevel=3)
