"""The whole jobs that a command can compile a model for, and how to tell which one a checkpoint does."""

import contextlib
from typing import Any

import tensorglass as tg
from tensorglass.cli.models import ModelError, require

# The public class of each task.
TASKS = {"embed": "Embedder", "rerank": "Reranker", "generate": "LanguageModel", "transcribe": "Transcriber"}
_TASK_OF_SAVED_KIND = {"SentenceTransformer": "embed", "CrossEncoder": "rerank"}
_GENERATING_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel")


def open_task(task: str, name: str, precision: str = "float32", **options: Any) -> Any:
    """Compile a model by its name or folder, without Transformers' progress bars and advice."""
    with contextlib.suppress(ModuleNotFoundError):  # The task says what is missing.
        import transformers

        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
    return getattr(tg, TASKS[task])(name, precision, **options)


def detect_task(name: str) -> str:
    """Tell from a Hugging Face checkpoint's configuration which task it was made for."""
    require("transformers")
    import transformers

    from tensorglass.tasks.embedding.saved_modules import saved_modules
    from tensorglass.tasks.pretrained_errors import explaining_failures

    if (saved := saved_modules(name)) and saved.kind in _TASK_OF_SAVED_KIND:
        return _TASK_OF_SAVED_KIND[saved.kind]
    with explaining_failures(name, "a Hugging Face model"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    heads = config.architectures or ()
    if config.model_type == "whisper":
        return "transcribe"
    if any(head.endswith(_GENERATING_HEADS) for head in heads):
        return "generate"
    if config.num_labels == 1 and any(head.endswith("ForSequenceClassification") for head in heads):
        return "rerank"
    raise ModelError(f"The configuration of '{name}' does not say what it is for. Name one of {', '.join(TASKS)}.")
