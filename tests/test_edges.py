"""Storages, containers, threads, fork and Ctrl-C."""

import collections
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_same, check, run_python
from torch import nn

import tensorglass as tg


@pytest.mark.parametrize(
    "model",
    [
        lambda x: (x.T * 2).as_strided((3, 3), (1, 2)) + 1,
        lambda x: (x * 2)[1:, :4].as_strided((3, 7), (19, 1)) + 1,
        lambda x: x.as_strided((4, 6), (2, 1), 5) + 1,
        lambda x: (x.T + 1).as_strided_scatter(x[:3, :3], (3, 3), (4, 1), 2),
    ],
)
def test_as_strided_reads_eagers_storage(route, model):
    x = torch.randn(5, 19)
    assert_same(route(model, x)(x), model(x), 0)


def test_as_strided_on_an_input_with_other_strides_runs_in_pytorch(dynamo):
    def model(x):
        return x.as_strided((3, 3), (1, 2)) * 2

    x = torch.randn(9, 7).T[1:]
    for compiled in (tg.compile(model, (x,)), dynamo(model)):
        with pytest.warns(tg.TensorglassWarning, match="reads the storage"):
            assert_same(compiled(x), model(x), 0)


@pytest.mark.parametrize("change", [lambda x, held: held["list"].append(x), lambda x, held: held.update(first=x * 2)])
def test_a_change_to_a_container_is_refused_and_not_lost(change):
    with pytest.raises(tg.CaptureError, match="changes a list or a dict"):
        tg.compile(change, (torch.ones(2), {"list": [], "first": torch.ones(2)}))


def test_tensors_in_an_unknown_container_are_refused():
    with pytest.raises(tg.CaptureError, match="deque"):
        tg.compile(lambda x: collections.deque([x + 1]), (torch.ones(2),))


def test_a_complex_argument_is_checked_and_a_complex_weight_is_not_shared():
    weight = torch.ones(3, dtype=torch.complex64)
    engine = tg.compile(lambda x: (x.real, weight[:2]), (weight.clone(),))
    engine(weight)[1].zero_()
    assert_same(engine(weight)[1], torch.ones(2, dtype=torch.complex64))
    for wrong in (weight[:2], weight.real, "text"):
        with pytest.raises(tg.InputError, match="'x'"):
            engine(wrong)


def test_an_input_that_needs_gradients_is_checked_all_the_same():
    engine = tg.compile(torch.exp, (torch.ones(4),))
    with torch.enable_grad(), pytest.raises(tg.InputError, match="shape"):
        engine(torch.ones(5, requires_grad=True))


def test_the_module_of_an_exported_program():
    x = torch.randn(3, 4)
    check(torch.export.export(nn.Linear(4, 2), (x,)).module(), x)


def test_threads_may_compile_at_once():
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: check(nn.Linear(4, n).requires_grad_(False), torch.randn(2, 4)), (1, 2, 3)))


def test_a_fused_optimizers_step_is_seen(dynamo):
    model, index = nn.Embedding(500, 8), torch.tensor([77])
    compiled, optimizer = dynamo(model), torch.optim.Adam(model.parameters(), lr=0.5, fused=True)
    before = compiled(index)
    with torch.enable_grad():
        model(index).sum().backward()
    optimizer.step()
    assert_same([compiled(index), model(index)], [before - 0.5] * 2)


def test_writes_that_move_no_version_counter(dynamo):
    with torch.inference_mode():
        model, x = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)).eval(), torch.randn(2, 64)
        compiled = dynamo(model)
        compiled(x)
        model[1].running_mean[5] = 9
        assert_same(compiled(x), model(x))
        model[0].weight[3, 3] = 9
        tg.refresh_weights()
        assert_same(compiled(x), model(x))


def test_the_backend_knows_operators_by_the_models_names(dynamo):
    with pytest.raises(Exception, match=r"aten.linear.*deny list"):
        dynamo(nn.Linear(4, 4), options={"deny": ["aten.linear"], "strict": True})(torch.randn(2, 4))


