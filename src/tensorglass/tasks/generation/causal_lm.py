"""What all the steps of compiling ask of a Transformers causal language model, and the error that refuses one."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from tensorglass.errors import CaptureError, TensorglassError

# The paged model and the original differ by rounding alone, which is far less than this relative error.
MAX_ERROR = 5e-4
# The names under which models take their cache, in the releases of Transformers 5.
_CACHE_KEYWORDS = ("cache", "cache_params", "past_key_values")


def unsupported(model: Any, reason: str) -> CaptureError:
    """Make the error that says why `model` can't be a `LanguageModel`."""
    return CaptureError(f"{type(model).__name__} can't be a LanguageModel, since {reason}.")


@contextlib.contextmanager
def refusing_on_failure(model: Any) -> Iterator[None]:
    """Turn an error in the block into a refusal. A model may fail in any way under an attention it does not expect."""
    try:
        yield
    except (TensorglassError, MemoryError):
        raise
    except Exception as error:
        raise unsupported(model, f"it fails with paged attention ({type(error).__name__}: {error})") from error


def vocabulary_size(model: Any) -> int:
    """Count the rows of the model's embedding table. An adapter's wrapper around that has only its `weight`."""
    embedding = model.get_input_embeddings()
    return int(getattr(embedding, "num_embeddings", None) or len(embedding.weight))


def cache_keyword(model: Any) -> str:
    """Give the name by which `model` takes its cache and returns it."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in _CACHE_KEYWORDS if name in parameters), _CACHE_KEYWORDS[-1])


@contextlib.contextmanager
def overriding(module: nn.Module, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Replace one of a module's methods for the length of a `with` block."""
    attributes = vars(module)
    before = attributes.get(name)
    attributes[name] = method
    try:
        yield
    finally:
        del attributes[name]
        if before is not None:
            attributes[name] = before


@contextlib.contextmanager
def configuring(configs: Sequence[Any], name: str, value: Any) -> Iterator[None]:
    """Set one attribute of several configurations for the length of a `with` block."""
    before = [getattr(config, name) for config in configs]
    try:
        for config in configs:
            setattr(config, name, value)
        yield
    finally:
        for config, old_value in zip(configs, before, strict=True):
            setattr(config, name, old_value)


@contextlib.contextmanager
def running_modules(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Keep a stack of the modules of `model` that are being called, for the length of a `with` block."""
    stack: list[nn.Module] = []

    def leave(*_: Any) -> None:
        stack.pop()

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: stack.append(module)))
            hooks.enter_context(module.register_forward_hook(leave))
        yield stack
