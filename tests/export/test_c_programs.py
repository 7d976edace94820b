"""Whole programs that link an export: one in C that uses all of the interface, and those of the docs."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from support.exports import assert_same_bits, export, make, needs_c_compiler
from support.paths import ROOT

import tensorglass as tg
from tensorglass.backends.cpu.isa import can_run
from tensorglass.cli.main import main

pytestmark = needs_c_compiler
needs_valgrind = pytest.mark.skipif(not (shutil.which("valgrind") and can_run("cpu:avx2")), reason="needs Valgrind")
VALGRIND = ["valgrind", "-q", "--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=all"]
PAGE = (ROOT / "docs/c.md").read_text()


def build_client(engine, folder, *options):
    export(engine, folder, *options)
    export(engine, folder, "--prefix", "other", *options)
    source = Path(__file__).with_name("client.c")
    libraries = ["libmodel.a", "libother.a", "-lm", "-lpthread"]
    subprocess.run(["cc", "-g", source, "-I.", f"-I{ROOT}/tests/fixtures", *libraries], cwd=folder, check=True)
    return folder


def test_a_program_for_version_1_runs_two_models_on_one_pool(tagger, tmp_path):
    subprocess.run(["./a.out"], cwd=build_client(tagger, tmp_path / "export"), check=True, timeout=60)


@pytest.mark.long
@needs_valgrind
def test_valgrind_finds_no_error_and_no_leak(tagger, tmp_path):
    # Valgrind's CPU lacks AVX-512, so the library has to find that out.
    folder = build_client(tagger, tmp_path / "export", "--target", "cpu:avx512", "--target", "cpu:avx2")
    subprocess.run([*VALGRIND, "--fair-sched=yes", "./a.out"], cwd=folder, check=True, timeout=300)


@pytest.mark.long
@needs_valgrind
def test_valgrind_finds_nothing_in_the_example_with_a_late_size(tmp_path):
    text = '<ir_version: 10, opset_import: ["" : 21]> m (float[n, m] x) => (int64[2, k] y) { y = NonZero(x) }'
    engine = tg.compile(onnx.parser.parse_model(text), target="cpu:avx2")
    folder = export(engine, tmp_path / "export")
    make(folder, "example")
    x = np.eye(30, 41, dtype=np.float32)
    np.save(folder / "x.npy", x)
    subprocess.run([*VALGRIND, "./example", "x.npy", "y.npy"], cwd=folder, check=True, timeout=300)
    assert_same_bits([np.load(folder / "y.npy")], engine(x))


@pytest.mark.long
@needs_valgrind
def test_a_cpu_without_avx512_is_told_what_it_lacks_and_what_to_ask_for(tagger, tmp_path):
    folder = export(tagger, tmp_path / "export", "--target", "cpu:avx512+fadd")
    make(folder, "example")
    result = subprocess.run(["valgrind", "-q", "./example"], cwd=folder, capture_output=True, text=True, timeout=300)
    assert "this CPU lacks avx512f. Export again, and add --target cpu:avx2." in result.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("language", "file", "compiler"), [("c", "c", "cc"), ("rust", "rs", "rustc"), ("go", "go", "go")]
)
def test_the_program_in_the_docs_prints_pythons_result(tmp_path, monkeypatch, language, file, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", PAGE, re.S)[1], {})
    assert main(["export", "model.tg", "-o", "export"]) == 0
    source, command = re.search(rf"```{language}\n(.*?)```\n\nBuild it with `(.*?)`", PAGE, re.S).groups()
    Path(f"main.{file}").write_text(source)
    subprocess.run(command.split(), check=True)
    printed = subprocess.run(["./main"], check=True, capture_output=True, text=True).stdout
    assert_same_bits([np.array([printed.split()], np.float32)], tg.load("model.tg")(np.load("x.npy")))
