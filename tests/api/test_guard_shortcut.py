"""The shortcut through Dynamo's guards gives the answers that they give, and only to our own frames."""

import gc
import threading
import types
import weakref

import pytest
import torch
from support.helpers import assert_same
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.utils import counters

from tensorglass.runtime.pytorch.guards import install, shortcut
from tensorglass.system.object_words import can_watch_objects

pytestmark = pytest.mark.skipif(not can_watch_objects(), reason="This interpreter gets no shortcut.")

GAIN = 2
settings = types.ModuleType("settings")
settings.offset = 1


def scaled(x, by=3, *, plus=1):
    return x * by + plus


def adder(amount):
    return lambda x: x + amount


class Config:
    inherited = 1

    def __init__(self):
        self.own = 1


class Base(nn.Module):
    def finish(self, x):
        return x


class Block(Base):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.first = nn.Linear(4, 4)
        self.second = nn.Linear(4, 4)
        self.register_buffer("shift", torch.zeros(8)[:4])
        self.steps = [1, 2]
        self.table = {"a": 1, "b": 2}
        self.add = adder(1)
        self.local = threading.local()
        self.local.factor = 1

    def forward(self, x):
        x = self.second(self.first(x)) + self.shift + (1 if self.training else 0)
        x = x * self.config.own + self.config.inherited + sum(self.steps) * self.local.factor
        for number in self.table.values():
            x = x / 2 + number
        x = scaled(self.add(x)) * GAIN + settings.offset + getattr(self, "extra", 0)
        return self.finish(x + int(self.second.weight.requires_grad))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        config = Config()
        self.blocks = nn.ModuleList([Block(config), Block(config)])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.fixture(autouse=True)
def any_frame_gets_the_shortcut(monkeypatch):
    monkeypatch.setattr(install, "MIN_GUARDS", 0)
    monkeypatch.setattr(shortcut, "BREAK_EVEN_CALLS", 1)


@pytest.fixture
def full_checks(monkeypatch):
    """Has an item for each call that passed only by running every guard."""
    log = []
    note = shortcut.GuardShortcut._note_full_check
    monkeypatch.setattr(shortcut.GuardShortcut, "_note_full_check", lambda *args: log.append(1) or note(*args))
    return log


def warm_up(call, full_checks):
    """Call until the shortcut is taken."""
    for _ in range(40):
        full_checks.clear()
        call()
        if not full_checks:
            return
    pytest.fail("The shortcut was never taken.")


def other_config():
    config = Config()
    config.own = 5
    return config


def changes(block, patch):
    """Yield after making each change, in turn, of something that a guard reads."""
    weight = block.second.weight
    yield patch.setattr(block, "training", True)
    yield patch.setattr(block, "extra", 7, raising=False)
    yield patch.setitem(block._buffers, "extra", torch.ones(4))
    yield patch.setattr(block, "forward", torch.neg)
    yield patch.setattr(block, "__dict__", vars(block) | {"steps": [5]})
    yield patch.setattr(block, "config", other_config())
    yield patch.setattr(block.config, "own", 2)
    yield patch.setitem(vars(block.config), "inherited", 2)
    yield patch.setattr(Config, "inherited", 2)
    yield patch.setattr(block.first, "__class__", nn.Identity)
    yield patch.setitem(block._modules, "first", nn.Tanh())
    yield patch.setitem(block.second._parameters, "bias", None)
    yield patch.setitem(block.table, "c", 3)
    yield patch.setattr(block.local, "factor", 2)
    yield patch.setattr(block.add.__closure__[0], "cell_contents", 2)
    yield patch.setattr(scaled, "__defaults__", (4,))
    yield patch.setitem(scaled.__kwdefaults__, "plus", 2)
    yield patch.setattr(scaled, "__code__", (lambda x, by=3, *, plus=1: x - by).__code__)
    yield patch.setitem(globals(), "GAIN", 3)
    yield patch.setattr(settings, "offset", 2)
    yield patch.setattr(nn.functional, "linear", lambda x, *_: x)
    yield patch.setattr(weight, "requires_grad", False)
    yield patch.setattr(block.shift._base, "requires_grad", True)
    yield patch.setattr(weight, "data", weight.data.t())
    yield patch.setattr(weight, "data", weight.data[:2])
    yield patch.setattr(block.shift, "data", block.shift.view(torch.int32))
    yield patch.setattr(block, "steps", [1, 2, 3])
    yield patch.setitem(block.first._forward_hooks, 0, lambda *_: None)


@torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)
def test_every_change_that_dynamos_guards_see_is_seen(dynamo, full_checks):
    model, x = Network().eval(), torch.randn(3, 4)
    assert_same(dynamo(model)(x), model(x))
    (entry,) = _debug_get_cache_entry_list(Network.forward.__code__)
    guards, frame_locals = entry.guard_manager, {"self": model, "x": x}
    assert type(guards) is install._EnteredAt

    def call():
        assert guards.root.check(frame_locals)

    answers = []
    with pytest.MonkeyPatch.context() as patch:
        warm_up(call, full_checks)
        for number, _ in enumerate(changes(model.blocks[1], patch)):
            answers.append(guards.root.check(frame_locals))
            assert answers[-1] == guards.check(frame_locals), number
            patch.undo()
            warm_up(call, full_checks)
    assert sum(answers) <= (0 if torch.__version__ >= "2.13" else 7)  # Older releases of Dynamo guard on less.
    with torch.inference_mode():
        assert not guards.root.check(frame_locals)
    model.blocks[1].steps.append(3)
    assert not guards.root.check(frame_locals)


