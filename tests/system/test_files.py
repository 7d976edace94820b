"""Every writer on a full disk, every reader on damaged names and headers, and paths that no file can have."""

import contextlib
import json
import os
import resource
import struct
import sys

import numpy as np
import onnx
import pytest

import tensorglass as tg
from tensorglass.cli.arrays import read_arrays, write_arrays
from tensorglass.cli.main import main
from tensorglass.system.files import FileKind, recognise

X = np.arange(512, dtype=np.float32).reshape(8, 64) - 100
MODEL = """
<ir_version: 9, opset_import: ["" : 17, "local" : 1]>
net (float[8, 64] data) => (float[8, 64] result) {
    first = Relu (data)
    firsT = local.Flip (data)
    result = Sub (first, firsT)
}
<domain: "local", opset_import: ["" : 17]>
Flip (given) => (flipped) { flipped = Neg (given) }"""


@pytest.fixture(scope="module")
def engine():
    return tg.compile(onnx.parser.parse_model(MODEL))


@pytest.fixture(scope="module")
def writers(engine):
    """By the name of a file, a function that writes it to a path."""
    with tg.profile() as profile:
        engine(X)
    return {
        **{f"a{suffix}": lambda path: write_arrays(str(path), {"x": X}) for suffix in (".npy", ".npz", ".safetensors")},
        **dict.fromkeys(("a.json", "a.json.gz", "a.xplane.pb"), profile.save),
        "a.tg": engine.save,
        "a.html": engine.save_report,
    }


@contextlib.contextmanager
def room_for(size):
    """Make the system refuse to write past `size` bytes of any file."""
    old = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, old[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, old)


@pytest.mark.parametrize(
    "name", ["a.npy", "a.npz", "a.safetensors", "a.json", "a.json.gz", "a.xplane.pb", "a.tg", "a.html"]
)
def test_a_writer_that_runs_out_of_room_says_so_and_keeps_the_old_file(writers, tmp_path, name):
    path = tmp_path / name
    writers[name](path)
    old = path.read_bytes()
    for room in 0, len(old) // 2, len(old) - 20:
        with pytest.raises(tg.FileError, match="too large"), room_for(room):
            writers[name](path)
        assert os.listdir(tmp_path) == [name] and path.read_bytes() == old


def test_a_dump_that_runs_out_of_room_leaves_no_iteration(tmp_path):
    with pytest.raises(tg.FileError, match="too large"), room_for(X.nbytes):
        tg.dump_tensors({"x": X}, tmp_path)
    assert not list(tmp_path.glob("*/*/*"))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_command_whose_standard_output_is_full_fails_in_one_line(engine, tmp_path, monkeypatch, capsys):
    engine.save(tmp_path / "a.tg")
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(["inspect", str(tmp_path / "a.tg"), "--json"]) == 1
    assert capsys.readouterr().err == "tensorglass: No space left on device.\n"


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
@pytest.mark.parametrize("array", [X.T, X[::2, ::3], X[:0], np.array(3), np.array([True, False])], ids=np.shape)
def test_arrays_of_any_layout_are_written_as_numpy_reads_them(tmp_path, array, suffix):
    path = tmp_path / f"a{suffix}"
    write_arrays(str(path), {"x": array})
    by_numpy = np.load(path) if suffix == ".npy" else np.load(path)["x"]
    for loaded in by_numpy, *read_arrays(str(path)).values():
        np.testing.assert_array_equal(loaded, array, strict=True)


@pytest.mark.parametrize("name", ["nul\0", "surrogate\ud800", "long" * 100], ids=["nul", "surrogate", "long"])
def test_a_path_that_no_file_can_have_is_a_file_error(writers, tmp_path, name):
    for file, write in writers.items():
        with pytest.raises(tg.FileError):
            write(tmp_path / f"{name}{file}")
    for use in tg.load, tg.load_profile, tg.load_dumps, tg.compile, read_arrays, writers["a.json"]:
        with pytest.raises(tg.FileError):
            use(str(tmp_path / name))
    with pytest.raises((tg.FileError, tg.OptionError)):
        tg.dump_tensors({"x": X}, tmp_path / name)


def test_any_flipped_bit_in_a_dumped_tensors_header_is_read_or_is_a_file_error(tmp_path):
    path = tg.dump_tensors({"x": X}, tmp_path) / "x.npy"
    (iteration,) = tg.load_dumps(tmp_path)
    whole = path.read_bytes()
    refused = 0
    for bit in range(80 * 8):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            assert iteration["x"].tobytes() == X.tobytes()
        except tg.FileError:
            refused += 1
    assert refused > 500


def test_a_header_that_claims_terabytes_is_damage_and_not_a_lack_of_memory(tmp_path):
    path = tg.dump_tensors({"x": X}, tmp_path) / "x.npy"
    path.write_bytes(path.read_bytes().replace(b"(8, 64), }" + b" " * 12, b"(8, 64000000000000), }"))
    with pytest.raises(tg.FileError, match="damaged"):
        tg.load_dumps(tmp_path)[0]["x"]
    with pytest.raises(tg.FileError, match="damaged"):
        read_arrays(str(path))


def onnx_file(folder, renames):
    data = onnx.parser.parse_model(MODEL).SerializeToString()
    for old, new in renames.items():
        data = data.replace(old, new)
    (folder / "model.onnx").write_bytes(data)
    return folder / "model.onnx"


def test_a_damaged_operator_name_is_an_unknown_operator(tmp_path):
    with pytest.raises(tg.UnsupportedOperator, match=r"S\\xf5b"):
        tg.compile(onnx_file(tmp_path, {b"Sub": b"S\xf5b"}))


def test_onnx_names_that_are_not_utf8_stay_distinct(tmp_path):
    renames = {b"first": b"firs\xf4", b"firsT": b"firs\xf5", b"given": b"give\xee", b"Flip": b"Fl\xe9p"}
    got = tg.compile(onnx_file(tmp_path, renames | {b"local": b"loca\xec"}))(X)
    assert np.array_equal(got, np.maximum(X, 0) + X)


@pytest.mark.parametrize("opening", ["{ ", "{\n  ", "{" + " " * 40])
def test_a_safetensors_header_may_have_any_json_whitespace(tmp_path, opening):
    entries = json.dumps({"x": {"dtype": "F32", "shape": X.shape, "data_offsets": [0, X.nbytes]}})
    header = (opening + entries[1:]).encode()
    (tmp_path / "x").write_bytes(struct.pack("<Q", len(header)) + header + X.tobytes())
    assert np.array_equal(read_arrays(str(tmp_path / "x"))["x"], X)


def test_an_empty_safetensors_file_is_recognised():
    assert recognise(struct.pack("<Q", 8) + b"{}      ") is FileKind.SAFETENSORS
