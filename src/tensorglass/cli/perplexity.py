"""Measure what a lower precision costs a language model on your text: perplexity and KL divergence from float32."""

import argparse
import math
import os
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from tensorglass.cli.language_models import add_calibration_flag, open_language_model
from tensorglass.cli.terminal import add_json_flag, positive, progress, show
from tensorglass.cli.text_files import read_text
from tensorglass.errors import OptionError
from tensorglass.ir.operators import Precision
from tensorglass.tasks.generation.model import LanguageModel
from tensorglass.tasks.generation.text_windows import WINDOW_TOKENS, windows_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or folder, which is run in float32")
    parser.add_argument("text", metavar="TEXT", help="a UTF-8 file, other than the one that calibrated the model")
    parser.add_argument("--precision", choices=get_args(Precision), help="of the model to measure (default: int4)")
    add_calibration_flag(parser)
    parser.add_argument("--saved", metavar="FILE", help="measure this saved model, in place of compiling one")
    parser.add_argument("--tokens", type=positive, default=8192, help="the most to read (default: 8192)")
    add_json_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    if os.path.isfile(arguments.model):
        raise OptionError("MODEL is the original's name or folder. Give a saved model with --saved.")
    if arguments.saved and (arguments.precision or arguments.calibration):
        raise OptionError("A saved model keeps the precision and the calibration that it was compiled with.")
    text = read_text(arguments.text)
    calibration = arguments.calibration and read_text(arguments.calibration)
    with progress() as stage:
        stage(f"Preparing {arguments.model} in float32")
        reference = open_language_model(arguments.model)
        _check_is_causal(reference, arguments.model)
        length = min(WINDOW_TOKENS, reference.context_length, arguments.tokens + 1)
        windows = windows_of(text, reference._maker.prompts.tokenizer.encode, length, arguments.tokens)
        stage("Preparing the model to measure")
        if arguments.saved:
            subject = LanguageModel.load(arguments.saved)
            _check_is_causal(subject, arguments.saved)
        else:
            subject = open_language_model(arguments.model, arguments.precision or "int4", calibration=calibration)
        stage("Reading the text")
        sums = sum(_measure(reference, subject, window) for window in windows)
    count = sum(len(window) - 1 for window in windows)
    reference_loss, loss, divergence, agreement = (np.asarray(sums) / count).tolist()
    facts = {
        "tokens": count,
        "float32_perplexity": math.exp(reference_loss),
        "perplexity": math.exp(loss),
        "kl_divergence": divergence,
        "same_likeliest_token": agreement,
    }
    lines = [
        f"Over {count:,} tokens, the perplexity is {math.exp(loss):.2f} in {subject.report.precision}, "
        f"and {math.exp(reference_loss):.2f} in float32: {math.expm1(loss - reference_loss):+.1%}.",
        f"The KL divergence from float32 is {divergence:.4f} nats a token.",
        f"The likeliest token is the same at {agreement:.1%} of the positions.",
    ]
    show(arguments, facts, lines)
    return 0


def _check_is_causal(model: LanguageModel, name: str) -> None:
    if model._description.encoder:
        raise OptionError(f"'{name}' is an encoder-decoder, which does not predict the next token of its input.")


def _measure(reference: LanguageModel, subject: LanguageModel, window: list[int]) -> NDArray[np.float64]:
    """Sum over a window: each model's loss, the KL divergence, and how often the likeliest tokens are the same."""
    expected, got = (_log_softmax(model.logits(window[:-1])) for model in (reference, subject))
    if expected.shape != got.shape:
        raise OptionError(f"The models' vocabularies differ: they have {expected.shape[1]} and {got.shape[1]} tokens.")
    actual = np.arange(len(got)), window[1:]
    losses = [-x[actual].sum(dtype=np.float64) for x in (expected, got)]
    divergence = (np.exp(expected) * (expected - got)).sum(dtype=np.float64)
    return np.array([*losses, divergence, (expected.argmax(1) == got.argmax(1)).sum()])


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted: NDArray[np.float32] = logits - logits.max(1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(1, keepdims=True))
    return shifted
