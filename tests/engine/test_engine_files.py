import collections
import hashlib
import json
import logging
import os
import random
import re
import runpy
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import transformers
from support.helpers import LONG, assert_same, run_python, with_statistics
from support.paths import ROOT
from torch import nn

import tensorglass as tg
from tensorglass.backends.cpu import codegen, isa
from tensorglass.ir import control, operators, pointwise
from tensorglass.program import abi, container, engine_file, schema
from tensorglass.program.container import Container, write_container

FIXTURES = sorted((ROOT / "tests/fixtures").glob("format-*.tg"))
BOTH_PATHS = pytest.mark.parametrize("trust_code", [True, False])


@pytest.fixture
def saved(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 50), nn.GELU(), nn.LayerNorm(50)), torch.randn(4, 8)
    tg.compile(model, (x,)).save(path := tmp_path / "mý model.tg")
    return path, x, model(x)


def rewrite(path, facts=(), **sections):
    """With checksums that hold."""
    old = Container(path)
    whole = {name: bytes(old.section(name)) for name in old.sections} | sections
    write_container(path, old.facts | dict(facts), {name: [data] for name, data in whole.items()})


def test_loading_imports_neither_pytorch_nor_the_compiler(saved, tmp_path):
    path, x, want = saved
    np.save(tmp_path / "x.npy", x)
    modules = run_python(f"""
        import sys, numpy as np, tensorglass as tg
        np.save({str(tmp_path / "y.npy")!r}, tg.load({str(path)!r})(np.load({str(tmp_path / "x.npy")!r})))
        print(*sys.modules)
    """).split()
    assert_same(torch.from_numpy(np.load(tmp_path / "y.npy")), want)
    assert not {"torch", "tensorglass.compiler", "tensorglass.frontends", "tensorglass.schedule"} & set(modules)
    assert ("llvmlite" in modules) == (os.uname().machine != "x86_64")


@BOTH_PATHS
def test_a_language_model_keeps_its_structure_names_and_dynamic_shapes(tmp_path, trust_code):
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model, dims = transformers.GPT2LMHeadModel(config).eval(), {"input_ids": {1: torch.export.Dim.AUTO}}
    engine = tg.compile(model, (), {"input_ids": torch.randint(50, (1, 6))}, dims)
    engine.save(tmp_path / "a.tg")
    tg.load(tmp_path / "a.tg", trust_code).save(tmp_path / "a.tg")
    loaded, tokens = tg.load(tmp_path / "a.tg", trust_code), torch.randint(50, (1, 11))
    got, want = loaded(input_ids=tokens), engine(tokens)
    assert got.logits is got["logits"] is got[0] and torch.equal(got.logits, want.logits)
    assert torch.equal(got[1].layers[1].keys, want[1].layers[1].keys)
    assert loaded.tensor_names == engine.tensor_names and repr(loaded.report) == repr(engine.report)
    with pytest.raises(tg.IndexOutOfRange, match=r"in 'transformer.wte' at .*modeling_gpt2.py:\d+"):
        loaded(tokens + 50)
    with pytest.raises(tg.InputError, match="Dimension 0 must be 1"):
        loaded(torch.zeros(2, 5, dtype=torch.int64))


@BOTH_PATHS
def test_containers_constants_and_writes_to_inputs(tmp_path, trust_code):
    Pair = collections.namedtuple("Pair", "low high")

    def model(items, kind, scale=None):
        items["a"].add_(1)
        return Pair(items["a"].to(getattr(torch, kind)), [items["b"][0] * 2, None, 3.5, float("inf"), torch.int8])

    example = ({"a": torch.ones(2), "b": (torch.ones(3),)}, "bfloat16")
    tg.compile(model, example).save(tmp_path / "a.tg")
    loaded = tg.load(tmp_path / "a.tg", trust_code)
    got = loaded(*example)
    assert got.low.dtype is torch.bfloat16 and repr(got.high[1:]) == "[None, 3.5, inf, torch.int8]"
    assert example[0]["a"].tolist() == got.low.tolist() == [2, 2]
    with pytest.raises(tg.InputError, match="should be 'bfloat16'"):
        loaded(example[0], "float16")
    with torch.enable_grad(), pytest.raises(tg.InputError, match="requires grad"):
        loaded({"a": torch.ones(2), "b": (torch.ones(3, requires_grad=True),)}, "bfloat16")


@BOTH_PATHS
@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.name)
def test_every_format_still_opens(path, trust_code):
    model, engine = runpy.run_path(str(ROOT / "tools/engine_fixture.py"))["model"](), tg.load(path, trust_code)
    for tokens in torch.tensor([[1, 0, 4], [2, 2, 3], [4, 1, 0]]), torch.tensor([[1, 0, 1]]):
        assert_same(engine(tokens), model(tokens))
    assert "norm" in engine.tensor_names


def test_the_current_format_has_a_fixture():
    assert [Container(path).version for path in FIXTURES] == list(range(1, container.FORMAT_VERSION + 1))