def test_a_child_forked_in_the_middle_of_a_stateful_call_can_call():
    code = """
        import os, signal, threading, torch, tensorglass as tg
        model = torch.nn.BatchNorm1d(3).train()
        x = torch.randn(4, 3)
        engine = tg.compile(model, (x,))
        holder = threading.Thread(target=engine._core.specializations.turn.held.acquire)
        holder.start(), holder.join()
        if (child := os.fork()) == 0:
            signal.alarm(20)
            engine(x)
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(code) == "0\n"


def test_ctrl_c_ends_a_long_call_early_and_the_engine_lives():
    code = """
        import signal, torch, tensorglass as tg
        from tensorglass.runtime import layout
        from tensorglass.runtime.native import executable
        layout.WORK_BETWEEN_PAUSES = 1
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
        def model(x):
            for _ in range(9):
                x = (x @ x).tanh()
            return x
        x = torch.eye(50)
        engine, run, ends = tg.compile(model, (x,)), executable.NativeExecutable.run, []
        def interrupted(self, frame, first, end):
            ends.append(end)
            if len(ends) == 3:
                signal.raise_signal(signal.SIGINT)
            return run(self, frame, first, end)
        executable.NativeExecutable.run = interrupted
        try:
            engine(x)
        except KeyboardInterrupt:
            print(len(ends), torch.allclose(engine(x), model(x)))
    """
    assert run_python(code) == "3 True\n"


class Halving(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight * 0.5
        return super().forward(x)


def test_an_assignment_to_data_in_the_model_is_never_lost(dynamo):
    model, x = Halving(1, 1, bias=False), torch.ones(1)
    model.weight.fill_(8)
    with pytest.raises(tg.CaptureError, match=r"\.data"):
        tg.compile(model, (x,))
    with pytest.warns(tg.TensorglassWarning, match=r"\.data"):
        assert [dynamo(model)(x).item() for _ in range(3)] == [4, 2, 1]


def test_new_data_at_an_old_address_is_seen(dynamo):
    model, x, memory = nn.Linear(64, 64), torch.randn(2, 64), torch.randn(64, 64).numpy()
    compiled = dynamo(model)
    for _ in range(2):
        memory[3, 3] += 1
        model.weight.data = torch.from_numpy(memory)
        assert_same(compiled(x), model(x))


def test_a_write_that_other_strides_would_send_to_a_copy_is_refused():
    x = torch.zeros(4, 4)
    engine = check(lambda x: x.contiguous().add_(1) * 2, x)
    with pytest.raises(tg.InputError, match="contiguous"):
        engine(x.T)
    assert not x.any()


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_fused_encoder_layer(dynamo, norm_first):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    x, padding, future = torch.randn(2, 5, 8), torch.arange(10).view(2, 5) > 7, torch.ones(5, 5).triu(1).bool()
    for masks in ((), (future,), (None, padding), (future, padding)):
        assert_same(dynamo(model, options={"strict": True})(x, *masks), model(x, *masks))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.index_fill(0, torch.tensor([-1]), 2),
        lambda x: nn.functional.one_hot((x > 0).long(), 3),
        lambda x: (x.half().round() + 4) // 0.1,
        lambda x: ((x * 1e19).std() / 1e19, (x * 1e-25).std(1) * 1e25),
        lambda x: (*torch.native_dropout(x, 0.5, False), torch.rrelu(x)),
        lambda x: nn.functional.scaled_dot_product_attention(*[x.double()[None, None]] * 3, is_causal=True),
        lambda x: ((y := x + 1).unfold(1, 2, 3).mT.mul_(2), y * 1)[1],
        lambda x: torch.vmap(torch.sin)(x),
    ],
)
def test_corners_of_operators(route, model):
    x = torch.randn(5, 19)
    assert_same(route(model, x)(x), model(x))
