import numpy as np
import pytest
import torch
from support.helpers import relative_error
from support.language_models import build, prompts_of

import tensorglass as tg
from tensorglass.cli.main import main
from tensorglass.tasks.generation.cache_encoding import decode_entries, encode_entries


@pytest.mark.parametrize(
    ("cache_dtype", "page_bytes", "error"),
    [("float16", 16 * 2 * 32 * 2, 2e-3), pytest.param("int8", 16 * 2 * 34, 3e-2, marks=pytest.mark.long)],
)
def test_a_narrow_cache_is_smaller_and_close_and_is_saved(cache_dtype, page_bytes, error, tmp_path):
    model = build("llama", num_hidden_layers=1)
    (prompt,) = prompts_of(90)
    llm = tg.LanguageModel(model, cache_dtype=cache_dtype, strict=True)
    logits = llm.logits(prompt)
    assert llm.usage.page_bytes == page_bytes
    assert relative_error(torch.from_numpy(logits), model(torch.tensor([prompt])).logits[0]) < error

    llm.save(tmp_path / "model.tg")
    loaded = tg.load(tmp_path / "model.tg", max_batch_tokens=7)
    assert loaded.cache_dtype == cache_dtype
    assert np.array_equal(loaded.logits(prompt), logits)
    with pytest.raises(tg.OptionError, match=f"keeps the cache_dtype.*{cache_dtype}"):
        tg.load(tmp_path / "model.tg", cache_dtype="float32")


def test_the_command_passes_cache_dtype_on(llama, capsys):
    assert main(["generate", str(llama[2]), "a", "--cache-dtype", "int8"]) != 0
    assert "cache_dtype that it was compiled with, here float32" in " ".join(capsys.readouterr().err.split())


def test_an_unknown_cache_dtype_is_refused():
    with pytest.raises(tg.OptionError, match=r"cache_dtype should be one of 'float32'.*'int4'"):
        tg.LanguageModel("any", cache_dtype="int4")


def test_float16_saturates():
    x = torch.tensor([1e6, -1e6])
    assert [y.tolist() for y in encode_entries(x, x, torch.float16)] == [[65504, -65504]] * 2


@pytest.mark.parametrize("magnitude", [0, 1e-4, 1, 1e7])
def test_int8_uses_most_of_its_range_at_any_magnitude(magnitude):
    k, v = torch.linspace(-1, 1, 96).reshape(2, 3, 1, 16) * magnitude
    for decoded, exact in zip(decode_entries(*encode_entries(k, v * 3, torch.int8)), (k, v * 3), strict=True):
        assert ((decoded - exact).abs() <= exact.abs().amax(-1, keepdim=True) / 220 + 3e-7).all()
