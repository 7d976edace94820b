"""The models that a server has, by name. A request chooses among these, and can never load another."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorglass as tg
from tensorglass.errors import OptionError
from tensorglass.server.refusals import HttpRefusal


class ModelKind(NamedTuple):
    """The name of a task, and the route that runs it."""

    task: str
    route: str


_KINDS: dict[type, ModelKind] = {
    tg.LanguageModel: ModelKind("generate", "/v1/chat/completions or /v1/completions"),
    tg.Embedder: ModelKind("embed", "/v1/embeddings"),
    tg.Reranker: ModelKind("rerank", "/v1/rerank"),
    tg.Transcriber: ModelKind("transcribe", "/v1/audio/transcriptions"),
    tg.Engine: ModelKind("infer", "/v2/models/NAME/infer"),
}


class ModelCatalog:
    """Finds the model that a request names. `created` is when the server got them, in seconds since the epoch."""

    def __init__(self, models: Mapping[str, Any]) -> None:
        if not isinstance(models, Mapping) or not models:
            raise OptionError("A server takes a dict of one or more models, by the names that clients will use.")
        for name, model in models.items():
            if not isinstance(name, str) or not name:
                raise OptionError(f"A model's name should be a string that is not empty, not {name!r}.")
            if not isinstance(model, tuple(_KINDS)):
                known = ", ".join(f"tg.{cls.__name__}" for cls in _KINDS)
                raise OptionError(f"'{name}' is a {type(model).__name__}, and a server takes {known}.")
        self.by_name = dict(models)
        self.created = int(time.time())

    def kind_of(self, name: str) -> ModelKind:
        return next(kind for cls, kind in _KINDS.items() if isinstance(self.by_name[name], cls))

    def names_of(self, cls: type) -> list[str]:
        return [name for name, model in self.by_name.items() if isinstance(model, cls)]

    def resolve(self, name: str | None, cls: type) -> str:
        """Check that `name` is a model of the class `cls`. A request may name none if there is just one of those."""
        candidates = self.names_of(cls)
        if name is None:
            if len(candidates) != 1:
                raise HttpRefusal(400, f"The request names no model. This route has {candidates}.", param="model")
            return candidates[0]
        if name not in self.by_name:
            message = f"There is no model {name[:200]!r}. This server has {list(self.by_name)}."
            raise HttpRefusal(404, message, param="model", code="model_not_found")
        if name not in candidates:
            raise HttpRefusal(400, f"The model {name!r} is served at {self.kind_of(name).route}.", param="model")
        return name