@pytest.mark.long
def test_a_model_is_compiled_again_after_a_change(dynamo, full_checks):
    model, x = Network().eval(), torch.randn(3, 4)
    compiled = dynamo(model)
    warm_up(lambda: compiled(x), full_checks)
    model.blocks[1].train()
    assert_same(compiled(x), model(x))
    warm_up(lambda: compiled(x), full_checks)
    model.eval()
    with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
        assert_same(compiled(x), model(x))
    assert "training" in "".join(map(str, torch._dynamo.utils.guard_failures[Network.forward.__code__]))


class Padded(nn.Module):
    def forward(self, x):
        return x + 1 if len(x) > 4 else x - 1


def test_shape_guards_still_run(dynamo, full_checks):
    compiled = dynamo(Padded(), dynamic=True)
    warm_up(lambda: compiled(torch.zeros(6)), full_checks)
    assert_same(compiled(torch.zeros(3)), -torch.ones(3))


@pytest.mark.parametrize("function", [lambda model, x: model(x), lambda *args: args[0](args[1])])
def test_each_module_of_a_class_is_watched_and_can_be_freed(dynamo, full_checks, function):
    models, x = [nn.LeakyReLU(0.5), nn.LeakyReLU(0.5)], -torch.ones(2)
    call = dynamo(function)
    for model in models:
        model.cycle = [model]
        warm_up(lambda model=model: call(model, x), full_checks)
    models[0].unrelated = 1
    call(models[0], x)
    assert full_checks
    models[1].negative_slope = 2
    assert_same([call(model, x) for model in models], [x / 2, x * 2])
    references = [*map(weakref.ref, models)]
    del models, model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_module_that_changes_on_each_call_is_seldom_analyzed(dynamo, monkeypatch):
    analyses = []
    prove = shortcut.GuardShortcut._prove
    monkeypatch.setattr(shortcut, "BREAK_EVEN_CALLS", 50)
    monkeypatch.setattr(shortcut.GuardShortcut, "_prove", lambda *args: analyses.append(1) or prove(*args))
    model = Padded()
    compiled = dynamo(model)
    for model.calls in range(300):
        compiled(torch.zeros(6))
    assert 0 < len(analyses) < 10


def test_another_backends_frame_keeps_its_guards(dynamo, full_checks):
    model, x = Padded(), torch.zeros(6)
    dynamo(model)(x)
    theirs = torch.compile(model, backend="eager")
    full_checks.clear()
    before = counters["stats"]["unique_graphs"]
    for _ in range(3):
        theirs(x)
    assert counters["stats"]["unique_graphs"] == before + 1
    assert not full_checks


def test_guards_survive_a_garbage_collection_that_discards_their_graph(dynamo, monkeypatch):
    def shifted(settings, x):
        return x + settings.offset

    doomed = [type("Settings", (), {"offset": 1})]
    compiled, x = dynamo(shifted), torch.zeros(2)
    compiled(doomed[0], x)
    (entry,) = _debug_get_cache_entry_list(shifted.__code__)
    root, shortcuts, seen = weakref.ref(entry.guard_manager.root), weakref.WeakSet(), []
    call = shortcut.GuardShortcut.__call__

    def collect_and_call(self, frame_locals):
        if doomed:
            doomed.clear()
            gc.collect()
            shortcuts.add(self)
            seen.append((entry.code, root() is not None))
        return call(self, frame_locals)

    monkeypatch.setattr(shortcut.GuardShortcut, "__call__", collect_and_call)
    assert_same(compiled(type("Settings", (), {"offset": 2}), x), x + 2)
    assert seen == [(None, True)]
    assert not shortcuts


def test_a_refused_call_in_inference_mode_changes_no_later_answer(dynamo, full_checks):
    model = Padded()
    with torch.inference_mode():
        x = torch.zeros(6)
    compiled = dynamo(model)
    warm_up(lambda: compiled(x), full_checks)
    (entry,) = _debug_get_cache_entry_list(Padded.forward.__code__)
    guards, frame_locals = entry.guard_manager, {"self": model, "x": torch.zeros(6)}
    with torch.inference_mode():
        guards.root.check({"self": model, "x": torch.zeros(7)})
    assert not guards.root.check(frame_locals)
    assert not guards.check(frame_locals)


@pytest.mark.parametrize(
    ("version", "is_known"),
    [("2.11.0", True), ("2.13.1+rocm7.1", True), ("2.14.0.dev1+cpu", False), ("2.14.0a0+1f2e.nv26.09", False)],
)
def test_a_build_of_a_later_release_gets_no_shortcut(monkeypatch, version, is_known):
    monkeypatch.setattr(torch, "__version__", version)
    assert install._knows_this_release() == is_known
