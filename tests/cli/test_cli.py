import json

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from support.helpers import assert_same

import tensorglass as tg
from tensorglass.cli import bench
from tensorglass.cli.arrays import read_arrays
from tensorglass.cli.main import main
from tensorglass.cli.models import ModelError, ModelSpec

MODELS = """
import torch

def small():
    print("Chatter must not reach the JSON.")
    return torch.nn.Linear(8, 4), torch.randn(2, 8)

def by_name():
    return lambda x, y: {"difference": x - y}, {"y": torch.ones(2), "x": torch.zeros(2)}

def pair():
    inputs, rows = (torch.ones(2, 3), torch.ones(3, dtype=torch.int64)), torch.export.Dim("rows")
    return lambda x, y: {"sum": x + y, "turned": x.T.bfloat16()}, inputs, ({0: rows}, None)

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
    bench.Console(width=200).print(bench._table("[bold]net", results, []))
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


@pytest.fixture
def engine(models, tmp_path, capfd):
    path = tmp_path / "an éngine.tg"
    assert main(["compile", f"{models}:pair", "-o", str(path), "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["inputs"][0] == {"name": "x", "dtype": "float32", "shape": ["rows", 3]}
    return str(path)


X, Y = np.arange(12, dtype=np.float32).reshape(4, 3), np.arange(3)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_run_takes_arrays_as_people_save_them(engine, tmp_path, suffix, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x é.npy", np.asfortranarray(X).astype(">f4"))
    np.save("a=b.npy", Y.astype(">i4"))
    np.savez("unnamed.npz", X, Y)
    np.savez_compressed("named.npz", y=Y, x=np.repeat(X, 2, 1)[:, ::2])
    safetensors.numpy.save_file({"x": X, "y": Y}, "both.safetensors")
    for inputs in (
        ["x é.npy", "a=b.npy"],
        ["y=a=b.npy", "x é.npy"],
        ["unnamed.npz"],
        ["named.npz"],
        ["both.safetensors"],
    ):
        assert main(["run", engine, "-o", "out" + suffix, *inputs]) == 0
        outputs = read_arrays("out" + suffix)
        np.testing.assert_array_equal(outputs["output.sum"], X + Y)
        np.testing.assert_array_equal(outputs["output.turned"].astype(np.float32), X.T)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run ENGINE wide.npy y.npy", "should be float32, but is float64. Convert it with .astype('float32')"),
        ("run ENGINE x.npy", "'y' is missing"),
        ("run ENGINE x.npy z=y.npy", "there is no input 'z'"),
        ("run ENGINE cut.npy y.npy", "truncated"),
        ("run ENGINE objects.npy y.npy", "holds Python objects"),
        ("run ENGINE pointer y.npy", "Git LFS pointer"),
        ("run ENGINE x.npy y.npy -o out.npy", "there are 2 outputs"),
        ("run x.npy", "it is a NumPy array"),
        ("inspect absent.tg", "No such file"),
        ("compile absent.onnx", "no file 'absent.onnx'"),
        ("compile absent.pt2", "No such file"),
        ("compile x.npy", "is no Hugging Face name"),
        ("compile a.onnx -o absent/a.tg", "a folder that exists"),
    ],
)
def test_each_mistake_is_one_line(engine, tmp_path, monkeypatch, capfd, words, message):
    monkeypatch.chdir(tmp_path)
    for name, array in {"x": X, "y": Y, "wide": X.astype(float), "objects": np.array([{}])}.items():
        np.save(name, array)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-3])
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1")
    assert main([engine if word == "ENGINE" else word for word in words.split()]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line


def test_inspect_verifies_the_weights(tmp_path, capfd):
    torch.export.save(torch.export.export(torch.nn.Linear(8, 4), (torch.randn(2, 8),)), tmp_path / "a.pt2")
    path = str(tmp_path / "a.tg")
    assert main(["compile", str(tmp_path / "a.pt2"), "-o", path]) == 0
    assert main(["inspect", path, "--verify"]) == 0
    assert "output: float32[2, 4]" in capfd.readouterr().out
    with open(path, "r+b") as file:
        file.seek(-100, 2)
        file.write(b"!")
    assert (main(["inspect", path]), main(["inspect", path, "--verify"])) == (0, 1)
    assert "damaged in its weights" in capfd.readouterr().err


def test_a_hugging_face_model_compiles_for_any_size_with_its_head(tmp_path, monkeypatch):
    config = transformers.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    (model := transformers.BertForTokenClassification(config).eval()).save_pretrained(tmp_path / "tagger")
    monkeypatch.chdir(tmp_path)
    assert main(["compile", "tagger/"]) == 0
    for tokens in torch.randint(9, (1, 1)), torch.randint(9, (3, 200)):
        assert_same(tg.load("tagger.tg")(tokens, torch.ones_like(tokens)).logits, model(tokens).logits)


def test_doctor(capfd, monkeypatch):
    assert main(["doctor", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["checks"][-1]["status"] == "ok"
    monkeypatch.setenv("TENSORGLASS_ISA", "mmx")
    assert main(["doctor"]) == 1
    assert "failed   vectors       TENSORGLASS_ISA is 'mmx'" in capfd.readouterr().out


def test_progress_shows_only_on_a_terminal(models, tmp_path, capfd, monkeypatch, empty_cache):
    words = ["compile", f"{models}:by_name", "-o", str(tmp_path / "a.tg")]
    assert main(words) == 0 and capfd.readouterr().err == ""
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(words) == 0 and "Saving" in capfd.readouterr().err
