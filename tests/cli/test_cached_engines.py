"""A second `tensorglass generate` starts from a cached engine, which is never stale and stays within the bound."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest
from support.helpers import run_python
from support.language_models import build, byte_tokenizer

import tensorglass as tg
from tensorglass.cli import cached_models
from tensorglass.cli.main import main
from tensorglass.compiler import keys
from tensorglass.compiler.cache import Cache
from tensorglass.compiler.cache_folder import CacheFolder


def save(folder, seed=0):
    model = build("gpt2", n_layer=1, n_embd=32, n_head=2)
    model.transformer.wte.weight.data = model.transformer.wte.weight.data.roll(seed, 0)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def engine_file(tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("cached"))
    tg.LanguageModel(folder).save(folder / "a.tg")
    return folder / "a.tg"


@pytest.fixture
def compiles(engine_file, empty_cache, monkeypatch, capsys):
    """A function that runs the command and tells whether it compiled. A saved model stands for what that would give."""
    calls = []
    monkeypatch.setattr(cached_models, "open_language_model", lambda *_, **__: calls.append(1) or tg.load(engine_file))

    def run(model, *flags):
        calls.clear()
        capsys.readouterr()
        assert main(["generate", str(model), "a", "-n", "2", *flags]) == 0
        return bool(calls)

    return run


def test_the_second_run_says_where_its_engine_is(compiles, tmp_path, empty_cache, capsys):
    folder = save(tmp_path / "model")
    assert compiles(folder, "--save", str(folder / "own.tg"))
    first = capsys.readouterr()
    assert not compiles(folder, "--threads", "1", "--precision", "float32")
    second = capsys.readouterr()
    (engine,) = empty_cache.glob("*.tg")
    assert first.out == second.out and f"cached engine {engine}\n" in first.err
    assert f"Starting from the cached engine {engine}\n" in second.err
    assert main(["cache"]) == 0 and capsys.readouterr().out.count(f"model: {folder};") == 1
    assert main(["cache", "clear"]) == 0 and not engine.exists()


def test_any_change_compiles_again(compiles, tmp_path, empty_cache, monkeypatch):
    folder = save(tmp_path / "model")
    assert compiles(folder)
    weights = folder / "model.safetensors"
    times = weights.stat().st_atime_ns, weights.stat().st_mtime_ns
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    os.utime(weights, ns=times)
    assert compiles(folder) and not compiles(folder)
    (folder / "generation_config.json").unlink()
    assert compiles(folder) and compiles(folder, "--precision", "int4") and compiles(folder, "--cache-dtype", "int8")
    calibrated = ("--precision", "int4", "--calibration", str(tmp_path / "text"))
    for text in "one", "two":
        (tmp_path / "text").write_text(text)
        assert compiles(folder, *calibrated) and not compiles(folder, *calibrated)
    for engine in empty_cache.glob("*.tg"):
        engine.write_bytes(engine.read_bytes()[:-1] + b"?")
    assert compiles(folder) and not compiles(folder)
    for engine in empty_cache.glob("*.tg"):
        status = engine.stat()
        engine.write_bytes(bytes(status.st_size))
        os.utime(engine, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert compiles(folder) and not compiles(folder)
    monkeypatch.setattr(keys, "_version", lambda: "another")
    assert compiles(folder)
    monkeypatch.setattr(cached_models, "_version_of", lambda package: "another")
    assert compiles(folder)


def test_a_change_to_an_adapters_base_model_compiles_again(compiles, tmp_path):
    base = save(tmp_path / "base")
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    assert compiles(adapter) and not compiles(adapter)
    save(base, seed=1)
    assert compiles(adapter)


def test_a_checkpoint_that_changes_while_it_compiles_is_not_cached(engine_file, tmp_path, empty_cache, monkeypatch):
    folder = save(tmp_path / "model")
    monkeypatch.setattr(cached_models, "open_language_model", lambda *_, **__: save(folder, 1) and tg.load(engine_file))
    assert main(["generate", str(folder), "a", "-n", "2"]) == 0 and not list(empty_cache.glob("*.tg"))


@pytest.fixture
def branches(tmp_path, monkeypatch):
    """The folder of the branches of "someone/tiny", in a hub cache that has two commits of it."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, branch in enumerate(["main", "old"]):
        (repository / "refs" / branch).write_text(str(seed) * 40)
        save(repository / "snapshots" / (str(seed) * 40), seed)
    return repository / "refs"


