"""Every module's output can be recorded and dumped, and looking changes nothing."""

import errno
import json
import logging
import os
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from support.helpers import Block, assert_same, hooked, with_statistics
from torch import nn

import tensorglass as tg
from tensorglass.backends.cpu import codegen
from tensorglass.debug import folders


@pytest.fixture
def blocks():
    model, x = nn.Sequential(Block(), Block()), torch.randn(5, 8)
    return model, x, tg.compile(model, (x,), strict=True)


def assert_recorded(engine, model, *args, tolerance=1e-5):
    plain, want = engine(*args), hooked(model, *args)
    with engine.record("*") as recording:
        assert_same(engine(*args), plain, 0)
    assert_same({name: torch.from_numpy(recording[-1][name]) for name in want}, want, tolerance)
    return recording[-1]


@pytest.mark.parametrize("how", ["compiled", "loaded", "guarded", "with fallbacks"])
def test_stored_and_fused_outputs_match_hooks(blocks, how, tmp_path):
    model, x, engine = blocks
    engine.save(tmp_path / "a.tg")
    options = {"loaded": {}, "guarded": {"guard": "overflow"}}.get(how)
    engine = engine if options is None else tg.load(tmp_path / "a.tg", **options)
    engine = tg.compile(model, (x,), deny=["aten.matmul"]) if how == "with fallbacks" else engine
    iteration = assert_recorded(engine, model, x)
    assert list(iteration) == engine.tensor_names and set(iteration) == {"input", *hooked(model, x), "output"}
    assert "0.up" in iteration.recomputed and {"0.q", "0.k", "0.act", "0", "output"}.isdisjoint(iteration.recomputed)


def test_stored_values_need_no_compiler(blocks, tmp_path, empty_cache, monkeypatch):
    model, x, engine = blocks
    engine.save(tmp_path / "a.tg")
    monkeypatch.delattr(codegen, "object_file")
    with (loaded := tg.load(tmp_path / "a.tg")).record(["?.q", "0"]) as recording:
        loaded(x)
    assert list(recording[0]) == ["0.q", "0", "1.q"]
    assert_same(torch.from_numpy(recording[0]["0"]), model[0](x))


def test_convolutions_come_back_in_the_models_own_axis_order_at_any_size():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    model, auto = with_statistics(transformers.ResNetModel(config)), torch.export.Dim.AUTO
    engine = tg.compile(model, (torch.randn(2, 3, 40, 36),), dynamic_shapes=({0: auto, 2: auto},))
    assert_recorded(engine, model, torch.randn(3, 3, 33, 36), tolerance=1e-4)


def test_branches_state_and_names_that_collide():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.x, self.output = nn.Linear(3, 3), nn.Tanh()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            self.calls += 1
            early = self.output(self.x(x.add_(1)))  # Only one branch needs it.
            return torch.cond(x.sum() > 0, lambda: early * 2, lambda: -x) + self.calls

    model = Model()
    engine = tg.compile(model, (torch.ones(3),))
    for start in 1.0, -9.0:
        with engine.record("*") as recording:
            got = engine(torch.full((3,), start))
        want = hooked(model, torch.full((3,), start))
        assert_same({name: torch.from_numpy(recording[0][name]) for name in want}, want)
        assert (
            recording[0]["x@input"].tolist() == [start] * 3 and recording[0]["output@output"].tolist() == got.tolist()
        )


def test_onnx_values_go_by_their_names():
    import onnx

    text = "(float[n] x, int64[2] s) => (float[?,?] y) { a = Neg (x) b = Exp (a) y = Reshape (b, s) }"
    engine = tg.compile(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> g {text}'))
    with engine.record(["a", "y"]) as recording:
        engine(np.float32([1, 2]), np.array([2, 1]))
        engine(np.float32([3, 4]), np.array([1, 2]))
    assert [(x.number, x["a"].tolist(), x["y"].shape) for x in recording] == [
        (0, [-1, -2], (2, 1)),
        (1, [-3, -4], (1, 2)),
    ]
    assert engine.tensor_names == ["x", "s", "a", "b", "y"]


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({}, ["input", "output"]),
        ({"inputs": False}, ["output"]),
        ({"outputs": False, "inputs": False}, []),
        ({"names": ["1.norm"], "inputs": True}, ["1.norm"]),
        ({"names": tg.DebugConfig(["input"], inputs=False)}, ["input"]),
    ],
)
def test_names_override_the_two_booleans(blocks, settings, names):
    with blocks[2].record(**settings) as recording:
        blocks[2](blocks[1])
    assert list(recording[0]) == names


