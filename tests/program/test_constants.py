"""Enums, dtypes and devices among an engine's arguments, keys and results, before and after saving."""

import enum
import sys

import numpy as np
import pytest
import torch
from support.helpers import assert_same, run_python

import tensorglass as tg
from tensorglass.program.constants import Described, NamedConstant
from tensorglass.program.pytrees import PyTree, TreeForm


class Side(enum.Enum):
    LEFT = 1
    RIGHT = 2


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Mode(enum.StrEnum):
    FAST = "f"
    SLOW = "s"


class Parts(enum.Flag):
    HEAD = 1
    TAIL = 2


def local_members():
    """Two members of an enum that can't be found by its name."""

    class Local(enum.Enum):
        NEAR = (0, 1)
        FAR = (1, 9)

    return tuple(Local)


PAIRS = [
    (Side.LEFT, Side.RIGHT),
    (Level.LOW, Level.HIGH),
    (Mode.FAST, Mode.SLOW),
    (Parts.HEAD | Parts.TAIL, Parts(0)),
    local_members(),
    (torch.float64, torch.int32),
    (torch.device("cpu"), torch.device("cuda", 1)),
    (torch.channels_last, torch.contiguous_format),
    (np.dtype("float32"), np.dtype("int8")),
    ((Side.LEFT, torch.int8), (Side.RIGHT, torch.int8)),
]


def reloaded(engine, folder):
    """Save and load twice, since a loaded engine can be saved too."""
    for name in ("first.tg", "second.tg"):
        engine.save(folder / name)
        engine = tg.load(folder / name)
    return engine


@pytest.mark.parametrize(("first", "second"), PAIRS, ids=str)
def test_a_constant_serves_as_an_argument_a_key_and_a_result(tmp_path, first, second):
    def model(by_key, choice):
        return {second: by_key[choice] - 2 * by_key[second]}, choice

    by_key = {first: torch.randn(3), second: torch.randn(3)}
    compiled = tg.compile(model, (by_key, first))
    for engine in (compiled, reloaded(compiled, tmp_path)):
        result, choice = engine(dict(reversed(by_key.items())), first)
        assert_same(result, model(by_key, first)[0])
        assert first == choice
        with pytest.raises(tg.InputError, match="'choice"):
            engine(by_key, second)
        with pytest.raises(tg.InputError, match="'by_key' should hold"):
            engine({first: by_key[first], "other": by_key[second]}, first)


def test_a_loaded_engine_returns_the_callers_own_constants(tmp_path):
    def model(x, dtype, device):
        return x.to(device, dtype), dtype, Side.LEFT

    x = torch.randn(3)
    arguments = (x, torch.float64, torch.device("cpu"))
    y, dtype, side = reloaded(tg.compile(model, arguments), tmp_path)(*arguments)
    assert_same(y, x.double())
    assert dtype is torch.float64
    assert side is Side.LEFT


def test_a_process_without_the_classes_gives_constants_as_they_print(tmp_path):
    def model(by_side, dtype):
        return {Side.RIGHT: by_side[Side.LEFT].to(dtype) + 1}

    tg.compile(model, ({Side.LEFT: torch.ones(2)}, torch.float64)).save(tmp_path / "a.tg")
    code = f"""
        import sys, numpy as np, tensorglass as tg
        result = tg.load({str(tmp_path / "a.tg")!r})({{"Side.LEFT": np.ones(2, np.float32)}}, "torch.float64")
        print(*result, *result.values(), "torch" in sys.modules)
    """
    assert run_python(code).strip() == "Side.RIGHT [2. 2.] False"


@pytest.mark.parametrize(("module", "owner"), [("this", "s"), ("builtins", "print"), ("torch", "Tensor")])
def test_a_stored_name_imports_nothing_and_calls_nothing(capsys, module, owner):
    constant = NamedConstant(module=module, owner=owner, name="x", value=None, text="x", hashed_as="x")
    assert constant.resolve() is constant
    assert "this" not in sys.modules
    assert not capsys.readouterr().out


def test_a_file_with_only_the_printed_form_takes_the_constant():
    """That is all that the first release stored."""
    tree = PyTree(TreeForm.MAPPING, dict, {Described(repr(Side.LEFT)): PyTree(TreeForm.TENSOR)})
    found = []
    tree.take({Side.LEFT: "tensor"}, "x", found)
    assert found == ["tensor"]
    with pytest.raises(tg.InputError):
        tree.take({Side.RIGHT: "tensor"}, "x", found)
