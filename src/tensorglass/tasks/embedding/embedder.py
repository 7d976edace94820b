"""Defines `tg.Embedder`, the public class that turns texts into vectors."""

from collections.abc import Generator, Iterable
from typing import Any

from tensorglass.errors import OptionError
from tensorglass.tasks.arguments import check_count
from tensorglass.tasks.embedding.arguments import as_list, check_placement, checked_inputs, converted
from tensorglass.tasks.embedding.batcher import BATCH_TOKENS
from tensorglass.tasks.embedding.description import EMBEDDER
from tensorglass.tasks.embedding.progress import progress_bar
from tensorglass.tasks.embedding.request import EncoderRequest
from tensorglass.tasks.embedding.text_model import TextModel
from tensorglass.tasks.embedding.vectors import PRECISIONS, Vectors, normalized, quantized, similarities


class Embedder(TextModel):
    """A sentence-transformers embedding model, compiled together with its tokenizer and its pooling.

    Args:
        model: A Hugging Face name or folder, or a `SentenceTransformer`, which is left as it was.
        max_seq_length: The number of tokens past which a text is cut. By default, the model's own.
        revision: The branch, tag or commit of a model that is given by name.
        max_batch_tokens: The most tokens in one batch, unless one text has more. `memory_limit` may lower it.
        options: As for `tg.compile`.
    """

    _section = EMBEDDER

    def __init__(
        self,
        model: Any,
        precision: str = "float32",
        *,
        max_seq_length: int | None = None,
        revision: str | None = None,
        max_batch_tokens: int = BATCH_TOKENS,
        **options: Any,
    ) -> None:
        if max_seq_length is not None:
            check_count("max_seq_length", max_seq_length)
        self._compile(model, max_seq_length, revision, max_batch_tokens, options | {"precision": precision})

    def encode(
        self,
        sentences: Any,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        show_progress_bar: bool | None = None,
        output_value: str = "sentence_embedding",
        precision: str = "float32",
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        device: Any = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
    ) -> Any:
        """Compute a text's vector, or an array with a row for each text, as `SentenceTransformer.encode` does.

        Args:
            batch_size: It has no effect, since batches are sized by their tokens.
            show_progress_bar: By default, a bar appears on a terminal once the call has taken two seconds.
            precision: That of the result: "float32", "int8", "uint8", "binary" or "ubinary".
        """
        check_placement(batch_size, device)
        if output_value != "sentence_embedding":
            raise OptionError("output_value must be 'sentence_embedding'. To see each token's vector, use record.")
        if precision not in PRECISIONS:
            raise OptionError(f"precision should be one of {', '.join(map(repr, PRECISIONS))}, not {precision!r}.")
        dimensions = self._dimensions(truncate_dim)
        is_single = isinstance(sentences, str)
        texts = [sentences] if is_single else as_list(sentences, "a string or a list of strings")
        inputs = checked_inputs(texts, takes_texts=True)
        rows = self._compute(inputs, self._choose_prompt(prompt_name, prompt), show_progress_bar)
        vectors = quantized(_finished(rows, dimensions, normalize_embeddings), precision)
        return converted(vectors, is_single, convert_to_numpy, convert_to_tensor)

    def encode_query(self, sentences: Any, prompt_name: str | None = None, **settings: Any) -> Any:
        """Encode as `encode` does, with the model's prompt for queries if it has one."""
        return self.encode(sentences, prompt_name or self._first_prompt_name("query"), **settings)

    def encode_document(self, sentences: Any, prompt_name: str | None = None, **settings: Any) -> Any:
        """Encode as `encode` does, with the model's prompt for documents if it has one."""
        default = self._first_prompt_name("document", "passage", "corpus")
        return self.encode(sentences, prompt_name or default, **settings)

    def submit(
        self,
        sentences: Any,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        request_id: int | str | None = None,
    ) -> EncoderRequest:
        """Queue a list of texts, which share batches with all others. The request's result is that of `encode`."""
        dimensions = self._dimensions(truncate_dim)
        inputs = checked_inputs(as_list(sentences, "a list of strings"), takes_texts=True)
        prompt = self._choose_prompt(prompt_name, prompt)
        return self._submit(inputs, prompt, request_id, lambda rows: _finished(rows, dimensions, normalize_embeddings))

    def similarity(self, embeddings1: Any, embeddings2: Any) -> Vectors:
        """Compare each of the first vectors with each of the second, by the model's own measure."""
        return similarities(embeddings1, embeddings2, self._description.similarity)

    def get_embedding_dimension(self) -> int:
        """Give the length of a vector."""
        return self._dimensions(None)

    get_sentence_embedding_dimension = get_embedding_dimension

    def _first_prompt_name(self, *names: str) -> str | None:
        return next((name for name in names if name in self._description.prompts), None)

    def _dimensions(self, truncate_dim: int | None) -> int:
        if truncate_dim is not None:
            check_count("truncate_dim", truncate_dim)
        width = self._description.width
        return min(truncate_dim or self._description.truncate_dim or width, width)


def vector_width(embedder: Embedder, truncate_dim: int | None) -> int:
    """Give the length of the vectors that `stream_vectors` yields."""
    return embedder._dimensions(truncate_dim)


def stream_vectors(
    embedder: Embedder,
    texts: Iterable[str],
    *,
    prompt_name: str | None,
    prompt: str | None,
    normalize: bool,
    truncate_dim: int | None,
) -> Generator[Vectors, None, None]:
    """Yield the vectors of any number of texts, some at a time. This is a function to stay out of the interface."""
    dimensions = vector_width(embedder, truncate_dim)
    with progress_bar(total=None, is_shown=None) as advance:
        for rows in embedder._stream(texts, embedder._choose_prompt(prompt_name, prompt), advance):
            yield _finished(rows, dimensions, normalize)


def _finished(rows: Vectors, dimensions: int, normalize: bool) -> Vectors:
    """Keep the first dimensions of each vector, and then normalize it if that is asked for."""
    vectors = rows if dimensions == rows.shape[1] else rows[:, :dimensions].copy()
    return normalized(vectors) if normalize else vectors