def test_an_unknown_name_gets_close_matches(blocks):
    with pytest.raises(tg.UnknownKey, match=r"'0\.nrom'\. Did you mean '0\.norm'"), blocks[2].record(["0.nrom"]):
        pass
    with pytest.raises(tg.OptionError, match="no setting 'ring'"), blocks[2].record(ring=2):
        pass


def test_the_ring_the_range_and_request_ids(blocks):
    _, x, engine = blocks
    with engine.record("input", max_iterations=2, iterations=range(1, 6)) as recording:
        for number in range(5):
            with tg.request_ids([number, "b"]):
                engine(x + number)
        with pytest.raises(tg.InputError):
            engine(x.double())
        assert [(x.number, x.request_ids) for x in recording.drain()] == [(3, (3, "b")), (4, (4, "b"))]
        engine(x), engine(x)
    engine(x)
    assert [x.number for x in recording.drain()] == [5] and recording.dropped == 2 and not recording


def test_the_byte_budget_and_statistics(blocks):
    _, x, engine = blocks
    with pytest.warns(tg.TensorglassWarning, match="budget of 500 bytes"), engine.record(max_bytes=500) as recording:
        [engine(x) for _ in range(4)]
    assert [(list(x), x.omitted) for x in recording] == [(["input", "output"], ()), (["input"], ("output",))]
    assert recording.dropped == 2
    x[0, :3] = torch.tensor([np.nan, np.inf, -np.inf])
    with engine.record(statistics=True) as recording:
        engine(x)
    seen, rest = recording[0]["input"], x.flatten()[3:]
    assert (seen.min, seen.max, seen.nans, seen.infinities, seen.shape) == (rest.min(), rest.max(), 1, 2, (5, 8))
    assert seen.mean == pytest.approx(rest.double().mean().item()) and "float32[5, 8]" in repr(recording[0])


