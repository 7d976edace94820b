"""Calibration brings int4 nearer to the float model, and `tensorglass perplexity` measures that."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.helpers import long_except
from support.language_models import VOCABULARY, build, byte_tokenizer, prompts_of

import tensorglass as tg
from tensorglass.cli.main import main
from tensorglass.tasks.generation.calibration import calibrated_weights
from tensorglass.tasks.generation.gptq import InputStatistics, round_with_feedback
from tensorglass.tasks.generation.text_windows import windows_of


def few_kinds_of_tokens(*lengths, seed):
    return [[token % 12 for token in prompt] for prompt in prompts_of(*lengths, seed=seed)]


def test_errors_go_where_the_inputs_hide_them():
    inputs = torch.randn(2000, 20) @ torch.randn(20, 200) + torch.randn(2000, 200) / 10
    weight = torch.randn(200, 30)
    seen, unseen = InputStatistics(200), InputStatistics(200)
    seen.add(inputs, inputs)
    plain, fitted = ((inputs @ (round_with_feedback(weight, x).decode() - weight)).norm() for x in (unseen, seen))
    assert fitted < plain / 3


def test_earlier_layers_errors_are_made_up_for():
    exact = torch.randn(2000, 64)
    weight = torch.randn(64, 30)
    statistics = InputStatistics(64)
    statistics.add(exact / 2, exact)
    assert (round_with_feedback(weight, statistics).decode() - 2 * weight).norm() < 0.3 * weight.norm()


@pytest.mark.parametrize("kind", long_except(["llama", "gpt2"], "llama"))
def test_a_calibrated_model_is_nearer_and_the_original_is_unchanged(kind, tmp_path):
    model = build(kind)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    tg.LanguageModel(model, "int4", calibration=few_kinds_of_tokens(256, 256, 700, seed=0)).save(tmp_path / "a.tg")
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())
    (prompt,) = few_kinds_of_tokens(100, seed=1)
    expected = model(torch.tensor([prompt])).logits[0].numpy()
    models = tg.LanguageModel(model, "int4"), tg.load(tmp_path / "a.tg")
    plain, calibrated = (np.linalg.norm(llm.logits(prompt) - expected) for llm in models)
    assert calibrated < 0.75 * plain and models[0].report.weight_bytes == models[1].report.weight_bytes


def test_only_the_chosen_layers_are_rounded():
    model = build("llama")
    layers = {f"model.layers.{n}": layer for n, layer in enumerate(model.model.layers)}
    chosen = ["model.layers.1.mlp.up_proj", "model.layers.2.self_attn.k_proj"]
    assert list(calibrated_weights(model, layers, prompts_of(40), chosen)) == [f"{x}.weight" for x in chosen]


def test_windows_are_spread_over_long_texts():
    assert windows_of([[*range(9)], "ab"], lambda x: [*x.encode()], 4, 99) == [[0, 1, 2, 3], [4, 5, 6, 7], [97, 98]]
    assert [x[0] for x in windows_of([[*range(100)]], None, 10, 30)] == [0, 30, 60]


def test_each_window_of_a_string_has_the_start_token_and_only_the_last_has_the_end_token():
    assert windows_of("abcd", lambda x: [1, *x.encode(), 2], 3, 99) == [[1, 97, 98], [1, 99, 100], [1, 2]]
    assert windows_of("abc", lambda x: [*x.encode(), 2], 2, 99) == [[97, 98], [99, 2]]


@pytest.mark.parametrize(
    ("precision", "calibration", "error", "reason"),
    [
        ("int8", [[1, 2]], tg.OptionError, "Only int4"),
        ("int4", [], tg.InputError, "empty"),
        ("int4", 3, tg.InputError, "a string or a list"),
        ("int4", [1, 2], tg.InputError, "Each text"),
        ("int4", [[1, VOCABULARY]], tg.InputError, "ids run from"),
        ("int4", "words", tg.InputError, "no tokenizer"),
    ],
)
def test_mistakes_are_named(precision, calibration, error, reason):
    with pytest.raises(error, match=reason):
        tg.LanguageModel(build("llama"), precision, calibration=calibration)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_text_in_another_encoding_is_refused_before_any_model_is_opened(encoding, tmp_path, monkeypatch, capsys):
    (path := tmp_path / "a.txt").write_text("café" if encoding == "cp1252" else "tea", encoding)
    for command, *words in (
        ["perplexity", str(path)],
        ["compile", "--calibration", str(path)],
        ["generate", "a", "--calibration", str(path)],
        ["generate", "-"],
    ):
        with path.open() as file:
            monkeypatch.setattr("sys.stdin", file)
            assert main([command, str(tmp_path / "none"), *words]) == 1 and "not UTF-8" in capsys.readouterr().err


def test_a_place_where_the_model_cannot_be_saved_is_refused_before_it_is_calibrated(tmp_path, capsys):
    assert main(["generate", str(tmp_path), "a", "--save", str(tmp_path / "none/a.tg")]) == 1
    assert "in a folder that exists" in capsys.readouterr().err


@pytest.mark.long
def test_the_commands_calibrate_and_measure(tmp_path, capsys):
    model, tokenizer = build("llama"), byte_tokenizer()
    model.save_pretrained(folder := str(tmp_path / "model"))
    tokenizer.save_pretrained(folder)
    text = "one and one are two\n" * 12
    (clean := tmp_path / "a.txt").write_text(text)
    (from_windows := tmp_path / "b.txt").write_text(text, "utf-8-sig", newline="\r\n")
    saved = str(tmp_path / "a.tg")
    assert main(["compile", folder, "--precision", "int4", "--calibration", str(clean), "-o", saved]) == 0

    def measure(path, *flags):
        capsys.readouterr()
        assert main(["perplexity", folder, str(path), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    plain, calibrated = measure(clean), measure(from_windows, "--saved", saved)
    ids = torch.tensor([tokenizer(text).input_ids])
    assert plain["float32_perplexity"] == pytest.approx(float(model(ids, labels=ids).loss.exp()), 1e-4)
    assert plain["float32_perplexity"] == calibrated["float32_perplexity"]
    assert 0 < calibrated["kl_divergence"] < plain["kl_divergence"] / 2
    assert measure(clean, "--saved", saved, "--tokens", "20")["tokens"] == 20


def test_an_encoder_decoder_has_no_perplexity(tmp_path, monkeypatch, capsys):
    pair = SimpleNamespace(_description=SimpleNamespace(encoder={"source_length": 512}))
    monkeypatch.setattr("tensorglass.cli.perplexity.open_language_model", lambda name: pair)
    (path := tmp_path / "a.txt").write_text("one two")
    assert main(["perplexity", "t5", str(path)]) == 1 and "is an encoder-decoder" in capsys.readouterr().err
