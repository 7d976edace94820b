"""What `tensorglass export` writes and refuses, and what a library makes of the machine and the files that it meets."""

import json
import re
import shutil
import struct
import subprocess
from dataclasses import replace

import numpy as np
import onnx.parser
import pytest
import torch
from support.exports import CError, CModel, assert_same_bits, export, make, needs_c_compiler
from support.paths import ROOT

import tensorglass as tg
from tensorglass.api.engine import core_of
from tensorglass.api.saving import save_engine
from tensorglass.backends.cpu.isa import DOT_EXTENSIONS, ISAS, can_run, select_target
from tensorglass.cli.main import main
from tensorglass.engine.files import open_file
from tensorglass.export import interface
from tensorglass.export.folder import export_engine
from tensorglass.export.runtime.entry_points import ENTRY_POINTS
from tensorglass.export.runtime.features import FEATURE_BITS, required_bits
from tensorglass.export.variants import advice_on
from tensorglass.program.formulas import ShapeGuard, SizeFormula
from tensorglass.system.cores import available_cores
from tensorglass.system.elf_objects import ElfObject
from tensorglass.system.platform import architecture

TOKENS = np.arange(60).reshape(3, 20), np.ones((3, 20), np.float32)
on_x86 = pytest.mark.skipif(architecture() != "x86_64", reason="names x86's targets")


def declarations(header):
    return set(re.split(r"\s*[;\n]\s*", re.sub(r"/\*.*?\*/", "", header, flags=re.S)))


def object_in(library):
    archive = library.read_bytes()
    return archive[archive.index(b"\x7fELF") :]


def test_the_header_keeps_version_1_and_agrees_with_the_library(tagger_folder):
    header = (tagger_folder / "model.h").read_text()
    assert declarations((ROOT / "tests/fixtures/c-interface-1.h").read_text()) <= declarations(header)
    assert "Input 0 is tokens: int64[batch, length]" in header
    numbers = {name.lower(): int(value) for name, value in re.findall(r"TENSORGLASS_(\w+) =? ?(\d+)", header)}
    assert numbers == {
        "version": interface.VERSION,
        "max_rank": interface.MAX_RANK,
        **{status.name.lower(): status for status in interface.ExportStatus},
        **{dtype.label: code for dtype, code in interface.DTYPE_CODES.items()},
    }
    assert set(re.findall(r"model_(\w+)\(", header)) == set(ENTRY_POINTS)


