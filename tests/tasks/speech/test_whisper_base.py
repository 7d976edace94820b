"""A real checkpoint, on speech that espeak-ng makes."""

import difflib
import itertools
import shutil
import subprocess

import numpy as np
import pytest
import transformers
from support.hub import skip_if_hub_is_unreachable
from support.speech import RATE

import tensorglass as tg

pytestmark = [
    pytest.mark.hub,
    pytest.mark.long,
    pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed"),
]
NAME = "openai/whisper-base"
SENTENCES = [
    "Please bring two baskets of apples from the market.",
    "The library on the corner is closed on Monday.",
    "The farmers walked through the fields and counted the trees.",
]


def speech(text, voice="en-us"):
    file = subprocess.check_output(["espeak-ng", "-v", voice, "-s", "150", "--stdout", text])
    return tg.Transcriber.read_audio(file)


@pytest.fixture(scope="module")
def base():
    with skip_if_hub_is_unreachable():
        return tg.Transcriber(NAME, threads=1)


@pytest.mark.parametrize("timestamps", [False, True])
def test_greedy_tokens_equal_those_of_transformers(base, timestamps):
    samples = speech(" ".join(SENTENCES))
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(NAME)
    features = transformers.AutoProcessor.from_pretrained(NAME)(samples, sampling_rate=RATE, return_tensors="pt")
    result = base.transcribe(samples, timestamps=timestamps)
    expected = model.generate(**features, language="en", return_timestamps=timestamps)[0].tolist()
    assert [token for segment in result.segments for token in segment.tokens] == expected
    assert result.language == "en"


def test_a_long_recording_keeps_every_sentence_at_its_time(base):
    pause = np.zeros(3 * RATE, np.float32)
    parts = [np.concatenate([pause, speech(text)]) for text in SENTENCES * 2]
    result = base.transcribe(np.concatenate(parts), "en", word_timestamps=True)
    assert result.duration > 30
    # The model itself mishears a few words of this voice.
    assert difflib.SequenceMatcher(None, result.text.split(), " ".join(SENTENCES * 2).split()).ratio() > 0.9
    starts = [word.start for segment in result.segments for word in segment.words if word.text in (" Please", " The")]
    offsets = itertools.accumulate(map(len, parts[:-1]), initial=len(pause))
    assert starts == pytest.approx([offset / RATE for offset in offsets], abs=0.2)


def test_faint_noise_has_no_text(base):
    assert base.transcribe(np.random.default_rng(0).normal(0, 0.002, 5 * RATE)).text == ""
