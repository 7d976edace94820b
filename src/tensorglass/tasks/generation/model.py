"""`tg.LanguageModel`."""

import math
import numbers
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorglass.api.engine import Engine, core_of
from tensorglass.api.loading import load_engine
from tensorglass.api.saving import save_engine
from tensorglass.engine.files import open_file, path_of_rank
from tensorglass.engine.report import Report
from tensorglass.errors import FileError, OptionError, UnsupportedSystem
from tensorglass.ir.paging import PAGE
from tensorglass.options import Options
from tensorglass.program.engine_file import LANGUAGE
from tensorglass.system.cores import available_cores
from tensorglass.system.files import Path
from tensorglass.tasks.generation import prompts as forms
from tensorglass.tasks.generation.description import Description
from tensorglass.tasks.generation.loop import Loop
from tensorglass.tasks.generation.ranks import Ranks
from tensorglass.tasks.generation.request import Request
from tensorglass.tasks.generation.sampling import Sampler
from tensorglass.tasks.generation.sequence import Sequence
from tensorglass.tasks.generation.settings import Settings, check_count
from tensorglass.tasks.generation.stepper import CACHES, Stepper
from tensorglass.tasks.generation.text import TextStream, Tokenizer

if TYPE_CHECKING:
    from tensorglass.debug.recording import Recording

CACHE_BYTES, MAX_BATCH_TOKENS, TIMEOUT_SECONDS = 1 << 30, 288, 60


class Usage(NamedTuple):
    """`shared_tokens` were found in the cache. `preemptions` counts the times that a request gave its pages up."""

    pages: int
    pages_held: int
    page_bytes: int
    iterations: int
    shared_tokens: int
    preemptions: int


