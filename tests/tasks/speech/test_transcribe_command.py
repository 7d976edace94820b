import dataclasses
import io
import json
import sys

import pytest
from support.speech import babble, byte_tokenizer, sound_file

import tensorglass as tg
from tensorglass.cli.main import main
from tensorglass.cli.terminal import without_controls

FLAGS = ["--language", "de", "--temperature", "0", "--no-timestamps", "--threads", "1"]
SETTINGS = {"language": "de", "temperature": 0, "timestamps": False}


@pytest.fixture
def talk(tmp_path):
    (path := tmp_path / "talk.wav").write_bytes(sound_file(babble(3)))
    return path


def transcribe(*words):
    return main(["transcribe", *map(str, words), *FLAGS])


def test_the_command_writes_each_format(transcriber, saved_transcriber, talk, tmp_path, capsys, monkeypatch):
    expected = transcriber.transcribe(talk, **SETTINGS)
    assert len(expected.segments) == 2
    assert transcribe(saved_transcriber, talk, "-o", tmp_path / "talk.SRT") == 0
    assert (tmp_path / "talk.SRT").read_text("utf-8") == expected.as_srt()

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(talk.read_bytes())))
    assert transcribe(saved_transcriber, "-", "--format", "vtt") == 0
    assert capsys.readouterr().out == without_controls(expected.as_vtt())

    assert transcribe(saved_transcriber, talk, "--format", "json", "--word-timestamps", "--task", "translate") == 0
    with_words = transcriber.transcribe(talk, word_timestamps=True, task="translate", **SETTINGS)
    assert json.loads(capsys.readouterr().out) == dataclasses.asdict(with_words)


def test_a_mistake_is_reported_before_the_model_is_opened(talk, tmp_path, capsys):
    (tmp_path / "empty.mp3").touch()
    mistakes = {
        "it is empty": [tmp_path / "empty.mp3"],
        "No such file": [tmp_path / "missing.mp3"],
        "would be overwritten": [talk, "-o", talk],
        "Can't write": [talk, "-o", tmp_path / "missing" / "talk.srt"],
        "both the transcript and the model": [talk, "-o", tmp_path / "out", "--save", tmp_path / "out"],
        "not valid Unicode": [talk, "--initial-prompt", "caf\udce9"],
        "seed should be": [talk, "--seed=-1"],
    }
    for message, words in mistakes.items():
        assert transcribe("missing.tg", *words) == 1
        assert message in capsys.readouterr().err


def test_damage_late_in_a_file_leaves_no_output(saved_transcriber, tmp_path, capsys):
    data = sound_file(babble(6), "flac", "flac")
    (path := tmp_path / "cut.flac").write_bytes(data[: len(data) * 2 // 3])
    assert transcribe(saved_transcriber, path, "-o", tmp_path / "cut.txt", "--batch-size", 1) == 1
    assert "cut short" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.long
@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_compile_saves_a_transcriber_in_each_precision(precision, whisper, transcriber, talk, tmp_path):
    whisper.save_pretrained(folder := tmp_path / "whisper")
    byte_tokenizer().save_pretrained(folder)
    path = tmp_path / "whisper.tg"
    assert main(["compile", str(folder), "--task", "auto", "--precision", precision, "-o", str(path)]) == 0
    lowered = tg.load(path, threads=1)
    convolutions = ("model.encoder.conv1", "model.encoder.conv2") if precision == "int4" else ()  # It has only matmuls.
    assert lowered.report.float32_layers == ("front_end", *convolutions)

    features = []
    for model in transcriber, lowered:
        with model.record("front_end") as recording:
            assert model.transcribe(talk, word_timestamps=True, **SETTINGS).segments[0].words
        features.append(recording[0]["front_end"])
    assert abs(features[0] - features[1]).max() < 1e-5
