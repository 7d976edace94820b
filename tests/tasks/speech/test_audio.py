import io
import sys
import types

import av
import numpy as np
import pytest
import torch
from support.speech import RATE, sound_file, tone

import tensorglass as tg
from tensorglass.tasks.speech.audio import read_blocks

FILES = {
    "wav": ("wav", "pcm_s16le", 44100, "stereo"),
    "wav of 8 bits": ("wav", "pcm_u8", 8000, "mono"),
    "aiff": ("aiff", "pcm_s24be", 96000, "7.1"),
    "mp3": ("mp3", "mp3", 22050, "stereo"),
    "flac": ("flac", "flac", 48000, "5.1"),
    "ogg": ("ogg", "libopus", 48000, "stereo"),
    "webm": ("webm", "libopus", 48000, "mono"),
    "mp4": ("mp4", "aac", 44100, "stereo"),
}


def read(audio):
    return np.concatenate(list(read_blocks(audio)))


def file_of(kind, seconds=2):
    form, codec, rate, layout = FILES[kind]
    return sound_file(tone(seconds, rate), form, codec, rate, layout)


@pytest.mark.parametrize("kind", FILES)
def test_a_file_gives_its_sound_at_16_khz_whatever_its_name(kind, tmp_path):
    (path := tmp_path / "sound: 100%d é.png").write_bytes(file_of(kind))
    samples = read(path)
    assert samples.dtype == np.float32
    assert len(samples) == pytest.approx(2 * RATE, abs=RATE // 20)
    middle = samples[RATE // 2 : RATE // 2 + RATE]
    assert np.abs(np.fft.rfft(middle)).argmax() == 440
    assert middle.std() == pytest.approx(tone(1).std(), rel=0.1)


def test_bytes_files_and_pipes_give_the_same_samples():
    data = sound_file(tone(1))
    written = io.BytesIO()
    written.write(data)
    for audio in data, written, types.SimpleNamespace(read=io.BytesIO(data).read):
        np.testing.assert_array_equal(read(audio), tone(1))
    assert not written.closed


def test_a_long_file_is_read_only_as_far_as_it_is_used():
    file = io.BytesIO(sound_file(tone(120)))
    next(read_blocks(file))
    assert file.tell() < len(file.getvalue()) / 4


def test_joined_and_padded_mp3_files_are_whole():
    joined = file_of("mp3") + sound_file(tone(1, 44100), "mp3", "mp3", 44100) + bytes(1000)
    assert len(read(joined)) == pytest.approx(3 * RATE, abs=RATE // 5)


def test_a_wav_file_of_unknown_size_is_whole():
    data = sound_file(tone(1))
    assert len(read(data[:4] + b"\xff" * 4 + data[8:])) == RATE


@pytest.mark.parametrize("kind", ["wav", "aiff", "mp3", "flac", "webm", "mp4"])
def test_a_file_that_is_cut_short_is_refused(kind):
    data = file_of(kind)
    with pytest.raises(tg.FileError, match="damaged"):
        read(data[: len(data) // 2])


def test_damage_is_reported_with_its_time():
    data = bytearray(file_of("mp4"))
    data[len(data) // 2 : len(data) // 2 + 2000] = np.random.default_rng(0).bytes(2000)
    with pytest.raises(tg.FileError, match=r"damaged at (0\.9|1\.\d) seconds"):
        read(data)
    with pytest.raises(tg.FileError, match="NaN"):
        read(sound_file(np.full(100, np.nan, np.float32)))


def silent_film():
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        track = container.add_stream("mpeg4", rate=1, width=16, height=16)
        container.mux(track.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
        container.mux(track.encode(None))
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "it is empty"),
        (lambda: b"Plain text.\n", "no sound file"),
        (lambda: b"<!DOCTYPE html><p>Not found", "a web page"),
        (silent_film, "no sound track"),
        (lambda: sound_file(tone(0)), "no samples"),
    ],
)
def test_a_file_without_sound_is_refused_by_name(make, cause, tmp_path):
    (path := tmp_path / "talk.mp3").write_bytes(make())
    with pytest.raises(tg.FileError, match=rf"talk\.mp3', since .*{cause}"):
        read(path)


def test_a_path_is_only_a_local_file_and_a_playlist_opens_no_other(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real.wav").write_bytes(sound_file(tone(1)))
    for url in "file:real.wav", "concat:real.wav|real.wav":
        with pytest.raises(tg.FileError, match="No such file"):
            read(url)
    playlist = b"ffconcat version 1.0\nfile real.wav\n"
    with av.open(io.BytesIO(playlist)) as container:  # Left to itself, FFmpeg follows it.
        assert container.streams.audio
    with pytest.raises(tg.FileError, match="no sound file"):
        read(playlist)
    with pytest.raises(tg.FileError, match="directory"):
        read(tmp_path)


def test_samples_may_be_any_floats_in_one_channel():
    samples = tone(11)
    for audio in samples.astype(np.float64), samples[None], samples[:, None], torch.from_numpy(samples):
        np.testing.assert_array_equal(read(audio), samples)


@pytest.mark.parametrize(
    ("audio", "cause"),
    [
        (np.zeros(9, np.int16), "not int16"),
        (np.zeros((9, 2)), "Average the channels"),
        ([0, 0, np.inf], "Sample 2 is NaN or infinite"),
        (None, "NoneType"),
        (["a.wav", "b.wav"], "this list"),
        (io.StringIO(), "binary mode"),
    ],
)
def test_other_samples_are_refused(audio, cause):
    with pytest.raises(tg.InputError, match=cause):
        read(audio)


def test_only_files_need_pyav(monkeypatch):
    monkeypatch.delitem(sys.modules, "tensorglass.tasks.speech.sound_files", raising=False)
    monkeypatch.setitem(sys.modules, "av", None)
    assert len(read(tone(1))) == RATE
    with pytest.raises(tg.UnsupportedSystem, match="extra 'speech'"):
        read(b"RIFF")
