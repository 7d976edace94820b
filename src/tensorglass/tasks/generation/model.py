"""Defines `tg.LanguageModel`, the public class that compiles or loads a language model and generates text with it."""

import math
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorglass.api.engine import Engine, core_of
from tensorglass.api.loading import load_engine
from tensorglass.engine.files import open_file, path_of_rank
from tensorglass.errors import FileError, OptionError, UnsupportedSystem
from tensorglass.options import Options
from tensorglass.program.container import Section
from tensorglass.program.engine_file import LANGUAGE, SPEECH
from tensorglass.system.cores import available_cores
from tensorglass.system.files import Path
from tensorglass.tasks.arguments import check_count, to_python
from tensorglass.tasks.driver import Driver
from tensorglass.tasks.generation.batcher import MAX_BATCH_TOKENS, GenerationBatcher
from tensorglass.tasks.generation.cache_arrays import is_cache_array
from tensorglass.tasks.generation.description import Description
from tensorglass.tasks.generation.detokenizer import whole_text
from tensorglass.tasks.generation.engine_pair import EnginePair
from tensorglass.tasks.generation.model_options import check_revision, choose_cache_dtype
from tensorglass.tasks.generation.model_runner import ModelRunner
from tensorglass.tasks.generation.prompts import check_tokens, is_batch
from tensorglass.tasks.generation.ranks import Ranks
from tensorglass.tasks.generation.reading import AnswerForm
from tensorglass.tasks.generation.request import Request
from tensorglass.tasks.generation.sequence import Sequence
from tensorglass.tasks.generation.settings import NEW_TOKENS, check_generation_config
from tensorglass.tasks.generation.submission import SequenceMaker
from tensorglass.tasks.generation.usage import Queue, Usage
from tensorglass.tasks.loop import RequestLoop
from tensorglass.tasks.task import Task

CACHE_BYTES = 1 << 30
TIMEOUT_SECONDS = 60


class _Serving(NamedTuple):
    """The options that a model takes whether it is compiled or loaded."""

    cache_bytes: int
    max_batch_tokens: int
    uses_model_config: bool
    max_requests: int | None

    @staticmethod
    def parse(
        cache_bytes: Any, max_batch_tokens: Any, timeout: Any, generation_config: Any, max_requests: Any
    ) -> "_Serving":
        if not (isinstance(timeout, numbers.Real) and 0 < float(timeout) < math.inf):
            raise OptionError(f"timeout should be a positive number of seconds, not {timeout!r}.")
        return _Serving(
            cache_bytes=check_count("cache_bytes", cache_bytes),
            max_batch_tokens=check_count("max_batch_tokens", max_batch_tokens),
            uses_model_config=check_generation_config(generation_config),
            max_requests=None if max_requests is None else check_count("max_requests", max_requests),
        )


