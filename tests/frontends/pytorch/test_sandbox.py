"""Compiling leaves the model as it was, and other threads may go on calling it."""

import collections
import concurrent.futures
import functools
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from support.helpers import assert_same
from torch import nn

import tensorglass as tg
from tensorglass.frontends.pytorch.export import capture

TABLES = {}
TABLE = None
TABLE_LENGTH = 0


@functools.lru_cache
def cached_table(length):
    return torch.arange(length).sin()


@functools.cache
def cached_store():
    return {}


class Slotted:
    __slots__ = ("table",)


class Caching(nn.Module):
    """Adds a table, which it keeps in the place that `place` names. It runs `pause` once that is filled."""

    shared_table = None

    def __init__(self, place):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.place = place
        self.pause = Pause()
        self.helper = types.SimpleNamespace(inner=types.SimpleNamespace())
        self.slotted = Slotted()
        self.local = threading.local()
        self.nested = {"tables": []}
        self.own_cache = functools.lru_cache(self.make)
        self.remembered = remembering()

    def make(self, length):
        return torch.arange(length) * self.linear.bias

    @functools.lru_cache  # noqa: B019
    def cached_method(self, length):
        return self.make(length)

    @staticmethod
    @functools.cache
    def cached_static(length):
        return torch.arange(length).cos()

    @functools.cached_property
    def cached_property(self):
        return self.make(4)

    def kept_on(self, holder):
        if not hasattr(holder, "table"):
            holder.table = self.make(4)
        return holder.table

    def table(self):
        global TABLE, TABLE_LENGTH
        match self.place:
            case "helper":
                return self.kept_on(self.helper.inner)
            case "slots":
                return self.kept_on(self.slotted)
            case "thread-local":
                return self.kept_on(self.local)
            case "list":
                if not self.nested["tables"]:
                    self.nested["tables"].append(self.make(4))
                return self.nested["tables"][0]
            case "cached-property":
                return self.cached_property
            case "lru-function":
                return cached_table(4)
            case "lru-method":
                return self.cached_method(4)
            case "lru-static":
                return self.cached_static(4)
            case "lru-attribute":
                return self.own_cache(4)
            case "closure":
                return self.remembered(4)
            case "lru-dict":
                return cached_store().setdefault(4, self.make(4))
            case "global-dict":
                return TABLES.setdefault(4, self.make(4))
            case "global":
                if TABLE_LENGTH < 4:
                    TABLE = self.make(4)
                    TABLE_LENGTH = 4
                return TABLE
            case "class":
                if Caching.shared_table is None:
                    Caching.shared_table = self.make(4)
                return Caching.shared_table

    def forward(self, x):
        table = self.table()
        self.pause()
        return self.linear(x) + table


def remembering():
    tables = {}
    return lambda length: tables.setdefault(length, torch.arange(length).exp())


class Pause:
    """Stops the first call that reaches it after `arm`, until another thread has done its work."""

    def __init__(self):
        self.is_armed = threading.Event()
        self.reached = threading.Event()
        self.resumed = threading.Event()

    def __call__(self):
        if self.is_armed.is_set():
            self.is_armed.clear()
            self.reached.set()
            self.resumed.wait(60)

    def meanwhile(self, work):
        self.reached.wait(60)
        try:
            with torch.no_grad():
                return work()
        finally:
            self.resumed.set()


def compile_while(work, pause, model, x):
    """Compile `model`, with `work` done by another thread in the middle of tracing. Returns both results."""
    pause.is_armed.set()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        served = pool.submit(pause.meanwhile, work)
        return tg.compile(model, (x,)), served.result()


def assert_real_and_same(got, want):
    assert type(got) is torch.Tensor
    assert_same(got, want)


@pytest.fixture(autouse=True)
def empty_caches():
    global TABLE, TABLE_LENGTH
    TABLE = None
    TABLE_LENGTH = 0
    TABLES.clear()
    Caching.shared_table = None
    cached_table.cache_clear()
    cached_store.cache_clear()
    Caching.cached_static.cache_clear()


PRIVATE = ["helper", "slots", "thread-local", "list", "cached-property"]
PRIVATE += ["lru-function", "lru-method", "lru-static", "lru-attribute"]
SHARED = ["closure", "lru-dict", "global-dict", "global", "class"]


@pytest.mark.parametrize("place", PRIVATE + SHARED)
def test_a_cache_is_not_left_holding_a_traced_tensor(place):
    model = Caching(place)
    x = torch.randn(2, 4)
    engine = tg.compile(model, (x,))
    assert_real_and_same(model(x), engine(x))


