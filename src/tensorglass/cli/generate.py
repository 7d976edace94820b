"""Stream a language model's answer to a prompt, then print its speed."""

import argparse
import json
import os
import sys
import time
from pathlib import Path
from typing import Any, get_args

from tensorglass.cli.cached_models import open_through_cache
from tensorglass.cli.language_models import add_calibration_flag
from tensorglass.cli.terminal import add_json_flag, check_output, positive, progress, show, without_controls
from tensorglass.cli.text_files import read_text
from tensorglass.errors import OptionError
from tensorglass.events.requests import rank
from tensorglass.ir.operators import Precision
from tensorglass.ir.paging import CACHE_DTYPES
from tensorglass.tasks.generation.answer import Logprob
from tensorglass.tasks.generation.model import CACHE_BYTES, LanguageModel
from tensorglass.tasks.generation.settings import Settings

_SETTINGS: tuple[str, ...] = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop", "speculate")
_SETTINGS += ("num_beams", "length_penalty", "no_repeat_ngram_size", "min_length", "forced_bos_token_id")
_SETTINGS += ("min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "min_new_tokens")
_SETTINGS += ("generation_config", "regex", "logprobs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or folder, or a saved model")
    parser.add_argument(
        "prompt", metavar="PROMPT", help="a user's message if the model has a chat template; - reads it"
    )
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    parser.add_argument("--revision", help="the branch, tag or commit of a model on the hub (default: main)")
    parser.add_argument("--precision", choices=get_args(Precision), help="(default: float32)")
    add_calibration_flag(parser)
    parser.add_argument("-n", "--max-new-tokens", type=positive, default=256, help="(default: 256)")
    parser.add_argument(
        "--temperature", type=float, help="(default: 0, which is greedy, or 1 with --top-k and the like)"
    )
    parser.add_argument("--top-k", type=positive)
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--min-p", type=float, help="drop tokens below this fraction of the likeliest's probability")
    parser.add_argument("--seed", type=int)
    _add_penalty_flags(parser)
    _add_constraint_flags(parser)
    parser.add_argument("--generation-config", choices=["model"], help="take the model's own defaults")
    parser.add_argument("--logprobs", type=int, metavar="N", help="with --json, for each token and N alternatives")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    parser.add_argument("--speculate", action="store_true", help="the same answer, sooner where it repeats the prompt")
    parser.add_argument("--num-beams", type=positive, help="(default: 1, or an encoder-decoder's own)")
    parser.add_argument("--length-penalty", type=float, help="with beams, a larger one favours longer answers")
    parser.add_argument("--no-repeat-ngram-size", type=int, metavar="N", help="never repeat N tokens in a row")
    parser.add_argument("--min-length", type=int, help="the fewest tokens before the end, as in Transformers")
    parser.add_argument("--forced-bos-token-id", type=int, metavar="ID", help="a translation's language token")
    parser.add_argument(
        "--cache-bytes", type=positive, default=CACHE_BYTES, help="for keys and values (default: 1 GiB)"
    )
    parser.add_argument(
        "--cache-dtype", choices=list(CACHE_DTYPES), help="(default: float16 for int8 and int4, and otherwise float32)"
    )
    parser.add_argument("--threads", type=positive, help="(default: the cores available)")
    parser.add_argument("--tensor-parallel", type=positive, help="under torchrun, the ranks that share each layer")
    parser.add_argument("--pipeline-parallel", type=positive, help="under torchrun, the stages")
    parser.add_argument("--save", metavar="FILE", help="also save the compiled model, which then needs no PyTorch")
    parser.add_argument("--no-trust-code", action="store_true", help="compile a saved model's graph again")
    add_json_flag(parser)


def _add_penalty_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repetition-penalty", type=float, help="above 1, makes repeats less likely")
    parser.add_argument("--presence-penalty", type=float, help="taken off the logit of each token in the answer")
    parser.add_argument("--frequency-penalty", type=float, help="the same, for each time that it is in the answer")
    parser.add_argument(
        "--logit-bias", type=_bias, action="append", metavar="ID=BIAS", help="add to a token's logit; may be repeated"
    )
    parser.add_argument("--min-new-tokens", type=int, help="the fewest tokens before the end")


def _add_constraint_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--json-schema", metavar="SCHEMA", help="answer in JSON; a schema's file, or the schema itself")
    group.add_argument("--regex", metavar="PATTERN", help="the whole answer matches this")
    group.add_argument("--grammar", metavar="FILE", help="the answer follows this grammar, in Lark's syntax or GBNF")


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"should be a token's id and a number, as in 13=-5, not '{text}'") from None