class LanguageModel(Task):
    """A causal language model or an encoder-decoder, which serves any number of requests at once, from any threads.

    Args:
        model: A Hugging Face name or folder, or a Transformers or PEFT model, which is left as it was.
        tokenizer: A name, a folder or a Transformers tokenizer. By default, the model's own, if it has one.
        cache_bytes: The budget for the KV cache, on each rank.
        cache_dtype: The type of the KV cache: "float32", "float16" or "int8". The default is float16 if
            `precision` is int8 or int4, and otherwise float32.
        max_batch_tokens: The most tokens in one iteration. `memory_limit` may lower it. A longer prompt is
            prefilled in chunks.
        timeout: The most seconds that a rank waits for another, once all have started.
        calibration: Texts, or lists of token ids, by which int4 weights are rounded with less harm.
        revision: The branch, tag or commit of a model that is given by its name on the hub.
        generation_config: With "model", a request's defaults are those of the model's generation configuration.
        max_requests: If set, a call that would leave more requests unfinished than this raises `QueueFull`.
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
        cache_dtype: str | None = None,
        calibration: Any = None,
        revision: str | None = None,
        generation_config: str | None = None,
        max_requests: int | None = None,
        **options: Any,
    ) -> None:
        serving = _Serving.parse(cache_bytes, max_batch_tokens, timeout, generation_config, max_requests)
        shards = check_count("tensor_parallel", tensor_parallel)
        stages = check_count("pipeline_parallel", pipeline_parallel)
        parsed = Options.parse(_with_threads_per_rank(options, shards * stages) | {"precision": precision})
        if calibration is not None and precision != "int4":
            raise OptionError("Only int4 is calibrated. Otherwise, name the layers to leave out in keep_float32.")
        check_revision(revision, model)
        cache_dtype = choose_cache_dtype(cache_dtype, parsed.precision)
        if isinstance(model, str | os.PathLike) and os.path.isfile(model):
            raise FileError(f"'{os.fspath(model)}' is a file. If it is a saved model, open it with tg.load.")
        try:
            from tensorglass.tasks.generation.compiling import compile_language_model
        except ModuleNotFoundError as error:
            raise UnsupportedSystem(f"Compiling a language model needs the package {error.name}.") from None
        ranks = _join_ranks(shards, stages, timeout)
        engine, description = compile_language_model(
            model, tokenizer, parsed, ranks, cache_dtype, calibration, revision
        )
        self._start(engine, description, ranks, serving)

    @classmethod
    def load(
        cls,
        path: Path,
        trust_code: bool = True,
        *,
        cache_bytes: int = CACHE_BYTES,
        max_batch_tokens: int = MAX_BATCH_TOKENS,
        timeout: float = TIMEOUT_SECONDS,
        cache_dtype: str | None = None,
        generation_config: str | None = None,
        max_requests: int | None = None,
        **options: Any,
    ) -> "LanguageModel":
        """Load a language model that `save` wrote. Unless it is split over ranks, this needs no PyTorch."""
        serving = _Serving.parse(cache_bytes, max_batch_tokens, timeout, generation_config, max_requests)
        file = open_file(path)
        if SPEECH in file.container.sections:
            raise FileError(f"'{file.container.name}' is a transcriber, which reads sound. Open it with tg.load.")
        description = Description.read(file)
        ranks = _join_ranks(description.tensor_parallel, description.pipeline_parallel, timeout)
        if ranks.rank != description.rank:
            raise FileError(
                f"'{file.container.name}' is rank {description.rank}'s share, and this is rank {ranks.rank}."
            )
        options = _with_threads_per_rank(options, ranks.shards * ranks.stages)
        if description.encoder:
            engine: Engine = EnginePair.load(file, trust_code, options)
        else:
            engine = load_engine(file, trust_code, options, ranks.groups)
        loaded = cls.__new__(cls)
        loaded._start(engine, description, ranks, serving)
        if cache_dtype not in (None, loaded.cache_dtype):
            raise OptionError(
                f"A saved model keeps the cache_dtype that it was compiled with, here {loaded.cache_dtype}."
            )
        return loaded

    def _start(self, engine: Engine, description: Description, ranks: Ranks, serving: _Serving) -> None:
        """Set up the tokenizer, the KV cache and the scheduler around an engine that was compiled or loaded."""
        self._engine = engine
        self._description = description
        self._runner = ModelRunner(engine, description, ranks, serving.cache_bytes)
        self._batcher = GenerationBatcher(self._runner, ranks, serving.max_batch_tokens)
        self._loop = RequestLoop(self._batcher, serving.max_requests)
        self._driver = Driver(self._loop) if ranks.count == 1 else None
        self._maker = SequenceMaker(description, self._runner.layout, serving.uses_model_config)

    def save(self, path: Path) -> None:
        """Write the compiled model and its tokenizer to one file.

        With several ranks each writes its own, such as `model.rank0.tg` for `model.tg`.
        """
        description = self._description
        if description.tensor_parallel * description.pipeline_parallel > 1 and isinstance(path, str | os.PathLike):
            path = path_of_rank(path, description.rank)
        super().save(path)

    def generate(self, prompts: Any, max_new_tokens: int | None = NEW_TOKENS, **settings: Any) -> Any:
        """Generate the continuation of a prompt, or of each in a list: text for text or a chat, and ids for ids.

        Args:
            max_new_tokens: By default 64. An encoder-decoder has its generation configuration's defaults, here and
                in the settings.
            settings: `temperature` (0 is greedy), `top_k`, `top_p`, `stop` (strings), `stop_tokens`,
                `skip_special_tokens`, `chat_variables`, `speculate`, and `seed`, which may be a list with one for
                each prompt. As in Transformers: `num_beams`, `length_penalty`, `early_stopping`,
                `no_repeat_ngram_size`, `min_length`, `decoder_start_token_id` and `forced_bos_token_id`.
                Before sampling: `repetition_penalty`, `presence_penalty`, `frequency_penalty`, `logit_bias`,
                `min_new_tokens`, `logits_callback` and `min_p`. One constraint: `json_schema`, `regex` or `grammar`.
                With `logprobs` or `tools` (and `tool_choice`, `parallel_tool_calls`) the result is an `Answer`, and
                with `n` a list of results. Also `generation_config`, `detokenize`, `continue_text` and `prefix_cache`.
        """
        prompts = to_python(prompts)
        seed = to_python(settings.pop("seed", None))
        batch = prompts if is_batch(prompts) else [prompts]
        seeds = seed if isinstance(seed, list | tuple) else [seed] * len(batch)
        if len(seeds) != len(batch):
            raise OptionError(f"There are {len(seeds)} seeds for {len(batch)} prompts.")
        settings["max_new_tokens"] = max_new_tokens
        if len(batch) > 1 and settings.get("request_id") is not None:
            raise OptionError("Each request needs an id of its own. To choose them, submit the prompts one by one.")
        # All are checked before any is queued.
        prepared = [self._prepare(prompt, seed=seed, **settings) for prompt, seed in zip(batch, seeds, strict=True)]
        answers = iter(self._run_to_completion([pair for pairs in prepared for pair in pairs]))
        results = [next(answers) if settings.get("n") is None else [next(answers) for _ in pairs] for pairs in prepared]
        return results if is_batch(prompts) else results[0]

    def submit(self, prompt: Any, max_new_tokens: int | None = NEW_TOKENS, **settings: Any) -> Any:
        """Queue one prompt and return its `Request` at once. It takes the settings of `generate`, and a `request_id`.

        The request advances whenever any thread waits for a request or calls `step`, and while one is awaited.
        With the setting `n`, this returns a list of that many requests.
        """
        sequences, requests = zip(*self._prepare(prompt, max_new_tokens=max_new_tokens, **settings), strict=True)
        try:
            self._loop.submit(*sequences)
        except BaseException:  # After an interrupt it may be queued, and nobody could wait for it or cancel it.
            self._loop.cancel(*sequences)
            raise
        return requests[0] if settings.get("n") is None else list(requests)

    def stream(self, prompt: Any, max_new_tokens: int | None = NEW_TOKENS, **settings: Any) -> Iterator[Any]:
        """Yield a prompt's continuation as it is generated, in pieces of text or as ids. Closing early cancels it."""
        (sequence, request), *others = self._prepare(prompt, max_new_tokens=max_new_tokens, **settings)
        if others:
            raise OptionError("A stream has one answer. For n of them, iterate over the requests that submit returns.")

        def pieces() -> Iterator[Any]:
            try:
                self._loop.submit(sequence)
                yield from request
            finally:
                request.cancel()

        return pieces()

    def step(self) -> bool:
        """Run one iteration for the queued requests. Returns False if no request needed one."""
        return self._loop.step()

    def logits(self, prompt: Any, answer: Any = None) -> NDArray[np.float32]:
        """Compute the next-token logits at each position of `prompt`, as an array `[position, vocabulary]`.

        An encoder-decoder's positions are its start token and each token of `answer`, which is text or ids.
        """
        sequence = self._maker.scoring(self._loop.new_id(), to_python(prompt), to_python(answer))
        self._run_to_completion([(sequence, Request(self._loop, self._driver, sequence, AnswerForm()))])
        return np.stack(sequence.logits or [])

    def decode(self, tokens: Any, skip_special_tokens: bool = True) -> str:
        """Turn token ids into text, as an answer's are."""
        tokenizer = self._maker.prompts.tokenizer
        ids = check_tokens(to_python(tokens), self._description.vocabulary)
        return whole_text(tokenizer, ids, skip_special_tokens)

    @property
    def context_length(self) -> int:
        """The most tokens in a prompt and its answer together: the model's limit, or the KV cache's if that is less.

        For an encoder-decoder it is the most in an answer, with its start token.
        """
        return self._maker.context_length

    @property
    def cache_dtype(self) -> str:
        """The type in which the KV cache is stored."""
        return self._runner.cache_dtype.label

    @property
    def has_chat_template(self) -> bool:
        return bool(self._description.chat_template)

    @property
    def usage(self) -> Usage:
        """How full the KV cache is, and how many iterations, prefix cache hits and preemptions there have been."""
        return self._batcher.usage

    @property
    def queue(self) -> Queue:
        """How many unfinished requests are running, and how many wait to start."""
        unfinished = self._loop.unfinished_count
        running = min(len(self._batcher.scheduler.running), unfinished)
        return Queue(running=running, waiting=unfinished - running)

    def __repr__(self) -> str:
        model = core_of(self._engine).specializations.model
        return f"<LanguageModel {model}: a context of {self.context_length:,} tokens>"

    def _sections(self) -> Mapping[str, bytes | Section]:
        encoder = self._engine.encoder_sections() if isinstance(self._engine, EnginePair) else {}
        return {LANGUAGE: self._description.encode(), **encoder}

    def _prepare(
        self, prompt: Any, /, request_id: int | str | None = None, **given: Any
    ) -> list[tuple[Sequence, Request]]:
        """Check and tokenize one prompt, and make a sequence and a request for each of its answers. None is queued."""
        if not isinstance(request_id, int | str | None):
            raise OptionError(f"request_id should be a whole number or a string, not {request_id!r}.")

        def id_of(number: int, count: int) -> int | str:
            if request_id is None:
                return self._loop.new_id()
            return request_id if count == 1 else f"{request_id}-{number}"

        sequences, form = self._maker.generating(id_of, to_python(prompt), given)
        return [(sequence, Request(self._loop, self._driver, sequence, form)) for sequence in sequences]

    def _run_to_completion(self, prepared: list[tuple[Sequence, Request]]) -> list[Any]:
        """Queue requests and return all their results. If one fails or the wait is interrupted, cancel the rest."""
        sequences = [sequence for sequence, _ in prepared]
        try:
            self._loop.submit(*sequences)
            return [request.result() for _, request in prepared]
        finally:
            self._loop.cancel(*sequences)

    def _names_or_default(self, names: Any, settings: Mapping[str, Any]) -> Any:
        """Choose the tensors to record: `names`, or by default the output and all inputs but the KV cache."""
        if names is not None or isinstance(self._engine, EnginePair):  # A pair has these defaults itself.
            return names
        default = []
        if settings.get("inputs", True):
            default += [name for name in core_of(self._engine).parameters.paths() if not is_cache_array(name)]
        if settings.get("outputs", True):
            default.append("output")
        return default


def _with_threads_per_rank(options: dict[str, Any], ranks: int) -> dict[str, Any]:
    """Default the option `threads` to an equal part of the cores, if torchrun put several ranks on this machine.

    Otherwise their spinning workers would compete for the same cores.
    """
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    if ranks == 1 or options.get("threads") is not None or not local_ranks.isdecimal():
        return options
    cores_per_rank = available_cores() // max(int(local_ranks), 1)
    return options | {"threads": max(1, cores_per_rank)}


def _join_ranks(shards: int, stages: int, timeout: float) -> Ranks:
    """Connect to the other ranks, if the model is split over several. Only then is PyTorch needed."""
    if shards == stages == 1:
        return Ranks()
    from tensorglass.tasks.generation.distributed import DistributedRanks

    return DistributedRanks(shards, stages, timeout)