def test_a_branch_that_has_moved_compiles_again(compiles, branches):
    assert compiles("someone/tiny") and compiles("someone/tiny", "--revision", "old") and not compiles("someone/tiny")
    (branches / "main").write_text("1" * 40)
    assert compiles("someone/tiny")


@pytest.mark.long
def test_a_revision_gives_its_own_weights_and_tokenizer(branches):
    old = branches.parent / "snapshots" / ("1" * 40)
    (old / "chat_template.jinja").unlink()
    llm = tg.LanguageModel("someone/tiny", revision="old")
    assert not llm.has_chat_template and (llm.logits([1, 2]) == tg.LanguageModel(old).logits([1, 2])).all()


def test_engines_stay_within_the_bound(compiles, engine_file, tmp_path, empty_cache, monkeypatch, capsys):
    size = engine_file.stat().st_size
    monkeypatch.setenv("TENSORGLASS_CACHE_BYTES", str(size * 5 // 2))
    a, b, c = (save(tmp_path / name) for name in "abc")
    assert [compiles(x) for x in (a, b, a, c, a, b)] == [True, True, False, True, False, True]
    assert sum(path.stat().st_size for path in empty_cache.iterdir()) <= size * 5 // 2
    for limit in size - 1, 1000:
        main(["cache", "clear"])
        monkeypatch.setenv("TENSORGLASS_CACHE_BYTES", str(limit))
        assert compiles(a) and "TENSORGLASS_CACHE_BYTES allows" in capsys.readouterr().err
        assert not CacheFolder(empty_cache).entries()


def test_code_has_a_bound_of_its_own_and_leaves_engines_alone(tmp_path):
    (tmp_path / "c").mkdir(0o700)
    (engine := tmp_path / "c/a.tg").write_bytes(bytes(5000))
    for name in "abcd":
        Cache(tmp_path / "c", 10000, 2500).get({"model": name}, {}, lambda: "x" * 1000)
    assert engine.exists() and len(CacheFolder(tmp_path / "c").entries()) == 3


def test_a_full_disk_only_costs_the_cached_engine(compiles, tmp_path, empty_cache, monkeypatch, capsys):
    def refuse(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    folder = save(tmp_path / "model")
    monkeypatch.setattr(os, "fsync", refuse)
    assert compiles(folder) and "No space left" in capsys.readouterr().err and not list(empty_cache.iterdir())


@pytest.mark.long
def test_the_second_run_gives_the_same_answer_without_pytorch(branches, monkeypatch, capsys):
    monkeypatch.setenv("HF_HUB_CACHE", str(branches.parents[1]))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    words = ["generate", "someone/tiny", "a", "-n", "8", "--precision", "int4", "--json"]
    assert main(words) == 0
    first = json.loads(capsys.readouterr().out)
    printed = run_python(f"""
        import sys
        from tensorglass.cli.main import main
        assert main({words!r}) == 0 and not {{"torch", "transformers"}} & set(sys.modules)
    """)
    second = json.loads(printed)
    assert (first["tokens"], first["cached_engine"]) == (second["tokens"], second["cached_engine"])
    assert Path(first["cached_engine"]).exists()


@pytest.mark.long
def test_each_rank_has_its_own_engine_and_one_may_lack_it(tmp_path, empty_cache):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [*launcher, "-m", "tensorglass", "generate", save(tmp_path / "model"), "a", "-n", "8"]

    def run():
        return subprocess.run([*command, "--tensor-parallel", "2"], capture_output=True, text=True, check=True)

    first = run()
    one, _ = empty_cache.glob("*.tg")
    one.unlink()
    second = run()
    assert first.stdout == second.stdout and second.stderr.count("Starting from the cached engine") == 1