@pytest.mark.parametrize("place", ["helper", "lru-function", "global"])
def test_nor_when_tracing_fails(place):
    model = Caching(place)
    x = torch.randn(2, 4)
    with pytest.raises(tg.CaptureError):
        tg.compile(lambda x: x if model(x).sum() > 0 else -x, (x,))
    assert type(model(x)) is torch.Tensor


@pytest.mark.parametrize("place", PRIVATE)
def test_a_thread_that_serves_the_model_gets_ordinary_results(place):
    model = Caching(place)
    x = torch.randn(2, 4)
    engine, served = compile_while(lambda: model(x), model.pause, model, x)
    assert_real_and_same(served, engine(x))


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))
        self.first = self.second = nn.Identity()  # FX wraps the modules of a model that shares one.
        self.pause = Pause()

    def forward(self, x):
        self.pause()
        self.total = self.total + self.second(x)
        return self.total, type(self.first) is nn.Identity


def test_a_thread_may_update_the_models_state_meanwhile():
    model = Summing()
    x = torch.ones(2)
    _, (total, has_own_modules) = compile_while(lambda: model(x), model.pause, model, x)
    assert_real_and_same(total, x)
    assert has_own_modules
    assert model.total is total


@pytest.mark.long
def test_a_thread_and_the_trace_each_collect_their_own_hidden_states():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=9, output_hidden_states=True, **sizes)).eval()
    tokens = torch.tensor([[1, 2, 3]])
    expected = model(tokens).hidden_states
    pause = Pause()
    model.encoder.layer[1].register_forward_pre_hook(lambda *_: pause())
    engine, served = compile_while(lambda: model(tokens), pause, model, tokens)
    assert_same(served.hidden_states, expected)
    assert_same(engine(tokens).hidden_states, expected)


def test_a_filled_lru_cache_is_used_and_kept():
    projection = functools.cache(lambda width: torch.randn(width))
    x = torch.randn(4)
    before = projection(4)
    assert_same(tg.compile(lambda x: x * projection(4), (x,), strict=True)(x), x * before)
    assert projection(4) is before


