"""The parts of transcribing that need no model: windows, token rules, phrases, alignment, words and subtitles."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
import transformers
from support.speech import (
    FIRST_TIMESTAMP,
    POSITIONS,
    RATE,
    VOCABULARY,
    babble,
    byte_tokenizer,
    features_of,
    generation_config,
    tiny_whisper,
    tone,
)
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from tensorglass.tasks.speech.alignment import warp
from tensorglass.tasks.speech.log_mel import LogMel
from tensorglass.tasks.speech.phrases import Phrase, split_at_timestamps
from tensorglass.tasks.speech.pretrained_whisper import describe_whisper
from tensorglass.tasks.speech.subtitles import as_srt, as_text, as_vtt
from tensorglass.tasks.speech.token_rules import TokenRules
from tensorglass.tasks.speech.transcript import Segment
from tensorglass.tasks.speech.windows import AudioWindow, WindowReader
from tensorglass.tasks.speech.words import Spelling, split_into_words, time_words


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


@pytest.mark.parametrize("mels", [80, 128])
def test_the_front_end_gives_the_features_of_transformers(mels):
    samples = np.concatenate([babble(1.5), silence(0.5)])
    front_end = LogMel(transformers.WhisperFeatureExtractor(feature_size=mels))
    torch.testing.assert_close(front_end(torch.from_numpy(samples)), features_of(samples, mels), atol=1e-4, rtol=0)


@pytest.mark.parametrize("block", [1000, 10**7])
def test_windows_cover_a_recording_and_end_in_pauses(block):
    recording = np.concatenate([tone(3.6), silence(0.4)] * 20)
    read = []
    blocks = (read.append(start) or recording[start : start + block] for start in range(0, len(recording), block))
    reader = WindowReader(blocks, 15 * RATE)
    windows = []
    while window := reader.peek():
        assert read[-1] <= window.offset + 15 * RATE
        windows.append(window)
        reader.advance(len(window.samples))
    np.testing.assert_array_equal(np.concatenate([window.samples for window in windows]), recording)
    assert len(windows) == 7
    assert all(3.7 < window.seconds(0) % 4 < 3.9 for window in windows[1:])


def test_the_token_rules_are_those_of_transformers():
    config = generation_config()
    theirs = transformers.LogitsProcessorList(
        [
            transformers.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, begin_index=3),
            transformers.SuppressTokensLogitsProcessor(config.suppress_tokens),
            transformers.WhisperTimeStampLogitsProcessor(config, begin_index=3),
        ]
    )
    ours = TokenRules(describe_whisper(tiny_whisper(), byte_tokenizer()), prompt_length=3, timestamps=True)
    random = np.random.default_rng(0)
    for _ in range(30):
        tokens = [0, FIRST_TIMESTAMP + POSITIONS, 0]
        for _ in range(10):
            scores = random.normal(0, 3, VOCABULARY).astype(np.float32)
            expected = theirs(torch.tensor([tokens]), torch.tensor(scores[None]))[0]
            ours(tokens, scores)
            np.testing.assert_array_equal(scores, expected)
            tokens.append(int(scores.argmax()))


@pytest.mark.parametrize(
    ("tokens", "bounds", "covered"),
    [
        ([100, 1, 120, 125, 2, 3, 150], [(0, 20), (25, 50)], 80),
        ([100, 1, 120, 125], [(0, 20)], 20),
        ([100, 1, 120, 125, 2], [(0, 20)], 20),
        ([100, 1, 178, 178], [(0, 78)], 80),
        ([105, 1, 2], [(5, 80)], 80),
        ([100, 1, 199], [(0, 80)], 80),
        ([100, 1, 120, 125, 2, 185, 185, 3, 190], [(0, 20), (25, 80)], 80),
        ([190, 1, 199], [(0, 80)], 80),
        ([], [], 80),
    ],
)
def test_an_unfinished_phrase_is_left_to_the_next_window(tokens, bounds, covered):
    phrases, samples = split_at_timestamps(tokens, first_timestamp=100, length=80 * 320)
    assert [(x.start / 320, x.end / 320) for x in phrases] == bounds
    assert samples == covered * 320


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (7, 40), (30, 12)])
def test_warping_finds_the_path_of_transformers(shape):
    attention = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    tokens, positions = _dynamic_time_warping(-attention)
    np.testing.assert_array_equal(warp(attention), positions[np.diff(tokens, prepend=-1) > 0])


@pytest.mark.parametrize(
    ("words", "has_spaces"),
    [
        ([" Él", " said:", " \"it's", ' 3.5%!"', " - Yes. ..."], True),
        (["你", "好。", "「は", "い」"], False),
        ([" ♪"], True),
    ],
)
def test_words_keep_their_punctuation_and_whole_characters(words, has_spaces):
    tokenizer = byte_tokenizer()
    tokens = tokenizer.encode("".join(words))
    found = split_into_words(tokens, tokenizer.decode, has_spaces)
    assert [word.text for word in found] == words
    assert all(a.spoken.stop <= b.spoken.start for a, b in itertools.pairwise(found))


def test_a_word_leaves_out_the_pauses_beside_it():
    window = AudioWindow(10 * RATE, np.concatenate([silence(1), tone(0.4), silence(1), tone(1)]))
    spellings = [Spelling(" One,", range(2)), Spelling(" two", range(3, 4))]
    phrase = Phrase([], 0, 3 * RATE)
    words = time_words(spellings, [0, 60, 90, 100, 170], [0.5, 1, 0, 0.25], phrase, window)
    assert [dataclasses.astuple(word) for word in words] == [(" One,", 11, 11.4, 0.75), (" two", 12.4, 13, 0.25)]


def test_subtitles_have_their_own_clocks_and_escapes():
    def segment(text, start, end):
        return Segment(text, start, end, "en", [], [], 0, 0, 0, 0)

    segments = [segment(" One\n\ntwo.", 0, 59.9996), segment(" a --> <b> & c", 3599.5, 3723.04)]
    assert "".join(as_text(segments)) == "One two.\na --> <b> & c\n"
    assert "".join(as_srt(segments)) == (
        "1\n00:00:00,000 --> 00:01:00,000\nOne two.\n\n2\n00:59:59,500 --> 01:02:03,040\na → <b> & c\n\n"
    )
    assert "".join(as_vtt(segments[1:])) == "WEBVTT\n\n00:59:59.500 --> 01:02:03.040\na --&gt; &lt;b&gt; &amp; c\n\n"
