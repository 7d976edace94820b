"""Checks a prompt and its settings, and makes the sequences that the scheduler runs for them."""

import bisect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorglass.errors import OptionError, TensorglassWarning, UnsupportedSystem
from tensorglass.ir.paging import PAGE
from tensorglass.system.locks import Lock
from tensorglass.tasks.generation.beams import BeamSearch
from tensorglass.tasks.generation.chat.rendering import choose_template
from tensorglass.tasks.generation.description import Description
from tensorglass.tasks.generation.detokenizer import TextStream
from tensorglass.tasks.generation.generation_config import GenerationConfig
from tensorglass.tasks.generation.kv_cache import CacheLayout, pages_for
from tensorglass.tasks.generation.logprobs import TokenScorer
from tensorglass.tasks.generation.processor_order import first_free_position, processors_of
from tensorglass.tasks.generation.prompts import PromptEncoder, is_text
from tensorglass.tasks.generation.reading import AnswerForm
from tensorglass.tasks.generation.sampling import Sampler
from tensorglass.tasks.generation.sequence import Sequence
from tensorglass.tasks.generation.settings import NEW_TOKENS, Settings, check_generation_config
from tensorglass.tasks.generation.source import EncoderInput
from tensorglass.tasks.generation.token_bytes import TokenBytes
from tensorglass.tasks.generation.tool_calls.formats import MARKERS, format_of
from tensorglass.tasks.generation.tool_calls.offer import Offer
from tensorglass.tasks.generation.tool_calls.prompting import with_tools

if TYPE_CHECKING:
    from tensorglass.tasks.generation.constraints.matching import CompiledGrammar, GrammarCompiler

_ENCODER_DECODER_SETTINGS = ("decoder_start_token_id", "forced_bos_token_id")