def _settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Collect the request's settings, and check them before the model is compiled."""
    settings = {name: getattr(arguments, name) for name in _SETTINGS}
    if arguments.logit_bias:
        settings["logit_bias"] = dict(arguments.logit_bias)
    if arguments.grammar is not None:
        settings["grammar"] = read_text(arguments.grammar)
    if (schema := arguments.json_schema) is not None:
        try:
            settings["json_schema"] = json.loads(schema if schema.lstrip().startswith("{") else read_text(schema))
        except (json.JSONDecodeError, RecursionError) as error:
            raise OptionError(f"The schema in --json-schema is not JSON: {error}.") from None
    if arguments.logprobs is not None and not arguments.json:
        raise OptionError("Log-probabilities are printed only as JSON. Add --json.")
    Settings.parse(settings)
    return settings


def run(arguments: argparse.Namespace) -> int:
    settings = _settings(arguments)
    text = read_text("-") if arguments.prompt == "-" else arguments.prompt
    if arguments.save:
        check_output(arguments.save)
    with progress() as stage:
        stage(f"Preparing {arguments.model}")
        model, cached_engine = _open(arguments)
        if arguments.save:
            model.save(arguments.save)
    is_chat = model.has_chat_template and not arguments.raw
    is_shown = rank() == 0 and not arguments.json
    request = model.submit([{"role": "user", "content": text}] if is_chat else text, **settings)
    start = time.perf_counter()
    while not request.tokens and model.step():
        pass
    first = time.perf_counter()
    is_all_at_once = len(request.tokens) > 1  # As beam search gives them.
    for part in request.updates():
        if is_shown:
            print(without_controls(part.text), end="", flush=True)
    read = len(request.prompt_tokens)
    made = len(request.tokens)
    prefill_rate = read / (first - start)
    decode_rate = made / (first - start) if is_all_at_once else max(made - 1, 0) / (time.perf_counter() - first)
    if is_shown:
        print(flush=True)
        if request.finish_reason == "length":
            limit = "--max-new-tokens" if made == arguments.max_new_tokens else f"the context of {model.context_length}"
            print(f"The answer was cut off by {limit}.", file=sys.stderr)
        print(
            f"Prompt: {read} tokens, {prefill_rate:.1f} tokens/s. Answer: {made} tokens, {decode_rate:.1f} tokens/s.",
            file=sys.stderr,
        )
    elif rank() == 0:
        answer = request.answer
        facts: dict[str, Any] = {
            "text": answer.text,
            "tokens": request.tokens,
            "finish_reason": request.finish_reason,
            "prompt_tokens": read,
            "cached_engine": cached_engine and str(cached_engine),
        }
        if arguments.logprobs is not None:
            facts["logprobs"] = [_logprob_facts(x) | {"top": [*map(_logprob_facts, x.top)]} for x in answer.logprobs]
        show(arguments, facts | {"prompt_tokens_per_second": prefill_rate, "tokens_per_second": decode_rate}, [])
    return 0


def _logprob_facts(found: Logprob) -> dict[str, Any]:
    return {"token": found.token, "text": found.text, "logprob": found.logprob}


def _open(arguments: argparse.Namespace) -> tuple[LanguageModel, Path | None]:
    """Load a saved language model, or open one by name. Also gives where the cache has its engine, if it has."""
    names = ("precision", "cache_bytes", "cache_dtype", "threads", "tensor_parallel", "pipeline_parallel")
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    if os.path.isfile(arguments.model) or arguments.model.endswith(".tg"):
        if arguments.tensor_parallel or arguments.pipeline_parallel:
            raise OptionError("A saved model keeps the ranks that it was compiled for.")
        if arguments.calibration is not None:
            raise OptionError("A saved model is already rounded. Calibrate the original, and save that.")
        if arguments.revision is not None:
            raise OptionError("--revision is for a model on the hub, and this is a saved model.")
        return LanguageModel.load(arguments.model, not arguments.no_trust_code, **given), None
    calibration = None if arguments.calibration is None else read_text(arguments.calibration)
    options = {"precision": "float32", "calibration": calibration, "revision": arguments.revision} | given
    return open_through_cache(arguments.model, options, not arguments.no_trust_code)
