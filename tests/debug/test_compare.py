import contextlib
import copy
import json
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from support.helpers import Block, long_except, with_statistics
from torch import nn

import tensorglass as tg
from tensorglass.backends.cpu import codegen
from tensorglass.cli.main import main
from tensorglass.schedule.kernels import AttentionKernel, MatMulKernel


def bert():
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=40
    )
    return with_statistics(transformers.BertModel(config)), (torch.randint(50, (2, 7)),)


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return with_statistics(transformers.ResNetModel(config)), (torch.randn(1, 3, 32, 32),)


@pytest.mark.parametrize("build", [bert, resnet])
def test_one_changed_weight_is_blamed_on_its_layer(build):
    (model, args), draw = build(), random.Random(0)
    engine = tg.compile(model, args)
    clean = tg.compare(engine, model, args)
    assert clean.first is None and not clean.notes and "within their tolerance" in repr(clean)
    for name, weight in draw.sample(list(model.named_parameters()), 20):
        before, at = weight.clone(), draw.randrange(weight.numel())
        weight.view(-1)[at] += 0.05
        first = tg.compare(engine, model, args).first
        weight.copy_(before)
        assert first.name == first.module == name.rpartition(".")[0] and list(first.weights) == [name]
        assert np.ravel_multi_index(first.weights[name].index, weight.shape) == at


def test_inherited_error_is_told_from_a_layers_own():
    model, args = bert()
    engine = tg.compile(model, args)
    model.encoder.layer[0].attention.output.LayerNorm.eps = 0.5  # No weight shows this.
    comparison = tg.compare(engine, model, args)
    first, later = comparison.first, next(x for x in comparison.layers if x.name == "encoder.layer.1.output")
    assert first.name == "encoder.layer.0.attention.output.LayerNorm" and first.file.endswith("modeling_bert.py")
    assert first.line and first.kernel in [x.name for x in engine.report.kernels] and len(first.worst.index) == 3
    assert later.error > 100 * later.tolerance and later.own_error < later.tolerance


@pytest.mark.parametrize("kind", long_except([AttentionKernel, MatMulKernel], MatMulKernel))
def test_a_fault_planted_in_one_kernel_is_found_and_reproduced(kind, empty_cache, monkeypatch, tmp_path):
    emit = codegen._EMITTERS[kind]

    def faulty(frame, kernel):
        needs = emit(frame, kernel)
        if kind is AttentionKernel or kernel.column.extent == 40:
            frame.buffers[0][5] = 7.0
        return needs

    model, args = bert()
    with monkeypatch.context() as patch:
        patch.setitem(codegen._EMITTERS, kind, faulty)
        engine = tg.compile(model, args, threads=1)
    monkeypatch.setenv("TENSORGLASS_CACHE_DIR", str(tmp_path / "clean"))
    comparison = tg.compare(engine, model, args)
    where = "attention.self" if kind is AttentionKernel else "intermediate.intermediate_act_fn"
    assert comparison.first.name == f"encoder.layer.0.{where}" and comparison.first.kernel.startswith(kind.kind)
    assert (comparison.first.worst.index, comparison.first.worst.got) == ((0, 0, 5), 7)
    script = comparison.write_reproducer(tmp_path / "bug report")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (
        result.returncode == 1 and "at [0, 0, 5]: 7, not" in result.stdout and "tensorglass" not in script.read_text()
    )


def test_comparing_changes_neither_side():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            return self.total.add_(x.mul_(2)).exp()

    model, x = Counter(), torch.ones(3)
    engine = tg.compile(model, (x,))
    assert tg.compare(engine, model, (x,)).first is None
    assert x.tolist() == [1] * 3 and not model.total.any() and torch.allclose(engine(x.clone()), model(x))


def test_tolerances_follow_the_types_and_two_engines_compare():
    model, x = nn.Sequential(Block(), Block()), torch.randn(5, 8)
    half = copy.deepcopy(model).bfloat16()
    comparison = tg.compare(tg.compile(half, (x.bfloat16(),)), half, (x.bfloat16(),))
    assert comparison.first is None and {x.tolerance for x in comparison.layers} == {0.06}
    engine = tg.compile(model, (x,))
    assert tg.compare(engine, tg.compile(model, (x,), target="cpu:generic"), x.numpy()).first is None
    model[1].up.bias += 1
    assert tg.compare(engine, tg.compile(model, (x,)), (x,)).first.name == "1.up"


@pytest.mark.parametrize(
    ("wrong", "note"), [(lambda x: x[:2], "its shape is [3], not [2]"), (lambda x: x / 0 * 0, "nan")]
)
def test_a_function_is_compared_by_its_outputs(wrong, note):
    first = tg.compare(tg.compile(torch.exp, (x := torch.ones(3),)), wrong, (x,)).first
    assert first.name == "output" and note in str(first)


