"""Other libraries, unchanged, through the backend. They are skipped where the hub can't be reached."""

import logging
import runpy

import pytest
import torch
from support.helpers import assert_same
from support.hub import skip_if_hub_is_unreachable
from support.paths import ROOT

pytestmark = pytest.mark.hub


@pytest.fixture
def run(dynamo, caplog, monkeypatch):
    def run(name):
        monkeypatch.setattr("sys.argv", [name])
        with skip_if_hub_is_unreachable(), caplog.at_level(logging.INFO, "tensorglass"):
            variables = runpy.run_path(str(ROOT / "examples" / name))
        assert "attention_" in caplog.text
        return variables

    return run


@pytest.mark.long
def test_a_pipeline(run):
    example = run("classify_with_a_pipeline.py")
    classify, texts = example["classify"], example["TEXTS"]
    got = classify(texts, function_to_apply="none")
    with torch.compiler.set_stance("force_eager"):
        want = classify(texts, function_to_apply="none")
    assert [x["label"] for x in got] == [x["label"] for x in want]
    assert_same([x["score"] for x in got], [x["score"] for x in want], 1e-4)


@pytest.mark.long
def test_sentence_transformers(run):
    example = run("search_with_sentence_transformers.py")
    with torch.compiler.set_stance("force_eager"):
        assert_same(example["embeddings"], example["model"].encode(example["ANSWERS"]))
