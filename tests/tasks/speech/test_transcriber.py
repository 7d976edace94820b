import io
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.paths import ROOT
from support.speech import (
    FIRST_TIMESTAMP,
    IDS,
    RATE,
    babble,
    byte_tokenizer,
    features_of,
    sound_file,
    tiny_whisper,
)

import tensorglass as tg
from tensorglass.tasks.speech import decoder

# A random model's text is unlikely, so by default every window would be decoded at every temperature.
GREEDY = {"temperature": 0, "max_new_tokens": 12}


def generated(model, samples, **settings):
    """Give the tokens that Transformers makes for one window, after the prompt and without the end token."""
    features = features_of(samples, model.config.num_mel_bins)
    made = model.generate(features, force_unique_generate_call=True, max_new_tokens=12, **settings)[0].tolist()
    made = made[made.index(IDS["startoftranscript"]) :]
    return [token for token in made if not IDS["endoftext"] <= token < FIRST_TIMESTAMP]


def tokens_of(transcript):
    return [token for segment in transcript.segments for token in segment.tokens]


@pytest.fixture
def attempts(monkeypatch):
    """Lists every attempt at a window, with the tokens that it continued."""
    seen = []
    original = decoder.WindowDecoder._attempt

    def watched(self, language, previous, *args, **kwargs):
        attempt = yield from original(self, language, previous, *args, **kwargs)
        seen.append((attempt, previous))
        return attempt

    monkeypatch.setattr(decoder.WindowDecoder, "_attempt", watched)
    return seen


@pytest.mark.parametrize(
    "settings", [{"language": "de"}, {"language": "German", "task": "translate"}, {"language": "en", "num_beams": 3}]
)
def test_the_tokens_are_those_of_transformers(transcriber, whisper, settings):
    samples = babble(1.5)
    result = transcriber.transcribe(samples, timestamps=False, **GREEDY, **settings)
    assert tokens_of(result) == generated(whisper, samples, **settings)
    assert result.text == byte_tokenizer().decode([x for x in tokens_of(result) if x < IDS["endoftext"]])
    assert [(x.start, x.end) for x in result.segments] == [(0, result.duration)] == [(0, 1.5)]


def test_timestamps_and_a_prompt_are_as_in_transformers(transcriber, whisper, attempts):
    samples = babble(2, seed=1)
    transcriber.transcribe(samples, "en", initial_prompt="<|en|> é", **GREEDY)
    prompt = [IDS["startofprev"], *byte_tokenizer().encode(" <|en|> é", split_special_tokens=True)]
    expected = generated(whisper, samples, language="en", return_timestamps=True, prompt_ids=torch.tensor(prompt))
    assert attempts[0][0].tokens == expected
    assert expected != generated(whisper, samples, language="en", return_timestamps=True)


def test_the_language_and_the_probabilities_come_from_the_logits(transcriber, whisper):
    languages = set()
    for seed in range(4):
        samples = babble(1, seed)
        result = transcriber.transcribe(samples, timestamps=False, **GREEDY)
        assert IDS[result.language] == whisper.detect_language(features_of(samples)).item()
        languages.add(result.language)
    assert len(languages) > 1

    (segment,) = result.segments
    prompt = [IDS[x] for x in ("startoftranscript", result.language, "transcribe", "notimestamps")]
    logits = whisper(features_of(samples), decoder_input_ids=torch.tensor([prompt + segment.tokens])).logits[0]
    assert segment.no_speech_prob == pytest.approx(logits[0].softmax(0)[IDS["nospeech"]].item(), rel=1e-2)
    logits[:, whisper.generation_config.suppress_tokens] = -torch.inf
    logits[3, whisper.generation_config.begin_suppress_tokens] = -torch.inf
    expected = logits[3:-1].log_softmax(1)[range(12), segment.tokens].mean()
    assert segment.avg_logprob == pytest.approx(expected.item(), abs=1e-3)