def test_threads_each_get_their_own_iteration(blocks):
    model, x, engine = blocks
    with engine.record(["input", "1.up"]) as recording:
        threads = [threading.Thread(target=lambda n=n: [engine(x * n) for _ in range(5)]) for n in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert sorted(x.number for x in recording) == list(range(20))
    for iteration in recording:
        assert_same(
            torch.from_numpy(iteration["1.up"]), hooked(model, torch.from_numpy(iteration["input"]))["1.up"], 1e-4
        )


def test_a_call_that_fails_leaves_what_it_had():
    engine = tg.compile(nn.Embedding(3, 2), (torch.tensor([0]),))
    with engine.record("*") as recording, pytest.raises(tg.IndexOutOfRange):
        engine(torch.tensor([7]))
    assert list(recording[0]) == ["input"] and "Index 7" in recording[0].error


def test_a_dump_opens_with_plain_numpy(blocks, tmp_path, caplog):
    model, x, engine = blocks
    for _ in range(2):
        with (
            caplog.at_level(logging.INFO, "tensorglass"),
            engine.dump(tmp_path, "*", raw=True) as dump,
            tg.request_ids([7]),
        ):
            engine(x), engine(x)
    assert (
        dump.paths == [tmp_path / f"run_1/rank_0/iteration_{n}" for n in range(2)] and str(dump.paths[0]) in caplog.text
    )
    files = {path.stem: np.load(path) for path in dump.paths[1].glob("*.npy")}
    assert files.pop("request_ids").tolist() == [7] and set(files) == set(engine.tensor_names)
    assert_same(torch.from_numpy(files["1.act@1"]), hooked(model, x)["1.act@1"])
    assert (dump.paths[0] / "input.bin").read_bytes() == x.numpy().tobytes()
    manifest = json.loads((dump.paths[0] / "manifest.json").read_text())
    assert [x["name"] for x in manifest["tensors"] if x["recomputed"]] == sorted(
        tg.load_dumps(tmp_path)[0].recomputed, key=engine.tensor_names.index
    )


def test_a_dump_with_a_ring_writes_only_the_last_iterations_at_its_end(blocks, tmp_path):
    with blocks[2].dump(tmp_path, max_iterations=2):
        [blocks[2](blocks[1]) for _ in range(5)]
        assert not list(tmp_path.iterdir())
    assert [x.number for x in tg.load_dumps(tmp_path)] == [3, 4]


def test_any_tensor_under_any_name_stays_in_its_folder_and_loses_nothing(tmp_path):
    bits = torch.arange(256, dtype=torch.uint8)
    tensors = {
        "../../escape": bits.view(torch.float8_e4m3fn),
        "/etc/x": torch.arange(-(2**15), 2**15).short().view(torch.bfloat16),
        "..": np.arange(6, dtype=">i4").reshape(2, 3).T,
        "": 3.5,
        "a": np.zeros((0, 2)),
        "A": np.ones(2, ml_dtypes.float8_e5m2),
        "request_ids": torch.ones(2, requires_grad=True),
        "é" * 300 + "\0\n": torch.tensor(True),
    }
    path = tg.dump_tensors(tensors, tmp_path / "in")
    assert {x.parent for x in tmp_path.rglob("*") if x.is_file()} == {path}
    assert len([np.load(x) for x in path.glob("[!.]*.npy")]) == len(tensors) + 1
    (loaded,) = tg.load_dumps(path)
    for name, tensor in tensors.items():
        want = tg.view(tensor.detach() if hasattr(tensor, "detach") else tensor).numpy()
        assert (loaded[name].dtype.name, loaded[name].shape) == (want.dtype.name, want.shape)
        assert loaded[name].tobytes() == (want if want.dtype.isnative else want.astype("i4")).tobytes()
    assert tg.dump_tensors({}, tmp_path / "in").name == "iteration_1"


def test_a_full_disk_leaves_earlier_dumps_whole(blocks, tmp_path, monkeypatch):
    (_, x, engine), save = blocks, folders._save

    def fill_up(path, array):
        save(path, array)
        if path.stem == "output":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with engine.dump(tmp_path):
        engine(x)
        monkeypatch.setattr(folders, "_save", fill_up)
        with pytest.raises(tg.FileError, match=r"iteration_1.*No space left"):
            engine(x)
    assert [path.name for path in (tmp_path / "run_0/rank_0").iterdir()] == ["iteration_0"]
    assert torch.equal(torch.from_numpy(tg.load_dumps(tmp_path)[0]["output"]), engine(x))


def test_ranks_that_share_a_folder_lose_nothing(blocks, tmp_path):
    blocks[2].save(tmp_path / "a.tg")
    code = "import sys, numpy as np, tensorglass as tg; e = tg.load('a.tg')\n" + (
        "for n in range(20): e(np.full((5, 8), int(sys.argv[1]) + n, 'f'))"
    )
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", code, str(100 * n)],
            cwd=tmp_path,
            env=os.environ | {"RANK": rank, "TENSORGLASS_DUMP": "out", "TENSORGLASS_DUMP_NAMES": "input"},
        )
        for n, rank in enumerate("011")
    ]
    assert [rank.wait() for rank in ranks] == [0] * 3
    assert sorted(x["input"][0, 0] for x in tg.load_dumps(tmp_path / "out")) == [
        100 * n + k for n in range(3) for k in range(20)
    ]
    assert sorted(path.name for path in (tmp_path / "out/run_0").iterdir()) == ["rank_0", "rank_1"]


def test_the_environment_turns_dumps_on_under_torch_compile(blocks, dynamo, tmp_path, monkeypatch):
    model, x, _ = blocks
    monkeypatch.setenv("TENSORGLASS_DUMP", str(tmp_path))
    monkeypatch.setenv("TENSORGLASS_DUMP_ITERATIONS", "1:3")
    fast = dynamo(model)
    fast(x), fast(x)
    model[0].up.bias.add_(1)
    fast(x), fast(x)
    dumped, want = tg.load_dumps(tmp_path), hooked(model, x)
    assert [x.number for x in dumped] == [1, 2]
    assert_same(
        *({name: torch.as_tensor(x[name]) for name in ("0.up", "0.act@1", "1.norm")} for x in (dumped[1], want))
    )