def test_every_operator_that_tracing_makes_can_be_read():
    def leaves(kind):
        return [kind, *(leaf for child in kind.__subclasses__() for leaf in leaves(child))]

    abstract = {operators.Operator, operators.Leaf, operators.Indexed, operators.Normalization, pointwise.Elementwise}
    abstract |= {control.Control, control.Marker, control.Effect, control.VariableRead}
    # Only a target's passes make these, and a file holds the graph from before them.
    never_stored = ("Packed", "Winograd", "QuantizeBlock", "Library", "Narrow", "PanelSums")
    never_stored += ("PartialAttention", "MergedAttention")
    never_stored += ("PairTerms", "PackRows", "PairedMatMul")
    never_stored += ("MergeRuns", "PlanarConvolution", "SampleTap", "PartialReduce", "ColumnScan")
    never_stored += ("_StateBefore", "_StateAfter")  # These become a loop before any pass runs.
    stored = {kind for kind in leaves(operators.Operator) if not kind.__name__.startswith(never_stored)}
    assert stored - abstract <= {kind.cls for kind in schema.graph_schema()}
    assert pointwise.FORMULAS["rint"] is pointwise.ROUNDINGS["rint"]


def test_the_calling_convention_has_not_changed_under_its_number():
    """If this fails, raise `abi.VERSION` and add its digest."""
    layouts = abi.CallField, abi.StepField, abi.StepKind, abi.JobField, abi.WorkerField, abi.TrapField, abi.Timestamp
    layouts += abi.TapeField, abi.TapeOp, abi.QueueField
    records = [[x.value for x in layout.__members__.values()] for layout in layouts]
    fields = [(kind.tag, kind.keys) for kind in schema.CODE]
    constants = [x for name, x in vars(abi).items() if name.isupper() and name != "VERSION"]
    digests = {1: "f0de01edc1e3", 2: "36138ac22a64", 3: "2f5423684db1"}
    assert hashlib.sha256(repr([records, fields, constants]).encode()).hexdigest()[:12] == digests[abi.VERSION]


@pytest.mark.parametrize("target", ["cpu:avx512", "cpu:avx2", "cpu:neon", "cpu:generic"])
def test_an_engine_for_any_machine_runs_on_this_one(tmp_path, target, caplog):
    layers = nn.Conv2d(3, 20, 3), nn.BatchNorm2d(20), nn.Conv2d(20, 20, 3, groups=20), nn.Flatten(), nn.Linear(80, 70)
    model, x = with_statistics(nn.Sequential(*layers)), torch.randn(2, 3, 6, 6)
    (engine := tg.compile(model, (x,), target=target)).save(tmp_path / "a.tg")
    file, chosen = engine_file.EngineFile(tmp_path / "a.tg"), isa.ISAS[target[4:]]
    if chosen.architecture and file.header.system == "linux":
        assert {code.image[18] for code in file.program().code} == {{"x86_64": 62, "aarch64": 183}[chosen.architecture]}
    with caplog.at_level(logging.INFO, "tensorglass"):
        assert_same((engine(x), tg.load(tmp_path / "a.tg")(x)), (model(x),) * 2)
    assert ("again from its graph" in caplog.text) == (chosen not in isa.usable_isas())


def test_a_cpu_without_the_features_compiles_again(saved, monkeypatch, caplog):
    path, x, want = saved
    monkeypatch.setattr(isa, "host_isas", lambda: (isa.GENERIC,))
    rewrite(path, {"target": "cpu:avx512"}, code=b"Must not be read.")
    with caplog.at_level(logging.INFO, "tensorglass"):
        engine = tg.load(path)
    assert (
        "since its code is for cpu:avx512, which this CPU lacks" in caplog.text
        and engine.report.target == "cpu:generic"
    )
    assert_same(engine(x), want)


def test_another_calling_convention_compiles_again(saved, caplog):
    path, x, want = saved
    rewrite(path, {"calling_convention": abi.VERSION + 1}, code=b"Must not be read.")
    with caplog.at_level(logging.INFO, "tensorglass"):
        assert_same(tg.load(path)(x), want)
    assert "calling convention" in caplog.text


def test_stored_code_is_used_as_it_is_and_options_apply(saved, empty_cache, monkeypatch):
    path, x, want = saved
    monkeypatch.delattr(codegen, "object_file")
    assert_same(tg.load(path, threads=3, guard="overflow")(x), want)
    with pytest.raises(tg.OutOfMemory):
        tg.load(path, memory_limit=1)


def test_fallbacks_are_named_and_nothing_is_written(saved):
    path, x, want = saved
    with pytest.raises(tg.UnsupportedOperator, match=r"(?s)can't be saved.*aten.digamma at .*aten.rand_like"):
        tg.compile(lambda x: x.digamma() + torch.rand_like(x), (x,)).save(path)
    assert_same(tg.load(path)(x), want)