def test_words_are_aligned_by_the_models_cross_attention(transcriber, monkeypatch):
    seen = []
    original = decoder.attention_map
    monkeypatch.setattr(decoder, "attention_map", lambda *args: seen.append(args) or original(*args))
    samples = babble(1.5)
    (segment,) = transcriber.transcribe(samples, "zh", False, word_timestamps=True, **GREEDY).segments
    assert "".join(word.text for word in segment.words) == segment.text
    times = [time for word in segment.words for time in (word.start, word.end)]
    assert times == sorted(times) and 0 <= times[0] == segment.start and segment.end == times[-1] <= 1.5

    model = tiny_whisper()
    model.set_attn_implementation("eager")
    tokens = [IDS[x] for x in ("startoftranscript", "zh", "transcribe", "notimestamps")]
    tokens += [token for token in segment.tokens if token < IDS["endoftext"]]
    output = model(features_of(samples), decoder_input_ids=torch.tensor([tokens]), output_attentions=True)
    expected = torch.stack([output.cross_attentions[0][0, 1], output.cross_attentions[1][0, 0]])[..., :75]
    ((queries, keys, _),) = seen
    weights = torch.tensor(np.einsum("thf,hpf->htp", queries, keys)).softmax(-1)
    torch.testing.assert_close(weights, expected / expected.sum(-1, keepdim=True), atol=1e-3, rtol=0)


def test_a_bad_window_is_decoded_again_but_encoded_once(transcriber, attempts):
    settings = {"timestamps": False, "temperature": [0, 0.5, 1], "max_new_tokens": 8, "best_of": 2}
    samples = babble(1)
    with transcriber.record("front_end") as recording:
        result = transcriber.transcribe(samples, logprob_threshold=0, **settings)
    assert len(recording) == 1
    assert [attempt.temperature for attempt, _ in attempts] == [0, 0.5, 1]
    assert result.segments[0].avg_logprob == max(attempt.avg_logprob for attempt, _ in attempts)

    for thresholds, count in [((None, None), 1), ((-100, 100), 1), ((None, 0), 3)]:
        attempts.clear()
        transcriber.transcribe(
            samples, logprob_threshold=thresholds[0], compression_ratio_threshold=thresholds[1], **settings
        )
        assert len(attempts) == count


def test_a_long_recording_has_the_same_segments_in_any_batch(transcriber):
    samples = babble(9)
    settings = {"language": "en", "temperature": 1, "max_new_tokens": 6, "word_timestamps": True}

    def run(**more):
        before = transcriber.usage.iterations
        return transcriber.transcribe(samples, **settings, **more), transcriber.usage.iterations - before

    (batched, few), (alone, many) = run(), run(batch_size=1)
    assert batched == alone != run(seed=1)[0]
    assert few < many / 2
    times = [time for segment in batched.segments for time in (segment.start, segment.end)]
    assert times == sorted(times) and 7 < times[-1] <= batched.duration == 9
    with ThreadPoolExecutor(2) as pool:
        assert (
            list(pool.map(lambda x: transcriber.transcribe(x, **settings), [samples, sound_file(samples)]))
            == [batched] * 2
        )
    assert transcriber.usage.pages_held == 0


def test_a_window_may_continue_the_text_before_it(transcriber, attempts):
    result = transcriber.transcribe(
        babble(5), "en", False, condition_on_previous_text=True, initial_prompt="a", **GREEDY
    )
    prompt = byte_tokenizer().encode(" a")
    expected = itertools.accumulate([prompt] + [segment.tokens for segment in result.segments[:-1]])
    assert [previous for _, previous in attempts] == list(expected)
    assert len(attempts) == 3


def test_a_stream_reads_little_ahead_and_frees_all_when_closed(transcriber):
    file = io.BytesIO(sound_file(np.tile(babble(1), 200)))
    segments = transcriber.stream(file, "en", False, batch_size=3, **GREEDY)
    assert next(segments).start == 0
    assert file.tell() < len(file.getvalue()) / 4
    assert transcriber.usage.pages_held > 0
    segments.close()
    assert transcriber.usage.pages_held == 0


def test_silence_has_no_text_and_short_clips_work(transcriber):
    for seconds in 0, 1 / RATE, 5:
        assert transcriber.transcribe(np.zeros(round(seconds * RATE))) == tg.Transcript("", None, seconds, [])
    for count in 1, 321:
        result = transcriber.transcribe(np.full(count, 0.5), "en", False, word_timestamps=True, **GREEDY)
        assert result.text and result.segments[0].end <= count / RATE
    doubtful = {"no_speech_threshold": 0, **GREEDY}
    assert transcriber.transcribe(babble(1), logprob_threshold=0, **doubtful) == tg.Transcript("", None, 1, [])
    assert transcriber.transcribe(babble(1), timestamps=False, logprob_threshold=-100, **doubtful).text
    late = transcriber.transcribe(np.concatenate([np.zeros(4 * RATE), babble(1)]), timestamps=False, **GREEDY)
    assert 3 < late.segments[0].start <= 4


