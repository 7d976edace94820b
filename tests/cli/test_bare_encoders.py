"""Compiling an encoder-decoder without a task."""

import pytest
from support.encoder_decoders import build

import tensorglass as tg
from tensorglass.cli.main import main


@pytest.mark.long
def test_compile_says_that_the_decoder_is_left_out(tmp_path, capsys):
    build("t5", num_layers=1).save_pretrained(tmp_path / "model")
    assert main(["compile", str(tmp_path / "model"), "-o", str(tmp_path / "out.tg")]) == 0
    assert "only its encoder. To get text, add --task generate" in capsys.readouterr().err
    assert isinstance(tg.load(tmp_path / "out.tg"), tg.Engine)
