import json

import pytest
import torch
import transformers

from tensorglass.cli import bench
from tensorglass.cli.main import main
from tensorglass.cli.models import ModelError, ModelSpec

MODELS = """
import torch

def small():
    print("Chatter must not reach the JSON.")
    return torch.nn.Linear(8, 4), torch.randn(2, 8)

def by_name():
    return lambda x, y: {"difference": x - y}, {"y": torch.ones(2), "x": torch.zeros(2)}

def no_inputs():
    return torch.nn.ReLU()

def broken():
    raise KeyError("weights")
"""


@pytest.fixture
def models(tmp_path):
    file = tmp_path / "my [bold] modèls.py"
    file.write_text(MODELS)
    return file


def test_bench_compares_with_eager_and_says_which_peers_are_missing(models, capfd, monkeypatch):
    monkeypatch.setattr(bench, "missing_for", lambda peer: ["a package"])
    assert main(["bench", f"{models}:small", "--rounds", "1", "--json"]) == 0
    results = json.loads(capfd.readouterr().out)["results"]
    assert results["tensorglass"]["error"] < 1e-5 and results["tensorglass"]["fallbacks"] == 0
    assert results["eager"]["tensorglass_lead"] == results["eager"]["latency_s"] / results["tensorglass"]["latency_s"]
    assert results["openvino"] == {"skipped": "needs a package"}
    bench.Console(width=200).print(bench._table("[bold]net", results))
    table = capfd.readouterr().out
    assert "[bold]net" in table and "x as fast" in table and "openvino skipped" in table


def test_a_mistake_is_one_line_and_a_status(capfd):
    assert main(["bench", "absent.py:build"]) == 1
    assert capfd.readouterr().err.strip() == "tensorglass: There is no file 'absent.py'."


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("", "Name the function"),
        (":other", "no function 'other'"),
        (":no_inputs", "should return"),
        (":broken", "raised KeyError"),
    ],
)
def test_a_file_that_gives_no_model(models, suffix, message):
    with pytest.raises(ModelError, match=message):
        ModelSpec(f"{models}{suffix}", 1, 1).load()


def test_inputs_by_name(models):
    model, inputs = ModelSpec(f"{models}:by_name", 1, 1).load()
    assert model(*inputs)[0].tolist() == [-1, -1]


def test_a_hugging_face_folder_gets_inputs_of_the_size_asked_for(tmp_path):
    config = transformers.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    transformers.BertModel(config).save_pretrained(tmp_path)
    model, inputs = ModelSpec(str(tmp_path), 3, 5).load()
    assert model(*inputs)[0].shape == torch.Size([3, 5, 8])
    with pytest.raises(ModelError, match="at most 512 tokens"):
        ModelSpec(str(tmp_path), 1, 513).load()