def test_an_error_leaves_the_transcriber_usable(transcriber):
    with pytest.raises(tg.InputError, match="NaN"):
        transcriber.transcribe(np.append(babble(10), np.nan), "en", batch_size=2, **GREEDY)
    for language in None, "en":
        with pytest.raises(tg.NotFinite):
            transcriber.transcribe(babble(1) * 1e30, language)
    assert transcriber.usage.pages_held == 0
    assert transcriber.transcribe(babble(1), timestamps=False, **GREEDY).text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"language": "fr"}, "Its codes are de, en, zh"),
        ({"beam_size": 5}, "Did you mean 'num_beams'"),
        ({"task": "summarize"}, "'transcribe' or 'translate'"),
        ({"temperature": []}, "temperature should be"),
        ({"timestamps": "word"}, "True or False"),
        ({"batch_size": 0}, "at least 1"),
        ({"num_beams": 10**6}, "cache_bytes"),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_is_read(transcriber, settings, message):
    with pytest.raises(tg.OptionError, match=message):
        transcriber.stream("no such file", **settings)


def test_only_a_whisper_with_its_tokenizer_is_compiled(whisper, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    for model, message in (tmp_path, "not a Whisper"), (whisper.model, "not a WhisperModel"), (whisper, "no tokenizer"):
        with pytest.raises(tg.CaptureError, match=message):
            tg.Transcriber(model)


def test_reading_audio_stops_at_a_limit():
    data = sound_file(babble(20))
    np.testing.assert_array_equal(tg.Transcriber.read_audio(data), babble(20))
    assert 3 * RATE < len(tg.Transcriber.read_audio(data, max_seconds=3)) < 5 * RATE


def test_it_can_be_recorded_dumped_and_profiled(transcriber, tmp_path):
    samples = babble(1)
    names = ["front_end", "model.decoder.layers.1"]
    with transcriber.record(names) as recording, transcriber.dump(tmp_path / "dump", names), tg.profile() as profile:
        transcriber.transcribe(samples, "en", False, request_id="talk", **GREEDY)
    np.testing.assert_allclose(recording[0]["front_end"], features_of(samples), atol=1e-4)
    assert recording[1]["model.decoder.layers.1"].shape == (1, 4, 32)
    assert recording[1].request_ids[0].startswith("talk/")
    assert len(tg.load_dumps(tmp_path / "dump")) == len(recording) == 13
    table = profile.table("module", limit=None)
    assert "front_end" in table and "proj_out" in table
    assert not transcriber.report.fallbacks


def test_a_saved_transcriber_goes_from_a_file_to_text_without_pytorch(transcriber, saved_transcriber, tmp_path):
    (path := tmp_path / "talk.flac").write_bytes(sound_file(babble(3), "flac", "flac"))
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None, jinja2=None); import tensorglass as tg;"
        f"print(ascii(tg.load(sys.argv[1], threads=1).transcribe(sys.argv[2], word_timestamps=True, **{GREEDY})))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, saved_transcriber, path], text=True)
    assert output.strip() == ascii(transcriber.transcribe(path, word_timestamps=True, **GREEDY))


def test_a_transcriber_and_a_language_model_are_not_taken_for_each_other(saved_transcriber):
    with pytest.raises(tg.FileError, match="is a transcriber"):
        tg.LanguageModel.load(saved_transcriber)
    with pytest.raises(tg.FileError, match="not a transcriber"):
        tg.Transcriber.load(ROOT / "tests/fixtures/language-1.tg")


def test_a_small_cache_changes_no_result(transcriber, saved_transcriber):
    page_bytes = transcriber.usage.page_bytes
    settings = {"temperature": [0, 1], "word_timestamps": True, "num_beams": 2, "max_new_tokens": 20}
    small = tg.load(saved_transcriber, threads=1, cache_bytes=18 * page_bytes)
    assert small.transcribe(babble(6), "en", False, **settings) == transcriber.transcribe(
        babble(6), "en", False, **settings
    )
    with pytest.raises(tg.OptionError, match="a window takes"):
        tg.load(saved_transcriber, cache_bytes=5 * page_bytes)


@pytest.mark.long
def test_an_english_only_model_with_128_mels_opens_from_a_folder(tmp_path):
    model = tiny_whisper(mels=128, is_multilingual=False)
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    english = tg.Transcriber(tmp_path, threads=1)
    result = english.transcribe(babble(1), timestamps=False, **GREEDY)
    assert (result.language, english.languages) == ("en", ["en"])
    assert tokens_of(result) == generated(model, babble(1))
    for settings in {"language": "de"}, {"task": "translate"}:
        with pytest.raises(tg.OptionError, match="only transcribes English"):
            english.transcribe(babble(1), **settings)
