"""A session's options and providers, as ONNX Runtime spells them."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from tensorglass.errors import OptionError
from tensorglass.program.abi import MAX_THREADS

CPU_PROVIDER = "CPUExecutionProvider"
# ONNX Runtime lists this one on every machine, though it computes nothing, so programs pass it without wanting it.
_AZURE_PROVIDER = "AzureExecutionProvider"
# The options that ask ONNX Runtime to write a file of its own.
_FILE_OPTIONS = ("enable_profiling", "optimized_model_filepath")
_EXTERNAL_DATA_ENTRY = "session.model_external_initializers_file_folder_path"

Providers = Sequence[str | tuple[str, Mapping[Any, Any]]] | None
ProviderOptions = Sequence[Mapping[Any, Any]] | None


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """A stand-in for `onnxruntime.SessionOptions`, for programs that run without that package.

    `intra_op_num_threads` is the engine's thread count. The others count only if the model is handed over.
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_profiling: bool = False
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    use_deterministic_compute: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise OptionError(f"The session options have no entry '{key}'.")
        return self._entries[key]


def get_available_providers() -> list[str]:
    """List the providers that a session can use, under ONNX Runtime's names."""
    return [CPU_PROVIDER]


def threads_of(options: Any) -> int | None:
    """Read the thread count from our session options or ONNX Runtime's. None leaves it to the cores available."""
    threads = getattr(options, "intra_op_num_threads", None)
    if not isinstance(threads, int):
        raise OptionError(f"sess_options should be a SessionOptions, not a {type(options).__name__}.")
    return min(threads, MAX_THREADS) if threads > 0 else None


def external_data_folder(options: Any) -> str | None:
    """Read the folder in which a model that is given as bytes has its external data, if the options name one."""
    try:
        return str(options.get_session_config_entry(_EXTERNAL_DATA_ENTRY))
    except (OptionError, RuntimeError):  # Ours and ONNX Runtime's, for an entry that is not set.
        return None


def unmet_requests(options: Any, providers: Providers, provider_options: ProviderOptions) -> list[str]:
    """Check the providers, and list what is asked for that a compiled session does not do."""
    if providers is not None and (isinstance(providers, str) or not isinstance(providers, Sequence)):
        raise OptionError(f"providers should be a list, such as ['{CPU_PROVIDER}'], not {providers!r}.")
    names = [x[0] if isinstance(x, tuple) and len(x) == 2 else x for x in providers or ()]
    if not all(isinstance(name, str) for name in names):
        raise OptionError("Each of the providers should be a name, or a pair of a name and its options.")
    if providers is not None and provider_options is not None and len(provider_options) != len(names):
        raise OptionError(f"There are {len(names)} providers, but provider_options has {len(provider_options)} items.")
    others = [str(name) for name in names if name not in (CPU_PROVIDER, _AZURE_PROVIDER)]
    return others + [name for name in _FILE_OPTIONS if getattr(options, name, None)]


def for_onnx_runtime(options: Any) -> Any:
    """Give session options as ONNX Runtime's own class."""
    if not isinstance(options, SessionOptions):
        return options
    from onnxruntime.capi import _pybind_state as runtime  # A program may have replaced the package's own names.

    theirs = runtime.SessionOptions()
    for name in (option.name for option in fields(options) if option.init):
        kind = type(getattr(theirs, name))
        value = getattr(options, name)
        setattr(theirs, name, kind(value.value if isinstance(value, enum.Enum) else value))
    for key, text in options._entries.items():
        theirs.add_session_config_entry(key, text)
    return theirs
