import numpy as np
import pytest
from support.onnx_models import Fixed, check_node, floats, one_node

import tensorglass as tg

long = pytest.mark.long


def as_complex(x):
    return x[..., 0].astype(float) + (1j * x[..., 1] if x.shape[-1] == 2 else 0)


def assert_close(got, want):
    assert got.shape[:-1] == want.shape and np.abs(as_complex(got) - want).max() < 1e-5 * np.abs(want).max()


@pytest.mark.parametrize(
    ("length", "parts"),
    [(7, 2), (100, 1), (400, 2), *(pytest.param(n, 1, marks=long) for n in (1, 1009, 4 * 257, 2**17))],
)
def test_a_transform_of_any_length(length, parts):
    model, _ = one_node("DFT", x := floats(2, length, parts))
    assert_close(tg.compile(model)(x), np.fft.fft(as_complex(x)))


@long
def test_one_saved_transform_serves_every_length(tmp_path):
    model, _ = one_node("DFT", floats(2, 9, 1), dynamic=[1], onesided=1)
    tg.compile(model).save(tmp_path / "a.tg")
    engine = tg.load(tmp_path / "a.tg")
    for x in floats(2, 1, 1), floats(2, 128, 1), floats(2, 16001, 1):
        assert_close(engine(x), np.fft.rfft(as_complex(x)))


@pytest.mark.parametrize("length", [5, 8, 45])
def test_the_inverse_of_half_a_spectrum_is_cut_or_padded(length):
    model, _ = one_node("DFT", x := floats(5, 3, 2), Fixed(length), Fixed(0), inverse=1, onesided=1)
    assert_close(tg.compile(model)(x), np.fft.irfft(as_complex(x), length, 0))


def test_frames_of_a_signal_of_any_length():
    operands = Fixed(5), Fixed(np.hanning(20), "f"), Fixed(20)
    engine = check_node("STFT", floats(2, 93, 1), *operands, dynamic=[1], tolerance=1e-4)
    assert engine(floats(2, 20, 1)).shape == (2, 1, 11, 2)
    with pytest.raises(tg.InputError, match="shorter than a frame"):
        engine(floats(2, 19, 1))


def test_the_last_bin_of_a_constant_signal_has_a_phase():
    model, _ = one_node("STFT", x := np.full((1, 40, 1), 0.3, "f"), Fixed(5), Fixed(np.ones(20), "f"), Fixed(20))
    last_bin = tg.compile(model)(x)[0, :, -1]
    assert np.abs(last_bin).max() < 1e-7 and last_bin.any(axis=1).all()


def test_a_mel_filter_bank():
    check_node("MelWeightMatrix", Fixed(40), Fixed(400), Fixed(16000), Fixed(20, "f"), np.float32(7600))
