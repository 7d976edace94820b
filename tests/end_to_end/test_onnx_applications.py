"""An application of ONNX Runtime, unchanged but for its session class."""

import logging
import runpy

import onnxruntime
import pytest
from support.paths import ROOT

magika = pytest.importorskip("magika")


@pytest.mark.filterwarnings("error::tensorglass.TensorglassWarning")
def test_magika_gives_its_usual_answers(monkeypatch, caplog):
    paths = [str(ROOT / name) for name in ("README.md", "Makefile", "pyproject.toml", "tests/conftest.py")]
    want = magika.Magika().identify_paths(paths)
    monkeypatch.setattr(onnxruntime, "InferenceSession", onnxruntime.InferenceSession)  # So that it is put back.
    monkeypatch.setattr("sys.argv", ["example", *paths])
    with caplog.at_level(logging.INFO, "tensorglass"):
        got = runpy.run_path(str(ROOT / "examples/identify_files_with_magika.py"))["results"]
    assert "model: model.onnx" in caplog.text
    assert [x.output.label for x in got] == [x.output.label for x in want]
    assert [x.score for x in got] == pytest.approx([x.score for x in want], abs=1e-4)
