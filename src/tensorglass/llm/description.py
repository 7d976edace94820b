"""What generating needs to know besides the engine. It is a file's `language` section, as JSON."""

import dataclasses
import json
import typing
from dataclasses import dataclass

from tensorglass.errors import FileError
from tensorglass.program.engine_file import LANGUAGE, EngineFile


@dataclass(frozen=True)
class Description:
    """`layers` counts this rank's. A `context_length` of 0 means that the model states none."""

    vocabulary: int
    context_length: int
    layers: int
    stop_tokens: list[int]
    tokenizer: str  # In the format of the `tokenizers` library, or empty.
    chat_template: str
    special_tokens: dict[str, str]
    tensor_parallel: int
    pipeline_parallel: int
    rank: int
    fingerprint: int  # Of the whole model and its precision, by which ranks know that they hold the same.

    def encode(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    @staticmethod
    def read(file: EngineFile) -> "Description":
        if LANGUAGE not in file.container.sections:
            raise FileError(f"'{file.container.name}' is an engine, but not a language model. Open it with tg.load.")
        with file.reading(LANGUAGE):
            found = Description(**json.loads(bytes(file.container.section(LANGUAGE))))
            for field in dataclasses.fields(found):
                if type(getattr(found, field.name)) is not (typing.get_origin(field.type) or field.type):
                    raise ValueError(f"its {field.name} has the wrong type")
            if min(found.vocabulary, found.layers, found.tensor_parallel, found.pipeline_parallel) < 1:
                raise ValueError("one of its counts is not positive")
            return found