def test_exporting_needs_no_program_and_only_prefixed_symbols_are_seen(tagger_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert (
        main(["export", str(tagger_folder.with_suffix(".tg")), "-o", str(tmp_path), "--prefix", "tag", "--json"]) == 0
    )
    files = json.loads(capsys.readouterr().out)["files"]
    assert (
        set(files)
        == {x.name for x in tmp_path.iterdir()}
        == {"libtag.a", "tag.weights", "tag.h", "example.c", "Makefile"}
    )
    assert (tmp_path / "tag.weights").read_bytes() == (tagger_folder / "model.weights").read_bytes()
    defined = {x.name for x in ElfObject(object_in(tmp_path / "libtag.a")).symbols if x.is_global and x.section}
    (pool,) = defined - {f"tag_{name}" for name in ENTRY_POINTS}
    assert pool.startswith("tensorglass_pool_")


@needs_c_compiler
def test_the_example_runs_on_npy_files_from_any_folder(tagger, tagger_folder, tmp_path):
    make(tagger_folder, "example")

    def run(*words):
        return subprocess.run([tagger_folder / "example", *words], cwd=tmp_path, capture_output=True, text=True)

    np.save(tmp_path / "tokens.npy", TOKENS[0])
    np.save(tmp_path / "weights.npy", TOKENS[1])
    (tmp_path / "short.npy").write_bytes((tmp_path / "weights.npy").read_bytes()[:-4])
    times = run("--times", "tokens.npy", "weights.npy", "a.npy", "b.npy").stdout
    assert_same_bits([np.load(tmp_path / "a.npy"), np.load(tmp_path / "b.npy")], tagger(*TOKENS))
    np.save(tmp_path / "transposed.npy", np.asfortranarray(TOKENS[0]))
    assert run("transposed.npy", "weights.npy", "c.npy").returncode == 0
    assert (tmp_path / "c.npy").read_bytes() == (tmp_path / "a.npy").read_bytes()
    (tmp_path / "cut.npy").write_bytes((tmp_path / "transposed.npy").read_bytes()[:-8])
    assert re.search(r"us +aten.linear +head", times)
    assert f"{available_cores()} threads" in times
    for words, status, message in (
        (["tokens.npy"], 2, "usage: "),
        (["weights.npy", "tokens.npy", "a.npy"], 1, "Input 'tokens' should be int64, but is float32."),
        (["tokens.npy", "short.npy", "a.npy"], 1, "Input 'weights' has 236 bytes"),
        (["cut.npy", "weights.npy", "a.npy"], 1, "Input 'tokens' has 472 bytes"),
        (["tokens.npy", tagger_folder / "model.h", "a.npy"], 1, "not a .npy file"),
    ):
        result = run(*words)
        assert (result.returncode, message in result.stderr) == (status, True), result.stderr


@needs_c_compiler
def test_weights_that_are_not_this_exports_are_refused(tagger_folder, tmp_path):
    whole = (tagger_folder / "model.weights").read_bytes()
    other = export(tg.compile(torch.nn.Linear(2, 2), (torch.ones(2),)), tmp_path / "other") / "model.weights"
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    path = tmp_path / "weights"
    for contents, message in (
        (b"", "is truncated: it has 0 bytes"),
        (whole[:20], "is truncated"),
        (whole[:-1], f"is truncated: it has {len(whole) - 1} bytes, and needs {len(whole)}"),
        (whole[:1000] + bytes(len(whole) - 1000), "does not end as it should"),
        (whole + b"\n", "does not end as it should"),
        (other.read_bytes().ljust(len(whole)), "another model"),
        (tagger_folder.with_suffix(".tg").read_bytes(), "is not a file of weights"),
        (flipped, "the checksum differs"),
    ):
        path.write_bytes(contents)
        with pytest.raises(CError, match=f"BAD_WEIGHTS: '{path}' .*{message}"):
            CModel(tagger_folder, path, verify=contents is flipped)
    for missing, message in (tmp_path / "missing", "No such file"), (tmp_path, "Is a directory"):
        with pytest.raises(CError, match=f"BAD_WEIGHTS: Can't read '{missing}': {message}"):
            CModel(tagger_folder, missing)
    CModel(tagger_folder, verify=1)


def test_a_change_of_one_weight_changes_the_stamp(tmp_path):
    layer = torch.nn.Linear(2, 2)
    stamps = set()
    for name in "ab":
        layer.bias[1] += 1
        stamps.add((export(tg.compile(layer, (torch.ones(2),)), tmp_path / name) / "model.weights").read_bytes()[:64])
    assert len(stamps) == 2


@needs_c_compiler
@pytest.mark.skipif(not can_run("cpu:avx2"), reason="needs AVX2")
def test_the_widest_allowed_target_is_picked_and_tables_are_held_once(tagger, tagger_folder, tmp_path, monkeypatch):
    folder = export(tagger, tmp_path / "export", "--target", "cpu:generic", "--target", "cpu:avx2")
    assert (folder / "model.weights").stat().st_size < 1.2 * (tagger_folder / "model.weights").stat().st_size
    for cap, target in ("", "cpu:avx2"), ("Generic", "cpu:generic"):
        monkeypatch.setenv("TENSORGLASS_ISA", cap)
        model = CModel(folder)
        assert model.target == target
        assert_same_bits(model(*TOKENS), tg.load(tmp_path / "export.tg", target=target)(*TOKENS))
    with pytest.raises(CError, match=r"UNSUPPORTED_CPU: .* for cpu:avx.* rules out.* --target cpu:generic"):
        CModel(tagger_folder)
    monkeypatch.setenv("TENSORGLASS_ISA", "mmx")
    with pytest.raises(CError, match="BAD_CALL: TENSORGLASS_ISA is 'mmx'"):
        CModel(folder)


def test_every_feature_of_a_target_can_be_detected():
    needed = {feature for isa in ISAS.values() for feature in isa.features}
    assert needed | {dot.llvm_feature or dot.linux_flag for dot in DOT_EXTENSIONS.values()} <= set(FEATURE_BITS)


def test_a_target_that_is_only_tuned_for_amd_serves_intel_too_unless_the_plain_one_is_held():
    plain = select_target("cpu:avx512").as_built()
    tuned = select_target("cpu:avx512+fadd").as_built()
    assert required_bits(tuned, [tuned]) == required_bits(plain, [tuned, plain]) != required_bits(tuned, [tuned, plain])


@pytest.mark.parametrize(
    ("held", "wanted"),
    [
        ("avx512+fadd", "avx512 avx2"),
        ("avx512+fadd avx2", "avx512"),
        ("avx512+vnni", "avx2"),
        ("avx2+vnni", "avx2"),
        ("neon+dotprod", "neon"),
        ("avx512+fadd avx512 avx2", ""),
        ("avx512 generic", ""),
        ("neon", ""),
    ],
)
def test_the_advice_gives_the_options_that_serve_other_cpus(held, wanted):
    advice = advice_on([select_target(f"cpu:{name}").as_built() for name in held.split()])
    assert re.findall(r"--target cpu:(\S+)", " ".join(advice)) == (f"{held} {wanted}".split() if wanted else [])


@pytest.mark.long
@on_x86
@needs_c_compiler
def test_a_library_opens_on_just_the_cpus_that_python_would_run_its_code_on(tmp_path):
    engine = tg.compile(torch.nn.ReLU(), (torch.ones(2),))
    dots = [f"cpu:{isa}+{dot.name}" for (isa, _), dot in DOT_EXTENSIONS.items() if isa != "neon" and dot.llvm_feature]
    for n, target in enumerate(["cpu:avx2", "cpu:avx512", *dots]):
        folder = export(engine, tmp_path / f"export{n}", "--target", target)
        if can_run(target):
            assert CModel(folder).target == target
        else:
            with pytest.raises(CError, match=f"UNSUPPORTED_CPU: .*{re.escape(target)}, but this CPU lacks avx"):
                CModel(folder)


@pytest.mark.long
def test_an_export_for_arm_is_made_on_any_machine(tagger, tmp_path):
    folder = export(tagger, tmp_path / "export", "--target", "cpu:neon")
    image = object_in(folder / "libmodel.a")
    assert struct.unpack_from("<H", image, 18) == (183,)
    assert "getauxval" in {x.name for x in ElfObject(image).symbols}


def test_an_export_replaces_another_but_not_a_users_makefile(tagger_folder, tmp_path, capsys):
    command = ["export", str(tagger_folder.with_suffix(".tg")), "-o", str(tmp_path)]
    assert main(command) == main(command) == 0
    (tmp_path / "Makefile").write_text("all:\n")
    assert main(command) == 1
    assert "Choose another folder" in capsys.readouterr().err
    assert (tmp_path / "Makefile").read_text() == "all:\n"


def test_what_needs_python_is_refused_with_the_way_forward(tagger, tagger_folder, tmp_path):
    def refusal(file, *targets, prefix="model"):
        with pytest.raises(tg.TensorglassError) as error:
            export_engine(file, str(tmp_path / "export"), prefix, targets)
        assert not (tmp_path / "export").exists()
        return str(error.value)

    path = tmp_path / "engine.tg"
    for section in "embedder", "reranker", "language", "speech":
        save_engine(path, core_of(tagger), {section: b"{}"})
        assert re.search("tokenizer .* without --task", refusal(open_file(path)))
    text = (
        '<ir_version: 10, opset_import: ["" : 21]> m (float[2, 3] x, int64 a) => (float[2, 3] y) { y = CumSum(x, a) }'
    )
    tg.compile(onnx.parser.parse_model(text)).save(path)
    assert "--example" in refusal(open_file(path))

    shutil.copy(tagger_folder.with_suffix(".tg"), path)
    file = open_file(path)
    assert "such as cpu:avx2" in refusal(file, "cuda")
    assert "one architecture" in refusal(file, "cpu:avx2", "cpu:neon")
    assert "There is no target" in refusal(file, "cpu:mmx")
    for prefix in ("my-model", "m", "sem"):
        assert "prefix" in refusal(file, prefix=prefix)
    signature = file.interface.signature
    rounded = SizeFormula("round", (SizeFormula("/", (signature.arguments[0].shape[0], 3)), 1))
    file.interface = replace(file.interface, signature=replace(signature, guards=(ShapeGuard(rounded, ""),)))
    assert "computes round(batch / 3, 1)" in refusal(file)
    file.header = replace(file.header, has_library_steps=True)
    assert "need PyTorch" in refusal(file)
