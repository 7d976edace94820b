"""Keeps `torch.export` from disturbing other threads, from writing to traced tensors, and from needless work."""

import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch._export.utils import _get_shape_env_from_gm
from torch._subclasses import fake_tensor
from torch.export import exported_program
from torch.fx._lazy_graph_module import _LazyGraphModule, _use_lazy_graph_module
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import _ModuleStackTracer
from torch.utils._sympy.symbol import SymT, symbol_is_type

from tensorglass.frontends.pytorch.export_import import import_tracer
from tensorglass.frontends.pytorch.repeated_calls import RepeatedCalls

_export_trace = import_tracer()
_UNBACKED = (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT)


@contextmanager
def sparing_other_threads() -> Iterator[None]:
    """Let other threads call modules and read their attributes as usual, though FX has hooked `nn.Module` itself."""
    tracing_thread = threading.get_ident()
    traced_call = _ModuleStackTracer.call_module
    traced_getattr = _ModuleStackTracer.getattr

    def call_module(tracer: Any, module: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if threading.get_ident() == tracing_thread:
            return traced_call(tracer, module, forward, args, kwargs)
        return forward(*args, **kwargs)

    def get_attribute(tracer: Any, name: str, value: Any, proxies: Any) -> Any:
        return traced_getattr(tracer, name, value, proxies) if threading.get_ident() == tracing_thread else value

    with ExitStack() as undo:
        _patch(undo, _ModuleStackTracer, "call_module", call_module)
        _patch(undo, _ModuleStackTracer, "getattr", get_attribute)
        # Export sets `is_compiling` for every thread, and Transformers then collects the hidden states of them all
        # in one global. Only Dynamo needs that.
        collector = sys.modules.get("transformers.utils.output_capturing")
        if hasattr(collector, "is_torchdynamo_compiling"):
            _patch(undo, collector, "is_torchdynamo_compiling", torch.compiler.is_dynamo_compiling)
        yield


@contextmanager
def ignoring_buffer_assignments(module: nn.Module) -> Iterator[None]:
    """Keep export from turning an assignment to a buffer into a write, which `state.py` does instead.

    Export finds the buffer's placeholder by counting. If a buffer is None or new it fails, or writes to another tensor,
    even the caller's. It misses a submodule's buffers, and its global hook fails another thread that assigns to one.
    """
    counted = {name for name, buffer in module._buffers.items() if buffer is not None}

    def drop_uncounted_buffers(*_: Any) -> None:
        for name in module._buffers.keys() - counted:
            del module._buffers[name]

    no_hook = types.SimpleNamespace(remove=lambda: None)
    with ExitStack() as undo:
        _patch(undo, _export_trace, "register_buffer_assignment_hook", lambda *_: no_hook)
        undo.enter_context(module.register_forward_hook(drop_uncounted_buffers))
        yield


@contextmanager
def sparing_real_tensors() -> Iterator[None]:
    """Keep a write such as `self.count += 1` from being carried out on a tensor that is no parameter or buffer.

    Such a tensor is not made fake, and fake mode folds arithmetic on real operands by running it.
    """
    folds = fake_tensor.should_allow_numbers_as_tensors

    def folds_without_writing(op: Any) -> bool:
        return bool(folds(op)) and not op._schema.is_mutable

    with ExitStack() as undo:
        _patch(undo, fake_tensor, "should_allow_numbers_as_tensors", folds_without_writing)
        yield


@contextmanager
def tracking_tensors_quickly() -> Iterator[None]:
    """Spare this thread's tracer two costs of each plain tensor, which come to a tenth of tracing a small network.

    One is that each of its many questions about a placeholder goes through every torch function mode. The other is a
    test for each memory format, for a note on the node that nothing here reads.
    """
    tracing_thread = threading.get_ident()
    track = proxy_tensor.track_tensor_tree
    describe = vars(proxy_tensor)["_extract_tensor_metadata"]

    def track_without_modes(values: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = type(values) in (list, tuple) and all(type(x) is fake_tensor.FakeTensor for x in values)
        with torch._C.DisableTorchFunction() if is_plain else nullcontext():
            return track(values, *args, **kwargs)

    def describe_briefly(x: Any, include_contiguity: bool = True) -> Any:
        return describe(x, include_contiguity and threading.get_ident() != tracing_thread)

    with ExitStack() as undo:
        _patch(undo, proxy_tensor, "track_tensor_tree", track_without_modes)
        _patch(undo, proxy_tensor, "_extract_tensor_metadata", describe_briefly)
        yield


@contextmanager
def reusing_result_types() -> Iterator[None]:
    """Let this thread's tracer take a result's type and layout from an earlier call like it."""
    tracing_thread = threading.get_ident()
    proxy_call = proxy_tensor.proxy_call
    repeated_calls = RepeatedCalls(proxy_call)

    def call(*args: Any, **kwargs: Any) -> Any:
        return (repeated_calls if threading.get_ident() == tracing_thread else proxy_call)(*args, **kwargs)

    with ExitStack() as undo:
        _patch(undo, proxy_tensor, "proxy_call", call)
        yield


@contextmanager
def generating_python_lazily() -> Iterator[None]:
    """Have export's graph modules generate their Python only if they are called, and not after each of its passes."""
    tracing_thread = threading.get_ident()
    create = exported_program._create_graph_module_for_export

    def create_lazy(root: Any, graph: Any) -> Any:
        return (_LazyGraphModule if threading.get_ident() == tracing_thread else create)(root, graph)

    with ExitStack() as undo:
        undo.enter_context(_use_lazy_graph_module(True))
        _patch(undo, exported_program, "_create_graph_module_for_export", create_lazy)
        yield


@contextmanager
def skipping_needless_steps() -> Iterator[None]:
    """Spare export two steps that it takes for every weight, and whose results nothing reads.

    It formats a stack trace for each placeholder, and later deletes it. And it searches each node's value for sizes
    that depend on the data, even if the model has none.
    """
    create_placeholders = _ModuleStackTracer.create_args_for_root
    bind_late_sizes = _export_trace._replace_unbacked_bindings

    def create_without_traces(tracer: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as undo:
            _patch(undo, tracer, "record_stack_traces", False)
            return create_placeholders(tracer, *args, **kwargs)

    def bind_if_any(module: Any) -> None:
        environment = _get_shape_env_from_gm(module)
        if environment is not None and any(symbol_is_type(x, _UNBACKED) for x in environment.var_to_range):
            bind_late_sizes(module)

    with ExitStack() as undo:
        _patch(undo, _ModuleStackTracer, "create_args_for_root", create_without_traces)
        _patch(undo, _export_trace, "_replace_unbacked_bindings", bind_if_any)
        yield


def _patch(undo: ExitStack, owner: Any, name: str, replacement: Any) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, replacement)
