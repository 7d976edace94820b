"""Opens the sentence-transformers model behind what a user passes, and refuses one that we would run differently."""

import copy
import os
from typing import Any

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tensorglass.errors import CaptureError, FileError, OptionError
from tensorglass.tasks.embedding.saved_modules import saved_modules
from tensorglass.tasks.pretrained_errors import explaining_failures

_KNOWN_MODULES = (
    modules.Transformer,
    modules.Pooling,
    modules.Dense,
    modules.Normalize,
    modules.LayerNorm,
    modules.Dropout,
)
# Settings of a `Transformer` module that change how texts become tokens, in ways that a saved tokenizer can't.
_PREPROCESSING_SETTINGS = ("processing_kwargs", "query_length", "document_length", "query_expansion")


def open_model(given: Any, is_reranker: bool, revision: str | None) -> Any:
    """Return a `SentenceTransformer` or a `CrossEncoder` in float32 on the CPU. A given model is not changed."""
    kind = CrossEncoder if is_reranker else SentenceTransformer
    if isinstance(given, str | os.PathLike):
        model = _load(kind, os.fspath(given), revision)
    elif isinstance(given, transformers.PreTrainedModel) and given.name_or_path:
        model = _around(given, _load(kind, given.name_or_path, revision))
    elif isinstance(given, kind) and revision is not None:
        raise OptionError("revision goes with a model's name, and this model is already loaded.")
    elif isinstance(given, kind):
        model = given
    else:
        raise CaptureError(
            f"The model should be a name, a folder, a {kind.__name__}, or a Transformers model that was loaded from a "
            f"name or a folder, not this {type(given).__name__}."
        )
    _check_modules(model)
    needs_no_conversion = all(x.dtype is torch.float32 and x.is_cpu for x in model.parameters())
    return model if needs_no_conversion else copy.deepcopy(model).to("cpu", torch.float32)


def _load(kind: Any, name: str, revision: str | None) -> Any:
    if os.path.isfile(name):
        raise FileError(f"'{name}' is a file. If it is a saved model, open it with tg.load.")
    saved = saved_modules(name, revision)
    known = {module.__name__ for module in _KNOWN_MODULES}
    for path in saved.modules if saved else ():
        if not path.startswith("sentence_transformers.") or path.rpartition(".")[2] not in known:
            raise _unknown_module(path)
    # The library would drop the saved modules, and make up others.
    if saved and saved.kind != kind.__name__:
        raise CaptureError(f"'{name}' is a {saved.kind}, and not a {kind.__name__}.")
    with explaining_failures(name, f"a {kind.__name__}"):
        # For its model card, the library would ask the hub for names that it makes up from a folder's path.
        source = {"revision": revision, "local_files_only": os.path.isdir(name)}
        model = kind(name, device="cpu", model_kwargs={"dtype": torch.float32}, **source)
    trained_as = model[0].model.config.architectures or ()
    has_random_head = not any(x.endswith(("ForSequenceClassification", "ForCausalLM")) for x in trained_as)
    if kind is CrossEncoder and not saved and has_random_head:
        raise CaptureError(f"'{name}' has no trained head that scores a pair of texts.")
    return model


def _around(given: Any, model: Any) -> Any:
    """Put a Transformers model in the place of the one that its checkpoint's modules were loaded with."""
    expected = type(model[0].model)
    if not isinstance(given, expected):
        raise CaptureError(f"'{given.name_or_path}' needs a {expected.__name__}, not a {type(given).__name__}.")
    model[0].model = given
    return model


def _check_modules(model: Any) -> None:
    for module in model:
        if type(module) not in _KNOWN_MODULES:
            raise _unknown_module(type(module).__name__)
    transformer = model[0]
    if not isinstance(transformer, modules.Transformer) or "text" not in transformer.modality_config:
        raise CaptureError("The model's first module should be a Transformer that reads text.")
    if "message" in transformer.modality_config:
        raise CaptureError("The model puts each text in a chat template, which an Embedder or a Reranker does not do.")
    for setting in _PREPROCESSING_SETTINGS:
        if getattr(transformer, setting, None):
            raise CaptureError(f"The model's Transformer module sets {setting}, which is not supported.")
    if not hasattr(transformer.tokenizer, "backend_tokenizer"):
        raise CaptureError("The model's tokenizer has no fast backend, so it can't run without Transformers.")


def _unknown_module(name: str) -> CaptureError:
    known = ", ".join(module.__name__ for module in _KNOWN_MODULES)
    return CaptureError(f"The model has the module {name}, which is not supported. The known modules are {known}.")