class SequenceMaker:
    """Turns one model's requests into sequences.

    Attributes:
        context_length: The most tokens in a sequence: the model's limit, or the KV cache's if that is less.
        prompts: Tokenizes prompts. For an encoder-decoder it has the encoder's limits.
    """

    def __init__(self, model: Description, layout: CacheLayout, uses_model_config: bool) -> None:
        self._model = model
        self._layout = layout
        encoder = model.encoder_config
        self._has_encoder = encoder is not None
        self._model_config = model.generation_config
        self._uses_model_config = uses_model_config or self._has_encoder
        self._has_warned = False
        self._grammars: GrammarCompiler | None = None
        self._grammars_lock = Lock()
        # An encoder's input and its answer each need a page at least.
        capacity = layout.max_length - (PAGE if self._has_encoder else 0)
        if capacity < 1:
            raise OptionError(
                f"cache_bytes is {layout.budget:,}, and a request takes at least two pages of {layout.page_bytes:,}."
            )
        self.context_length = min(model.context_length or capacity, capacity)
        if encoder is not None:
            model = replace(model, vocabulary=encoder.source_vocabulary, context_length=encoder.source_length)
        self.prompts = PromptEncoder(model, min(model.context_length or capacity, capacity))

    def generating(
        self, request_id: Callable[[int, int], int | str], prompt: Any, given: Mapping[str, Any]
    ) -> tuple[list[Sequence], AnswerForm]:
        """Make a sequence for each answer to `prompt`, with the `given` settings. `request_id(k, n)` names the kth."""
        config = self._config_for(given)
        settings = self._checked(Settings.parse(given, config.settings))
        offer = None
        if settings.tools is not None:
            offer = Offer.parse(settings.tools, settings.tool_choice, settings.parallel_tool_calls)
        form = AnswerForm(is_text(prompt) or settings.detokenize or offer is not None, offer)
        tokens = self._prompt_tokens(prompt, settings, offer)
        grammar = self._grammar(settings, offer)
        if grammar is not None:
            settings = replace(settings, stop_tokens=self._ends_of_constrained(settings))
        if grammar is not None or self._has_encoder:  # Such an answer is a text of its own.
            settings = replace(settings, continue_text=False)
        count = settings.n or 1
        sequences = [self._bare_sequence(request_id(k, count), tokens, settings, config) for k in range(count)]
        text_stream = None
        if form.is_text or settings.stop:
            text_stream = self._text_stream(sequences[0].tokens, settings, offer, is_constrained=grammar is not None)
        scorer = None
        if settings.logprobs is not None:
            scorer = TokenScorer(
                settings.logprobs, TokenBytes(self.prompts.tokenizer) if self._model.tokenizer else None
            )
        fingerprint = settings.fingerprint()
        for number, sequence in enumerate(sequences):
            sequence.text_stream = text_stream
            sequence.scorer = scorer
            sequence.fingerprint = fingerprint
            own = settings if settings.seed is None or not number else replace(settings, seed=settings.seed + number)
            self._set_sampler(sequence, own, config, grammar)
        return sequences, form

    def scoring(self, request_id: int | str, prompt: Any, answer: Any) -> Sequence:
        """Make the sequence that collects the logits at each of the decoder's positions, and generates nothing."""
        settings = Settings(decoder_start_token_id=self._model_config.settings.get("decoder_start_token_id"))
        sequence = self._bare_sequence(request_id, self.prompts.encode(prompt, {}), settings, GenerationConfig())
        tokens = sequence.tokens
        if answer is not None:
            if sequence.source is None:
                raise OptionError(
                    "Only an encoder-decoder takes an answer. Otherwise, put it at the end of the prompt."
                )
            room = min(self.context_length, self._layout.max_length - pages_for(sequence.source.length) * PAGE)
            tokens = tokens + (PromptEncoder(self._model, room - 1).encode(answer, {}) if len(answer) else [])
        return replace(sequence, tokens=tokens, prompt_length=len(tokens), logits=[], finish_reason=None)

    def _config_for(self, given: Mapping[str, Any]) -> GenerationConfig:
        """Choose a request's defaults. The first to leave out something that the model asks for gets a warning."""
        config = self._model_config
        if check_generation_config(given.get("generation_config")) or self._uses_model_config:
            self._warn_once(config.unsupported, "which Tensorglass does not apply")
            return config
        self._warn_once(config.penalties_and_bans(given), "which only generation_config='model' applies")
        return GenerationConfig()

    def _warn_once(self, names: list[str], consequence: str) -> None:
        if names and not self._has_warned:
            self._has_warned = True
            message = f"The model's generation configuration sets {', '.join(names)}, {consequence}."
            warnings.warn(message, TensorglassWarning, stacklevel=2)

    def _prompt_tokens(self, prompt: Any, settings: Settings, offer: Offer | None) -> list[int]:
        """Tokenize a prompt. A chat shows the tools that may be called, and a string is the caller's to write."""
        variables = settings.chat_variables
        if offer is not None and is_text(prompt) and not isinstance(prompt, str):
            if variables.get("tools") is not None:
                raise OptionError("The tools are given twice: as tools, and in chat_variables.")
            prompt, further = with_tools(prompt, offer.tools if offer.parameters else [], self._tool_template(settings))
            variables = {**variables, **further}
        return self.prompts.encode(prompt, variables)

    def _tool_template(self, settings: Settings) -> str:
        """Return the source of the template for a chat with tools, or an empty string if there is none."""
        model = self._model
        requested = settings.chat_variables.get("chat_template")
        if requested is None and not model.chat_template and "tool_use" not in model.named_chat_templates:
            return ""
        return choose_template(model, requested, has_tools=True)

    def _bare_sequence(
        self, request_id: int | str, tokens: list[int], settings: Settings, config: GenerationConfig
    ) -> Sequence:
        """Make a greedy sequence for a prompt's `tokens`, with its limits and nothing else."""
        source = None
        if self._has_encoder:
            source = EncoderInput(np.array(tokens, np.int64), len(tokens))
            tokens = [self._start_token(settings)]
        if settings.max_new_tokens is NEW_TOKENS and config.max_length > len(tokens):
            settings = replace(settings, max_new_tokens=config.max_length - len(tokens))
        max_length = self._max_length(len(tokens), source, settings)
        return Sequence(
            id=request_id,
            tokens=list(tokens),
            prompt_length=len(tokens),
            max_length=max_length,
            stop_tokens=frozenset(self._model.stop_tokens if settings.stop_tokens is None else settings.stop_tokens),
            sampler=Sampler(Settings()),
            speculates=settings.speculate and settings.num_beams == 1,
            source=source,
            reads_prefix_cache=settings.prefix_cache,
            finish_reason="length" if max_length == len(tokens) else None,
        )

    def _set_sampler(
        self, sequence: Sequence, settings: Settings, config: GenerationConfig, grammar: "CompiledGrammar | None"
    ) -> None:
        """Give a sequence the sampler or the beam search that chooses its tokens."""
        constraint = None
        if grammar is not None:
            constraint = grammar.constraint(first_free_position(sequence.prompt_length, settings), sequence.stop_tokens)
        processors = processors_of(sequence, settings, config, self._model.vocabulary, constraint)
        sequence.sampler = Sampler(settings, processors)
        if settings.num_beams > 1:
            sequence.search = BeamSearch(settings, processors, config.renormalize_logits)

    def _grammar(self, settings: Settings, offer: Offer | None) -> "CompiledGrammar | None":
        """Compile what the answer must match, if anything."""
        if not settings.constraint_name and not (offer and (offer.must_call or offer.is_strict)):
            return None
        try:
            from tensorglass.tasks.generation.constraints.matching import GrammarCompiler
            from tensorglass.tasks.generation.request_grammar import compile_request_grammar
        except ModuleNotFoundError as error:
            raise UnsupportedSystem(
                f"Constrained output needs the package {error.name}. Install Tensorglass's extra 'constraints'."
            ) from None
        with self._grammars_lock.held:  # Many requests may come at once, and to index the vocabulary is slow.
            if self._grammars is None:
                self._grammars = GrammarCompiler(self.prompts.tokenizer, self._model.vocabulary)
        form = format_of(self._tool_template(settings) if offer else "")
        return compile_request_grammar(self._grammars, settings, offer, form)

    def _ends_of_constrained(self, settings: Settings) -> list[int]:
        """List the tokens that may end a constrained answer. It needs one, so the tokenizer's is the last resort."""
        model = self._model
        tokenizer_end = self.prompts.tokenizer.id_of(model.special_tokens.get("eos_token", ""))
        for tokens in settings.stop_tokens or (), model.stop_tokens, [tokenizer_end]:
            if known := [token for token in tokens if token is not None and 0 <= token < model.vocabulary]:
                return known
        raise OptionError("A constrained answer needs a token to end with, and the model has none. Pass stop_tokens.")

    def _text_stream(
        self, prompt: list[int], settings: Settings, offer: Offer | None, is_constrained: bool
    ) -> TextStream:
        tokenizer = self.prompts.tokenizer
        markers = MARKERS if offer and offer.parameters else ()
        kept = {token for marker in markers if (token := tokenizer.id_of(marker)) is not None}
        return TextStream.start(tokenizer, prompt, settings, kept, is_exact=is_constrained or bool(markers))

    def _checked(self, settings: Settings) -> Settings:
        """Raise `OptionError` for a setting that does not suit this model."""
        highest = self._model.vocabulary - 1
        if not all(0 <= token <= highest for token in settings.stop_tokens or ()):
            raise OptionError(f"stop_tokens should be from 0 to {highest}, not {settings.stop_tokens}.")
        if max(settings.logit_bias or (), default=0) > highest:
            raise OptionError(f"The ids in logit_bias should be from 0 to {highest}.")
        for name in _ENCODER_DECODER_SETTINGS:
            token = getattr(settings, name)
            if token is not None and not self._has_encoder:
                raise OptionError(f"{name} is only for encoder-decoders. End the prompt with that token instead.")
            if token is not None and token > highest:
                raise OptionError(f"{name} should be from 0 to {highest}, not {token}.")
        return settings

    def _start_token(self, settings: Settings) -> int:
        if settings.decoder_start_token_id is None:
            raise OptionError(
                "The model does not say which token its decoder starts with. Pass decoder_start_token_id."
            )
        return settings.decoder_start_token_id

    def _max_length(self, prompt_length: int, source: EncoderInput | None, settings: Settings) -> int:
        """Find the length at which generation ends. Alone, a request must fit the KV cache with all its beams."""
        layout = self._layout
        wanted = min(prompt_length + settings.max_new_tokens, self.context_length)
        room = layout.budget - (pages_for(source.length) * layout.page_bytes if source else 0)
        # Beams that are computed again with other RoPE frequencies may each have their own copy of the prompt.
        shared = 0 if self._model.long_rope_recomputes else prompt_length

        def needed(length: int) -> int:
            return layout.bytes_for(length, settings.num_beams, shared)

        if wanted == prompt_length or needed(wanted) <= room:
            return wanted
        fitting = bisect.bisect_right(range(prompt_length + 1, wanted), room, key=needed)
        if not fitting:
            raise OptionError(
                f"cache_bytes has room for {room:,} bytes, and {settings.num_beams} beams of this prompt take at least "
                f"{needed(prompt_length + 1):,}."
            )
        return prompt_length + fitting
