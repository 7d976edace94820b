"""Checks the arguments that `encode` and `predict` take from sentence-transformers, and converts their results."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.errors import InputError, OptionError, UnsupportedSystem
from tensorglass.tasks.arguments import check_count
from tensorglass.tasks.tokenizer import TextOrPair


def check_placement(batch_size: Any, device: Any) -> None:
    """Check the two arguments that have no effect: batches are sized by their tokens, and run on the CPU."""
    if type(batch_size) is not int or batch_size < 1:  # The full check is slow beside a single query.
        check_count("batch_size", batch_size)
    if device is not None and str(device) != "cpu":
        raise OptionError(f"device is {device!r}, but this model runs only on the CPU.")


def as_list(inputs: Any, expected: str) -> list[Any]:
    if isinstance(inputs, list):
        return inputs
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        raise InputError(f"The input should be {expected}, not a {type(inputs).__name__}.")
    return list(inputs)


def checked_inputs(items: list[Any], takes_texts: bool) -> list[TextOrPair]:
    """Check that each item is a pair of texts, or a text if the model `takes_texts`, before any of them runs."""
    checked: list[TextOrPair] = []
    for number, item in enumerate(items):
        if takes_texts and isinstance(item, str) and item.isascii():
            checked.append(item)
            continue
        is_pair = isinstance(item, list | tuple | np.ndarray) and len(item) == 2
        texts = tuple(item) if is_pair else (item,)
        if not (is_pair or takes_texts) or not all(isinstance(text, str) for text in texts):
            expected = "a string" if takes_texts else "a pair of strings"
            raise InputError(f"Input {number} should be {expected}, not {repr(item)[:80]}.")
        try:
            for text in texts:
                text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"Input {number} is not valid Unicode, at character {error.start}.") from None
        checked.append(texts if is_pair else item)
    return checked


def converted(results: NDArray[Any], is_single: bool, to_numpy: bool, to_tensor: bool) -> Any:
    """Give results in the form that sentence-transformers does: an array, a tensor, or else a list of tensors."""
    if not len(results):
        results = results.reshape(0)
    if to_numpy and not to_tensor:
        return results[0] if is_single else results
    try:
        import torch
    except ModuleNotFoundError:
        raise UnsupportedSystem("Results as tensors need PyTorch, which is not installed.") from None
    tensor = torch.from_numpy(results)
    if is_single:
        return tensor[0]
    return tensor if to_tensor else list(tensor)