class LanguageModel:
    """A causal language model that serves any number of requests at once, from any threads.

    Args:
        model: A Hugging Face name or folder, or a Transformers model, which is left as it was.
        tokenizer: A name, a folder or a Transformers tokenizer. By default, the model's own, if it has one.
        cache_bytes: The budget for keys and values, on each rank.
        max_batch_tokens: The most tokens in one iteration. A longer prompt is read in chunks.
        timeout: The most seconds that a rank waits for another, once all have started.
        options: As for `tg.compile`.
    """

    def __init__(
        self,
        model: Any,
        precision: str = "float32",
        *,
        tokenizer: Any = None,
        cache_bytes: int = CACHE_BYTES,
        max_batch_tokens: int = MAX_BATCH_TOKENS,
        tensor_parallel: int = 1,
        pipeline_parallel: int = 1,
        timeout: float = TIMEOUT_SECONDS,
        **options: Any,
    ) -> None:
        _check_serving(cache_bytes, max_batch_tokens, timeout)
        shards, stages = (
            check_count("tensor_parallel", tensor_parallel),
            check_count("pipeline_parallel", pipeline_parallel),
        )
        parsed = Options.parse(_sharing_cores(options, shards * stages) | {"precision": precision})
        if parsed.calibration is not None:
            raise OptionError("A LanguageModel is not calibrated. Name the layers to leave out in keep_float32.")
        if isinstance(model, str | os.PathLike) and os.path.isfile(model):
            raise FileError(f"'{os.fspath(model)}' is a file. If it is a saved model, open it with tg.load.")
        try:
            from tensorglass.tasks.generation.compiling import compile_language_model
        except ModuleNotFoundError as error:
            raise UnsupportedSystem(f"Compiling a language model needs the package {error.name}.") from None
        ranks = _join_ranks(shards, stages, timeout)
        self._start(*compile_language_model(model, tokenizer, parsed, ranks), ranks, cache_bytes, max_batch_tokens)

    @classmethod
    def load(
        cls,
        path: Path,
        trust_code: bool = True,
        *,
        cache_bytes: int = CACHE_BYTES,
        max_batch_tokens: int = MAX_BATCH_TOKENS,
        timeout: float = TIMEOUT_SECONDS,
        **options: Any,
    ) -> "LanguageModel":
        """Open what `save` wrote. Unless the model is split over ranks, this needs no PyTorch."""
        _check_serving(cache_bytes, max_batch_tokens, timeout)
        description = Description.read(file := open_file(path))
        ranks = _join_ranks(description.tensor_parallel, description.pipeline_parallel, timeout)
        if ranks.rank != description.rank:
            raise FileError(
                f"'{file.container.name}' is rank {description.rank}'s share, and this is rank {ranks.rank}."
            )
        engine = load_engine(file, trust_code, _sharing_cores(options, ranks.shards * ranks.stages), ranks.groups)
        (loaded := cls.__new__(cls))._start(engine, description, ranks, cache_bytes, max_batch_tokens)
        return loaded

    def _start(self, engine: Engine, description: Description, ranks: Ranks, cache_bytes: int, batch: int) -> None:
        self._engine, self._description, self._tokenizer = engine, description, Tokenizer(description)
        stepper = Stepper(engine, description, ranks, int(cache_bytes))
        self._loop = Loop(stepper, int(batch), is_alone=ranks.shards == ranks.stages == 1)

    def save(self, path: Path) -> None:
        """One file, with the tokenizer. Each rank of several writes its own, as `model.rank0.tg` for `model.tg`."""
        description = self._description
        if description.tensor_parallel * description.pipeline_parallel > 1 and isinstance(path, str | os.PathLike):
            path = path_of_rank(path, description.rank)
        save_engine(path, core_of(self._engine), {LANGUAGE: description.encode()})

    def generate(self, prompts: Any, max_new_tokens: int = Settings.max_new_tokens, **settings: Any) -> Any:
        """What follows a prompt, or each of a list of them: text for text or a chat, and ids for ids.

        Args:
            settings: `temperature` (0 is greedy), `top_k`, `top_p`, `stop` (strings), `stop_tokens`, and `seed`, which
                may be a list with one for each prompt.
        """
        prompts, seed = forms.as_plain(prompts), forms.as_plain(settings.pop("seed", None))
        listed = prompts if forms.is_several(prompts) else [prompts]
        seeds = seed if isinstance(seed, list | tuple) else [seed] * len(listed)
        if len(seeds) != len(listed):
            raise OptionError(f"There are {len(seeds)} seeds for {len(listed)} prompts.")
        settings["max_new_tokens"] = max_new_tokens
        # All are checked before any is queued.
        prepared = [self._prepare(x, seed=own, **settings) for x, own in zip(listed, seeds, strict=True)]
        results = self._finish(prepared)
        return results if forms.is_several(prompts) else results[0]

    def submit(self, prompt: Any, max_new_tokens: int = Settings.max_new_tokens, **settings: Any) -> Request:
        """Queue one prompt, with the settings of `generate` and a `request_id`. It advances while any thread waits."""
        sequence, request = self._prepare(prompt, max_new_tokens=max_new_tokens, **settings)
        self._loop.queue(sequence)
        return request

    def stream(self, prompt: Any, max_new_tokens: int = Settings.max_new_tokens, **settings: Any) -> Iterator[Any]:
        """As iterating over `submit`'s result, but the request is cancelled if the loop is left early."""
        sequence, request = self._prepare(prompt, max_new_tokens=max_new_tokens, **settings)

        def pieces() -> Iterator[Any]:
            self._loop.queue(sequence)
            try:
                yield from request
            finally:
                request.cancel()

        return pieces()

    def step(self) -> bool:
        """Run one iteration. False if no request needed one."""
        return self._loop.step()

    def logits(self, prompt: Any) -> NDArray[np.float32]:
        """For the token after each of the prompt's, as `[position, vocabulary]`."""
        sequence, request = self._prepare(prompt)
        sequence.logits, sequence.finish_reason = [], None
        self._finish([(sequence, request)])
        return np.stack(sequence.logits)

    def record(self, names: Any = None, **settings: Any) -> "AbstractContextManager[Recording]":
        """As `Engine.record`, for each iteration. By default it keeps the output, and the inputs but the cache."""
        return self._engine.record(self._or_ends(names, settings), **settings)

    def dump(self, folder: Path, names: Any = None, **settings: Any) -> "AbstractContextManager[Recording]":
        return self._engine.dump(folder, self._or_ends(names, settings), **settings)

    def save_report(self, path: Path, profile: Any = None) -> None:
        self._engine.save_report(path, profile=profile)

    @property
    def report(self) -> Report:
        return self._engine.report

    @property
    def tensor_names(self) -> list[str]:
        return self._engine.tensor_names

    @property
    def context_length(self) -> int:
        """The most tokens in a prompt and its answer together: the model's limit, or the cache's if that is less."""
        return int(min(self._description.context_length or math.inf, self._loop.stepper.pages * PAGE))

    @property
    def has_chat_template(self) -> bool:
        return bool(self._description.chat_template)

    @property
    def usage(self) -> Usage:
        stepper, scheduler = self._loop.stepper, self._loop.scheduler
        pages = stepper.pages, stepper.pages - scheduler.pool.available, stepper.page_bytes
        return Usage(*pages, stepper.iterations, scheduler.shared_tokens, scheduler.preemptions)

    def __repr__(self) -> str:
        model = core_of(self._engine).specializations.model
        return f"<LanguageModel {model}: a context of {self.context_length:,} tokens>"

    def __reduce__(self) -> Any:
        raise TypeError("A LanguageModel holds machine code and can't be pickled or copied. Use save and tg.load.")

    def _prepare(self, prompt: Any, /, request_id: int | str | None = None, **given: Any) -> tuple[Sequence, Request]:
        if not isinstance(request_id, int | str | None):
            raise OptionError(f"request_id should be a whole number or a string, not {request_id!r}.")
        settings, prompt, model, limit = (
            Settings.parse(given),
            forms.as_plain(prompt),
            self._description,
            self.context_length,
        )
        limit_name = "the context length" if limit == model.context_length else "what cache_bytes holds, a context"
        tokens = forms.tokens_of(prompt, self._tokenizer, settings.chat_variables, model.vocabulary, limit, limit_name)
        if not all(0 <= token < model.vocabulary for token in settings.stop_tokens or ()):
            raise OptionError(f"stop_tokens should be from 0 to {model.vocabulary - 1}, not {settings.stop_tokens}.")
        sequence = Sequence(
            self._loop.new_id() if request_id is None else request_id,
            tokens,
            len(tokens),
            min(len(tokens) + settings.max_new_tokens, limit),
            frozenset(model.stop_tokens if settings.stop_tokens is None else settings.stop_tokens),
            Sampler(settings),
            TextStream(self._tokenizer, tokens, tuple(settings.stop))
            if forms.is_text(prompt) or settings.stop
            else None,
        )
        sequence.fingerprint = settings.fingerprint()
        sequence.finish_reason = "length" if sequence.max_length == len(tokens) else None
        return sequence, Request(self._loop, sequence, forms.is_text(prompt))

    def _finish(self, prepared: list[tuple[Sequence, Request]]) -> list[Any]:
        try:
            self._loop.queue(*(sequence for sequence, _ in prepared))
            return [request.result() for _, request in prepared]
        finally:
            for _, request in prepared:
                request.cancel()

    def _or_ends(self, names: Any, settings: Mapping[str, Any]) -> Any:
        inputs = [name for name in core_of(self._engine).parameters.paths() if name not in CACHES]
        return (
            inputs * settings.get("inputs", True) + ["output"] * settings.get("outputs", True)
            if names is None
            else names
        )


def _check_serving(cache_bytes: Any, max_batch_tokens: Any, timeout: Any) -> None:
    check_count("cache_bytes", cache_bytes)
    check_count("max_batch_tokens", max_batch_tokens)
    if not (isinstance(timeout, numbers.Real) and 0 < float(timeout) < math.inf):
        raise OptionError(f"timeout should be a positive number of seconds, not {timeout!r}.")


def _sharing_cores(options: dict[str, Any], ranks: int) -> dict[str, Any]:
    """Ranks that torchrun put on one machine divide its cores, or their spinning threads would fight."""
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
    if ranks == 1 or options.get("threads") is not None or not neighbours.isdecimal():
        return options
    return options | {"threads": max(1, available_cores() // max(int(neighbours), 1))}


def _join_ranks(shards: int, stages: int, timeout: float) -> Ranks:
    """Meet the other ranks, if the model is split. Only then is PyTorch needed."""
    if shards == stages == 1:
        return Ranks()
    from tensorglass.tasks.generation.distributed import DistributedRanks

    return DistributedRanks(shards, stages, timeout)
