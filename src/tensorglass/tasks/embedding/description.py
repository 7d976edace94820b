"""What an embedder or a reranker needs besides its engine and its tokenizer. A saved one keeps it as JSON."""

import json
from dataclasses import dataclass

from tensorglass.errors import FileError
from tensorglass.program.encoding import read_checked, record
from tensorglass.program.engine_file import EngineFile

# The sections that hold the description, by whose names `tg.load` knows the task.
EMBEDDER = "embedder"
RERANKER = "reranker"
# The tokenizer has a section of its own, so that opening a file parses its megabytes only once.
TOKENIZER = "tokenizer"


@dataclass(frozen=True)
class TextModelDescription:
    """The settings of a sentence-transformers model that are not part of its graph."""

    width: int  # Of the engine's result for one text.
    max_length: int  # In tokens.
    is_packed: bool  # Whether the engine takes a ragged batch. If not, it takes one text.
    prompts: dict[str, str]
    default_prompt_name: str  # Empty if there is none.
    split_special_tokens: bool
    special_tokens: list[int]
    # The result for a text that has no token at all, which the engine can't take.
    empty_result: list[float]
    similarity: str = "cosine"
    truncate_dim: int = 0  # 0 keeps every dimension.

    def encode(self) -> bytes:
        return json.dumps(_RECORD.write(self)).encode()

    @staticmethod
    def read(file: EngineFile, section: str) -> "TextModelDescription":
        """Read and validate the description in a saved task."""
        if section not in file.container.sections:
            raise FileError(f"'{file.container.name}' is an engine, but no {section}. Open it with tg.load.")
        with file.reading(section):
            found: TextModelDescription = read_checked(_RECORD, json.loads(bytes(file.container.section(section))))
            if min(found.width, found.max_length) < 1 or len(found.empty_result) != found.width:
                raise ValueError("its sizes disagree")
            if not all(isinstance(prompt, str) for prompt in found.prompts.values()):
                raise ValueError("one of its prompts is not text")
            return found


# These keys are the file format.
_RECORD = record(
    "text_model",
    TextModelDescription,
    [
        "width",
        "max_length",
        "is_packed",
        "prompts",
        "default_prompt_name",
        "split_special_tokens",
        "special_tokens",
        "empty_result",
        "similarity",
        "truncate_dim",
    ],
)
