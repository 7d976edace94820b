"""The module that is traced: a sentence-transformers model, from the tokens of one text to its row of results."""

from typing import Any

import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import Tensor

from tensorglass.errors import CaptureError


class OneText(torch.nn.Module):
    """Runs a model's modules on one text, whose inputs are `[1, length]`. The modules keep their paths.

    An embedder's row is its vector. A reranker's is its scores, followed by the same before their activation.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.module_names = [name for name, _ in model.named_children() if name != "activation_fn"]
        for name in self.module_names:
            self.add_module(name, model.get_submodule(name))
        self.activation = model.activation_fn if isinstance(model, CrossEncoder) else None
        # These name the two values that people most want to record.
        self.token_embeddings = torch.nn.Identity()
        self.pooled = torch.nn.Identity()
        self.input_names = ["input_ids"]
        if "token_type_ids" in model.preprocess(["a"]):
            self.input_names.append("token_type_ids")
        if any(isinstance(module, Pooling) and not module.include_prompt for module in model):
            self.input_names.append("pooling_mask")

    def forward(
        self, input_ids: Tensor, token_type_ids: Tensor | None = None, pooling_mask: Tensor | None = None
    ) -> Tensor:
        """`pooling_mask` is 0 at the tokens of a prompt that pooling leaves out, and 1 at the others."""
        features = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        if token_type_ids is not None:
            features["token_type_ids"] = token_type_ids
        for name in self.module_names:
            module = self.get_submodule(name)
            if isinstance(module, Pooling):
                features["token_embeddings"] = self.token_embeddings(features["token_embeddings"])
                features["sentence_embedding"] = self.pooled(_pool(module, features, pooling_mask))
            else:
                features = module(features)
        return self._result(features)

    def empty_result(self, width: int) -> list[float]:
        """Compute the row of a text with no token: what the modules after pooling make of a vector of zeros."""
        features = None
        for module in map(self.get_submodule, self.module_names):
            if isinstance(module, Pooling):
                features = {"sentence_embedding": torch.zeros(1, module.pooling_output_dimension)}
            elif features is not None:
                features = module(features)
        return [0.0] * width if features is None else self._result(features)[0].tolist()

    def _result(self, features: dict[str, Tensor]) -> Tensor:
        name = "sentence_embedding" if self.activation is None else "scores"
        if name not in features:
            raise CaptureError(f"None of the model's modules gives a {name}.")
        row = features[name].reshape(1, -1)
        return row if self.activation is None else torch.cat([self.activation(row), row], dim=1)


def _pool(pooling: Any, features: dict[str, Tensor], pooling_mask: Tensor | None) -> Tensor:
    """Run a `Pooling` module.

    It would search the mask for the first or the last token. Where those are known, a slice takes its place, which
    lets the compiler see that the other rows are dead.
    """
    tokens = features["token_embeddings"]
    if pooling_mask is None or pooling.include_prompt:
        if pooling.pooling_mode in ("cls", "lasttoken"):
            return tokens[:, 0 if pooling.pooling_mode == "cls" else -1]
        pooled: Tensor = pooling(features)["sentence_embedding"]
        return pooled
    modes = [pooling.pooling_mode] if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
    if "weightedmean" in modes:
        raise CaptureError("A weighted mean that leaves the prompt out is not supported.")
    without_prompt: Tensor = pooling(features | {"attention_mask": pooling_mask})["sentence_embedding"]
    return without_prompt