def test_a_running_engine_survives_a_new_file_in_its_place(saved):
    path, x, want = saved
    running = tg.load(path)
    tg.compile(torch.neg, (x,)).save(path)
    assert_same((running(x), tg.load(path)(x)), (want, -x))
    with pytest.raises(tg.FileError, match="No such file"):
        running.save(path.parent / "absent/a.tg")


@pytest.mark.long
def test_a_killed_save_leaves_the_old_file_or_the_new(tmp_path):
    x = torch.randn(1, 700)
    for name in "ab":
        tg.compile(nn.Linear(700, 700), (x,)).save(tmp_path / name)
    code = (
        "import tensorglass as tg\n"
        "engines = tg.load('a'), tg.load('b')\n"
        "for n in range(10**6): engines[n % 2].save('c'); n or print(flush=True)"
    )
    for delay in range(8):
        with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stdout=subprocess.PIPE) as saver:
            saver.stdout.readline()
            time.sleep(delay * 0.0031)
            saver.send_signal(signal.SIGKILL)
        assert (tmp_path / "c").read_bytes() in [(tmp_path / name).read_bytes() for name in "ab"]


def flipped(path, section):
    data, (offset, size, _) = bytearray(path.read_bytes()), Container(path).sections[section]
    data[offset + size // 2] ^= 4
    return data


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: b"", "it is empty"),
        (lambda path: path.read_bytes()[:5], "is truncated"),
        (lambda path: path.read_bytes()[:60], "is truncated"),
        (lambda path: path.read_bytes()[:-1], "is truncated"),
        (lambda path: b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        (lambda path: b"PK\3\4 and so on", "zip archive"),
        (lambda path: b"\x08\x07\x12\x07pytorch", "ONNX model. Compile it first"),
        (lambda path: container.MAGIC + b"\x63" + path.read_bytes()[9:], "version 99, which is newer"),
        (lambda path: path.read_bytes().replace(b"Sequential", b"Sequentiel", 1), "damaged in its header"),
        (lambda path: flipped(path, "code"), "damaged in its code.*trust_code=False"),
        (lambda path: flipped(path, "graph"), "damaged in its graph"),
        (lambda path: flipped(path, "interface"), "damaged in its interface"),
        (lambda path: rewrite(path, {"nodes": 10**9}) or path.read_bytes(), "past the limit of 500,000"),
        (lambda path: rewrite(path, interface=b"[" * 10**5) or path.read_bytes(), "damaged in its interface"),
    ],
)
def test_a_bad_file_names_its_fault(saved, spoil, message):
    (bad := saved[0].with_name("bad")).write_bytes(spoil(saved[0]))
    with pytest.raises(tg.FileError, match=message):
        tg.load(bad)


def test_bytes_that_shift_the_weights_are_refused_and_bytes_at_the_end_are_harmless(saved):
    path, x, want = saved
    whole = path.read_bytes()
    start = Container(path).sections["weights"][0]
    changed = path.with_name("changed.tg")
    changed.write_bytes(whole[:start] + b"\0" + whole[start:])
    with pytest.raises(tg.FileError, match="damaged"):
        tg.load(changed)
    changed.write_bytes(whole + b"\n")
    assert_same(tg.load(changed)(x), want)


def test_changed_bytes_are_refused_or_harmless(saved):
    (path, x, want), draw = saved, random.Random(0)
    whole, weights = path.read_bytes(), Container(path).sections["weights"][0]
    for n in range(20_000 if LONG else 600):
        at, data = draw.randrange(draw.choice([24, 600, weights])), bytearray(whole)
        data[at : at + draw.choice([1, 1, 1, 0, 9])] = draw.randbytes(draw.choice([1, 1, 1, 0, 4]))
        (bad := path.with_name(f"{n}.tg")).write_bytes(data)
        try:
            assert_same(tg.load(bad)(x), want)
        except tg.FileError:
            continue
        finally:
            bad.unlink()


def test_nonsense_under_good_checksums_is_refused_or_runs_within_its_buffers(saved):
    (path, x, _), draw, outcomes = saved, random.Random(0), collections.Counter()
    whole = path.read_bytes()
    for _ in range(3000 if LONG else 250):
        (bad := path.with_name("bad.tg")).unlink(missing_ok=True)
        bad.write_bytes(whole)
        section = draw.choice(["graph", "graph", "interface"])
        text = bytes(Container(bad).section(section)).decode()
        token = draw.choice(list(re.finditer(r'-?\d+|"\w+"|null|false', text)))
        other = draw.choice([draw.randrange(-2, 60), draw.randrange(9), None, [], "F64", "View", 2**70, 0.5])
        rewrite(bad, **{section: (text[: token.start()] + json.dumps(other) + text[token.end() :]).encode()})
        try:
            tg.load(bad, trust_code=False, guard="overflow")(x)
            outcomes["ran"] += 1
        except (tg.FileError, tg.InputError, tg.OutOfMemory):
            outcomes["refused"] += 1
    assert outcomes["refused"] > outcomes["ran"] > 0
