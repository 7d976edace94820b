"""Defines `tg.Reranker`, the public class that scores pairs of texts with a cross-encoder."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.errors import OptionError
from tensorglass.system.imports import is_imported
from tensorglass.tasks.arguments import check_count
from tensorglass.tasks.embedding.arguments import as_list, check_placement, checked_inputs, converted
from tensorglass.tasks.embedding.batcher import BATCH_TOKENS
from tensorglass.tasks.embedding.description import RERANKER
from tensorglass.tasks.embedding.request import EncoderRequest
from tensorglass.tasks.embedding.text_model import TextModel


class Reranker(TextModel):
    """A sentence-transformers cross-encoder, compiled together with its tokenizer and its score's activation.

    Args:
        model: A Hugging Face name or folder, or a `CrossEncoder`, which is left as it was.
        max_length: The number of tokens past which a pair is cut. By default, the model's own.
        revision: The branch, tag or commit of a model that is given by name.
        max_batch_tokens: The most tokens in one batch, unless one pair has more. `memory_limit` may lower it.
        options: As for `tg.compile`.
    """

    _section = RERANKER

    def __init__(
        self,
        model: Any,
        precision: str = "float32",
        *,
        max_length: int | None = None,
        revision: str | None = None,
        max_batch_tokens: int = BATCH_TOKENS,
        **options: Any,
    ) -> None:
        if max_length is not None:
            check_count("max_length", max_length)
        self._compile(model, max_length, revision, max_batch_tokens, options | {"precision": precision})

    @property
    def num_labels(self) -> int:
        """How many scores a pair gets."""
        return self._description.width // 2

    def predict(
        self,
        sentences: Any,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        show_progress_bar: bool | None = None,
        activation_fn: Callable[[Any], Any] | None = None,
        apply_softmax: bool = False,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        device: Any = None,
    ) -> Any:
        """Score a pair of texts, or each in a list, as `CrossEncoder.predict` does.

        Args:
            batch_size: It has no effect, since batches are sized by their tokens.
            show_progress_bar: By default, a bar appears on a terminal once the call has taken two seconds.
            activation_fn: It replaces the model's own. It gets a tensor if PyTorch is imported, and else an array.
            apply_softmax: Whether to turn the scores of several labels into probabilities.
        """
        check_placement(batch_size, device)
        if activation_fn is not None and not callable(activation_fn):
            raise OptionError(f"activation_fn should be a function, not {activation_fn!r}.")
        items = as_list(sentences, "a pair of strings or a list of pairs")
        is_single = bool(items) and isinstance(items[0], str)
        pairs = checked_inputs([items] if is_single else items, takes_texts=False)
        rows = self._compute(pairs, self._choose_prompt(prompt_name, prompt), show_progress_bar)

        scores, logits = (half.copy() for half in np.hsplit(rows, 2))
        if activation_fn is not None:
            scores = _activated(logits, activation_fn)
        if self.num_labels == 1:
            scores = scores.reshape(len(pairs))
        elif apply_softmax:
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            scores = weights / weights.sum(axis=1, keepdims=True)
        return converted(scores, is_single, convert_to_numpy, convert_to_tensor)

    def submit(
        self,
        sentences: Any,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        request_id: int | str | None = None,
    ) -> EncoderRequest:
        """Queue a list of pairs, which share batches with all others. The request's result is that of `predict`."""
        pairs = checked_inputs(as_list(sentences, "a list of pairs"), takes_texts=False)
        scores = 0 if self.num_labels == 1 else slice(self.num_labels)
        prompt = self._choose_prompt(prompt_name, prompt)
        return self._submit(pairs, prompt, request_id, lambda rows: rows[:, scores].copy())

    def rank(
        self, query: str, documents: Any, top_k: int | None = None, return_documents: bool = False, **settings: Any
    ) -> list[dict[str, Any]]:
        """List each document's `corpus_id` and `score`, the best first. It takes the settings of `predict`."""
        if self.num_labels != 1:
            raise OptionError(f"rank needs one score for a pair, and this model gives {self.num_labels}. Use predict.")
        texts = as_list(documents, "a list of strings")
        scores = self.predict([(query, text) for text in texts], **settings)
        ranking: list[dict[str, Any]] = [{"corpus_id": n, "score": float(score)} for n, score in enumerate(scores)]
        if return_documents:
            ranking = [entry | {"text": text} for entry, text in zip(ranking, texts, strict=True)]
        return sorted(ranking, key=lambda entry: entry["score"], reverse=True)[:top_k]


def _activated(logits: NDArray[np.float32], activation: Callable[[Any], Any]) -> NDArray[np.float32]:
    if not is_imported("torch"):
        return np.asarray(activation(logits), np.float32)
    import torch

    with torch.no_grad():
        return np.asarray(torch.as_tensor(activation(torch.from_numpy(logits))).numpy(), np.float32)