@pytest.mark.parametrize("statistics", [False, True])
def test_the_command_compares_dump_folders(tmp_path, capsys, statistics):
    model, x = nn.Sequential(Block(), Block()), torch.randn(5, 8)
    for folder in "abc":
        model[1].k.bias += folder == "c"
        with (engine := tg.compile(model, (x,))).dump(tmp_path / folder, "*", statistics=statistics and folder != "a"):
            engine(x)
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    capsys.readouterr()
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "c/run_0"), "--json"]) == 3
    assert json.loads(capsys.readouterr().out)["first"] == "1.k"
    assert main(["compare", str(tmp_path / "a"), str(tmp_path)]) == 1 and "no dumps" in capsys.readouterr().err


class Risky(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x):
        return self.step(x)


def log_of_negative(x):
    return (x - 9).log()


@pytest.fixture(params=["engine", "backend"])
def checked(request, dynamo):
    if request.param == "engine":
        return lambda model, *args: tg.compile(model, args, check_finite=True)(*args)
    return lambda model, *args: dynamo(model, options={"check_finite": True})(*args)


def test_the_first_nan_is_named_inside_its_fused_kernel(checked):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), Risky(log_of_negative), nn.Sigmoid(), nn.Linear(4, 4))
    with pytest.raises(tg.NotFinite, match=r"aten\.log in '2' at .* made NaN.*step 0") as caught:
        checked(model, torch.randn(2, 4))
    assert (caught.value.module, caught.value.line) == ("2", log_of_negative.__code__.co_firstlineno + 1)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: (x * 1e3).exp() + 1, "aten.exp .* made infinity"),
        (lambda x: (x * 0).log().T, "aten.log .* made minus infinity"),
        (lambda x: (x.half() * 1e5).float(), "made infinity"),
        (lambda x: (x * 0).digamma() * 2, "aten.digamma .* made"),
        (lambda x: x.masked_fill(x > 0, -torch.inf).softmax(-1), "softmax.* made NaN"),
    ],
)
def test_each_way_to_leave_the_numbers(step, message):
    with pytest.raises(tg.NotFinite, match=message):
        tg.compile(step, (x := torch.ones(2, 3),), check_finite=True)(x)


@pytest.mark.parametrize(("value", "word"), [(torch.nan, "NaN"), (-torch.inf, "minus infinity")])
def test_a_weight_that_is_not_finite_is_named(checked, value, word):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight[2, 1] = value
    with pytest.raises(tg.NotFinite, match=f"weight '1.weight' holds {word}, which reached aten.linear in '1'"):
        checked(model, torch.randn(2, 4))


def test_masks_and_what_is_handled_are_no_alarm(checked):
    def attend(x, keep, given):
        lowest, causal = torch.finfo(x.dtype).min, torch.full((4, 4), -torch.inf).triu(1)
        masks = causal, keep.float().log(), ~keep * lowest + ~keep * lowest, given
        written = [(x @ x.mT + mask).softmax(-1) @ x for mask in masks]
        fused = [nn.functional.scaled_dot_product_attention(x, x, x, mask) for mask in (keep, *masks)]
        return sum(written + fused), torch.where(x > 0, x.log(), 0), causal + x[0]

    keep = torch.ones(4, 4).tril().bool()
    args = torch.randn(2, 4, 4), keep, keep.float().log()
    torch.testing.assert_close(checked(attend, *args), attend(*args))


def test_a_mask_hides_no_error_and_a_parents_weight_is_named():
    class Scores(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift, self.scale = nn.Parameter(torch.randn(6)), 1.0
            self.mask = Risky(lambda x: (x * self.scale).masked_fill(torch.arange(6) > 1, -1e9))

        def forward(self, x):
            return self.mask(x + self.shift).softmax(-1)

    model, x = nn.Sequential(Scores()), torch.randn(4, 6)
    engine, model[0].scale = tg.compile(model, (x,)), 2.0
    assert tg.compare(engine, model, (x,)).first.name == "0.mask"
    model[0].shift[0] += 1
    assert list(tg.compare(engine, model, (x,)).first.weights) == ["0.shift"]


def test_outputs_whose_order_is_unknown_are_not_guessed_at():
    model, x = (
        nn.Sequential(Risky(lambda x: ((y := x.exp()).sin(), y)), Risky(lambda pair: pair[0] - pair[1])),
        torch.randn(3),
    )
    engine = tg.compile(torch.export.export(model, (x,)))
    assert engine.tensor_names[1:4] == ["0#0", "0#1", "1"] and tg.compare(engine, model, (x,)).first is None


def test_dumps_are_compared_by_their_latest_run_and_a_failed_call_diverges(tmp_path):
    x = torch.ones(3)
    for folder, check in ("a", False), ("b", False), ("b", True):
        with (
            (engine := tg.compile(log_of_negative, (x,), check_finite=check)).dump(tmp_path / folder),
            contextlib.suppress(tg.NotFinite),
        ):
            engine(x)
    assert tg.compare(tmp_path / "a", tmp_path / "b/run_0").first is None
    assert "raised NotFinite" in str(tg.compare(tmp_path / "a", tmp_path / "b").first)