def test_trying_small_sizes_fills_no_cache():
    def model(x):
        global TABLE
        if TABLE is None:
            TABLE = torch.arange(x.shape[0])
        return x + TABLE

    tg.compile(model, (torch.randn(3),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert TABLE is None


def test_trying_small_sizes_writes_to_no_buffer():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            return x + self.calls.add_(1)

    model = Counting()
    tg.compile(model, (torch.randn(3),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert model.calls._version == 0


class Referring(nn.Module):
    """Reaches its layers through a closure, a bound method, a partial, a plain list and a weak reference."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(5))
        self.steps = [
            lambda x: self.layers[0](x),
            self.second,
            functools.partial(Referring.apply_layer, self, 2),
            self.layers[3],
        ]
        self.last = weakref.ref(self.layers[4])

    def second(self, x):
        return self.layers[1](x)

    def apply_layer(self, number, x):
        return self.layers[number](x)

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return self.last()(x).digamma()


def test_module_paths_and_source_lines_are_the_models_own():
    model = Referring()
    x = torch.randn(2, 4)
    engine = tg.compile(model, (x,))
    assert_same(engine(x), model(x), 1e-3)
    assert {f"layers.{n}" for n in range(5)} <= set(engine.tensor_names)
    (fallback,) = engine.report.fallbacks
    assert (fallback.file, fallback.line) == (__file__, Referring.forward.__code__.co_firstlineno + 3)


def test_the_weights_are_traced_where_they_lie():
    with torch.inference_mode():
        frozen = nn.Linear(4, 4)
    model = nn.Sequential(nn.Linear(4, 4), frozen)
    traced = capture(model, (torch.randn(2, 4),), None, None)
    assert {x.data_ptr() for x in traced.roles.weights.values()} == {x.data_ptr() for x in model.parameters()}


SCALES = {}
DEFAULT = types.SimpleNamespace()
GLOBAL_MODEL = None


class Registered(nn.Linear):
    def forward(self, x):
        return super().forward(x) * SCALES.get(self, 1) * SCALES.get(id(self), 1)


@pytest.mark.parametrize("key", [lambda model: model, id], ids=["module", "id"])
def test_a_model_that_looks_itself_up_is_found(key):
    model = Registered(4, 4)
    SCALES.clear()
    SCALES[key(model)] = 3
    x = torch.randn(2, 4)
    assert_same(tg.compile(model, (x,))(x), model(x))


SKIPPED = []


class Skipping(nn.Sequential):
    def forward(self, x):
        for layer in self:
            if not any(key in self.skipped for key in (layer, id(layer), (layer, 0))) and layer not in SKIPPED:
                x = layer(x)
        return x


TABLES_OF_LAYERS = {
    "frozenset": lambda layer: frozenset([layer]),
    "weak-set": lambda layer: weakref.WeakSet([layer]),
    "ids": lambda layer: {id(layer)},
    "tuple-keys": lambda layer: {(layer, 0): True},
    "read-only-dict": lambda layer: types.MappingProxyType({layer: True}),
    "global-list": lambda layer: SKIPPED.append(layer) or (),
}


@pytest.mark.parametrize("table", TABLES_OF_LAYERS)
def test_a_layer_is_found_in_a_table_that_cannot_be_replicated(table):
    model = Skipping(nn.Linear(4, 4), nn.Linear(4, 4))
    model.skipped = TABLES_OF_LAYERS[table](model[0])
    x = torch.randn(2, 4)
    assert_same(tg.compile(model, (x,))(x), model[1](x))


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Forwarding:
    def __init__(self, **items):
        self.target = types.SimpleNamespace(**items)

    def __getattribute__(self, name):
        return getattr(object.__getattribute__(self, "target"), name)


@pytest.mark.parametrize("config_class", [AttributeDict, Forwarding])
def test_a_config_may_keep_its_attributes_in_an_unusual_way(config_class):
    class Scaling(nn.Module):
        def forward(self, x):
            return x * self.config.scale

    model = Scaling()
    model.config = config_class(scale=3)
    assert_same(tg.compile(model, (torch.ones(2),))(torch.ones(2)), torch.full((2,), 3.0))


@pytest.mark.parametrize("finish", [lambda x: x, lambda x: x.clone()], ids=["as-it-is", "copied"])
def test_an_lru_cache_may_make_its_tensor_from_numpy(finish):
    @functools.cache
    def window(length):
        return finish(torch.from_numpy(np.hanning(length).astype(np.float32)))

    x = torch.randn(4)
    engine = tg.compile(lambda x: x * window(4), (x,))
    assert_real_and_same(x * window(4), engine(x))


def test_a_sentinel_keeps_its_identity():
    class Choosing(nn.Module):
        def forward(self, x):
            return x + 1 if self.mode is DEFAULT else x

    model = Choosing()
    model.mode = DEFAULT
    assert_same(tg.compile(model, (torch.zeros(2),))(torch.zeros(2)), torch.ones(2))


def test_a_hook_may_pass_a_tensor_through_the_models_global_name():
    global GLOBAL_MODEL

    class Tapped(nn.Linear):
        def forward(self, x):
            return self.inner(x) + self.tapped

    model = GLOBAL_MODEL = Tapped(4, 4)
    model.inner = nn.Linear(4, 4)
    model.inner.register_forward_hook(lambda module, args, y: setattr(GLOBAL_MODEL, "tapped", y * 2))
    x = torch.randn(2, 4)
    model(x * 5)
    before = model.tapped
    engine = tg.compile(model, (x,))
    assert model.tapped is before
    assert_same(engine(x), model(x))


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 4)
        self.lstm = nn.LSTM(4, 4)
        self.head = nn.Linear(4, 5)
        self.head.weight = self.embedding.weight
        self.register_buffer("calls", torch.zeros(()))
        self.scale = torch.rand(5)

    def forward(self, tokens):
        self.calls += 1
        return self.head(self.lstm(self.embedding(tokens))[0]) * self.scale + self.calls


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)], ids=["module", "function"])
@pytest.mark.parametrize("still_inside", [True, False])
def test_weights_made_under_inference_mode(wrap, still_inside):
    with torch.inference_mode():
        model = Frozen()
    tokens = torch.tensor([1, 4, 2])
    with torch.inference_mode(still_inside), torch.no_grad():
        engine = tg.compile(wrap(model), (tokens,), strict=True)
    with torch.inference_mode():
        for _ in range(2):
            assert_same(engine(tokens), model(tokens))
    assert model.head.weight.is_inference()


def test_a_partial_keeps_its_keywords():
    class Leaky(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.activation = functools.partial(torch.nn.functional.leaky_relu, negative_slope=0.5)

        def forward(self, x):
            return self.activation(x)

    x = torch.tensor([-2.0, 2.0])
    assert tg.compile(Leaky(), (x,))(x).tolist() == [-1, 2]


SHARED_TABLE = collections.OrderedDict()


def test_an_ordered_dicts_attributes_are_replicated_and_put_back():
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = collections.OrderedDict()
            self.table.gain = 3

        def forward(self, x):
            SHARED_TABLE.last = x + 1
            return x * self.table.gain

    assert tg.compile(Tables(), (torch.ones(2),))(torch.ones(2)).tolist() == [3, 3]
    assert not vars(SHARED_TABLE)
