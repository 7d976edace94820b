import errno
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import warnings

import pytest
import torch
from support.helpers import assert_same, check, run_python

import tensorglass as tg
from tensorglass.backends.cpu import codegen
from tensorglass.cli.main import main
from tensorglass.compiler import cache, cache_folder, driver
from tensorglass.compiler.cache import Cache
from tensorglass.compiler.cache_folder import CacheFolder


@pytest.fixture
def generated(empty_cache, monkeypatch):
    """Grows by one for each object file that LLVM makes."""
    made, emit = [], codegen.object_file
    monkeypatch.setattr(codegen, "object_file", lambda module: made.append(1) or emit(module))
    return made


def as_a_new_process():
    cache._cache_in.cache_clear()


def network(hidden=16):
    return torch.nn.Sequential(torch.nn.Linear(8, hidden), torch.nn.GELU(), torch.nn.LayerNorm(hidden)).eval()


def test_a_second_process_generates_nothing_and_has_its_own_weights(generated, monkeypatch, dynamo):
    x = torch.randn(4, 8)
    check(network(), x)
    dynamo(network())(x)
    assert generated
    generated.clear()
    as_a_new_process()
    torch._dynamo.reset()
    monkeypatch.delattr(driver, "generate_programs")
    check(model := network(), x)
    assert_same(dynamo(model)(x), model(x))
    assert not generated


def test_another_model_shares_the_kernels(generated):
    x, first = torch.randn(4, 8), network()
    check(first, x)
    generated.clear()
    as_a_new_process()
    check(torch.nn.Sequential(torch.nn.Identity(), network()), x)
    assert not generated


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"x": torch.ones(5, 8)}, "shapes changed from 'x[4, 8]' to 'x[5, 8]'"),
        ({"x": torch.ones(4, 8).double()}, "dtypes changed from 'float32' to 'float64'"),
        ({"factor": 3}, "attributes changed"),
        ({"threads": 7}, "options changed from 'threads=1"),
        ({"target": "cpu:generic"}, "target changed"),
    ],
)
def test_the_log_names_what_changed(empty_cache, caplog, change, named):
    def build(x=torch.ones(4, 8), factor=2, threads=1, **options):  # noqa: B008
        check(lambda x: x * factor, x, threads=threads, **options)

    with caplog.at_level(logging.INFO, "tensorglass"):
        build()
        assert "since the cache has no entry for it" in caplog.text
        caplog.clear()
        build(**change)
    assert f"since {named}" in caplog.text


@pytest.mark.parametrize(
    "spoil", [lambda data: data[:-9], lambda data: b"", lambda data: data[:-40] + bytes([data[-40] ^ 1]) + data[-39:]]
)
def test_a_damaged_entry_is_compiled_again(generated, empty_cache, spoil):
    check(network(), x := torch.randn(4, 8))
    whole = {path: path.read_bytes() for path in empty_cache.glob("*.entry")}
    for path, data in whole.items():
        path.write_bytes(spoil(data))
    as_a_new_process()
    check(network(), x)
    assert {path: path.read_bytes() for path in whole} == whole


def test_racing_threads_make_an_entry_once(tmp_path):
    shared, made, results = Cache(tmp_path / "c", 10**6), [], []

    def ask():
        results.append(shared.get({"model": "m"}, {}, lambda: made.append(time.sleep(0.05)) or 7))

    threads = [threading.Thread(target=ask) for _ in range(8)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert (len(made), results) == (1, [7] * 8)


def test_threads_that_write_together_measure_the_folder_once(tmp_path, monkeypatch):
    listings = []
    monkeypatch.setattr(CacheFolder, "trim", lambda *_, **__: listings.append(time.sleep(0.02)) or 0)
    Cache(tmp_path / "alone", 10**6).get({"model": "m"}, {}, lambda: 7)
    for_one_thread = len(listings)

    shared = Cache(tmp_path / "shared", 10**6)
    threads = [threading.Thread(target=shared.get, args=({"model": name}, {}, lambda: 7)) for name in "abcdefgh"]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(listings) == 2 * for_one_thread


ASKER = """
import pathlib, sys, time
from tensorglass.compiler.cache import Cache
folder = pathlib.Path(sys.argv[1])
"""


def test_racing_processes_make_an_entry_once(tmp_path):
    code = ASKER + "print(Cache(folder, 10**6).get({'model': 'm'}, {}, lambda: print('made') or time.sleep(1) or 7))"
    racers = [subprocess.Popen([sys.executable, "-c", code, tmp_path / "c"], stdout=subprocess.PIPE) for _ in range(3)]
    assert sorted(b"".join(racer.communicate()[0] for racer in racers).split()) == [b"7", b"7", b"7", b"made"]


def test_a_killed_writer_leaves_a_whole_entry(tmp_path):
    code = ASKER + (
        "from tensorglass.compiler.cache_folder import CacheFolder\n"
        "for n in range(10**6):\n"
        "    CacheFolder(folder).write('name', {}, bytes([n % 2]) * 2_000_000)\n"
        "    n or print(flush=True)"
    )
    for delay in range(6):
        with subprocess.Popen([sys.executable, "-c", code, tmp_path / "c"], stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            time.sleep(delay * 0.0037)
            writer.send_signal(signal.SIGKILL)
        assert CacheFolder(tmp_path / "c").read("name") in (bytes([0]) * 2_000_000, bytes([1]) * 2_000_000)


def test_the_oldest_use_is_evicted_first(tmp_path):
    def ask(name):
        Cache(tmp_path / "c", 3500).get({"model": name}, {}, lambda: "x" * 1000)

    for name in "abcad":
        ask(name)
    assert [entry.key()["model"] for entry in CacheFolder(tmp_path / "c").entries()] == ["d", "a", "c"]


def test_it_is_private_and_a_shared_folder_is_not_trusted(empty_cache, generated):
    check(torch.relu, x := torch.randn(3))
    assert {path.stat().st_mode & 0o077 for path in (empty_cache, *empty_cache.iterdir())} == {0}
    empty_cache.chmod(0o777)
    generated.clear()
    as_a_new_process()
    with pytest.warns(tg.TensorglassWarning, match="Another user"):
        check(torch.relu, x)
    assert generated


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_refuses_costs_one_warning(empty_cache, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(cache_folder.os, "replace", refuse)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(network(), torch.randn(4, 8))
        check(network(24), torch.randn(4, 8))
    (warning,) = [x for x in caught if x.category is tg.TensorglassWarning]
    assert os.strerror(code) in str(warning.message)
    assert [path.name for path in empty_cache.iterdir()] == ["locks"]


def test_the_command_lists_keys_and_clears_only_its_own(empty_cache, capsys):
    check(network(), torch.randn(4, 8))
    (bystander := empty_cache.parent / "notes.txt").write_text("mine")
    assert main(["cache"]) == 0
    assert "model: Sequential; graph: " in (listing := capsys.readouterr().out) and "shapes: input[4, 8]" in listing
    assert main(["cache", "clear"]) == main(["cache", "--json"]) == 0
    assert json.loads(capsys.readouterr().out.split("\n", 1)[1])["entries"] == [] and bystander.exists()


def test_the_default_folder_is_the_platforms(tmp_path):
    home = {"HOME": str(tmp_path), "TENSORGLASS_CACHE_DIR": "", "XDG_CACHE_HOME": ""}
    path = run_python("from tensorglass.compiler.cache_folder import *; print(cache_path())", env=os.environ | home)
    assert path.startswith(f"{tmp_path}/{'Library/Caches' if sys.platform == 'darwin' else '.cache'}/tensorglass/")
