import array
import gc
import weakref

import numpy as np
import pytest
import torch

import tensorglass as tg


class Producer:
    """Offers nothing but DLPack."""

    def __init__(self, x, versioned=True):
        self.__dlpack__ = x.__dlpack__ if versioned else lambda: x.__dlpack__()


@pytest.mark.parametrize("wrap", [lambda x: x, torch.Tensor.numpy, Producer, lambda x: Producer(x, versioned=False)])
def test_a_strided_tensor_is_described_and_written_in_place(wrap):
    whole = torch.zeros(4, 6)
    part = whole.T[1::2, 1:]
    view = tg.view(wrap(part))
    assert (view.address, view.shape, view.strides) == (part.data_ptr(), (3, 3), (8, 24))
    assert (view.size, view.nbytes, view.capacity, view.dtype, view.memory_type) == (9, 36, 9, np.float32, "cpu")
    view.numpy()[...] = 1
    assert whole.sum() == 9 and part.all()
    with pytest.raises(tg.ViewError, match="without a copy"):
        view.reshape(9)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64], ids=str)
@pytest.mark.parametrize("wrap", [lambda x: x, Producer])
def test_rare_types_scalars_and_empty_tensors(wrap, dtype):
    scalar, empty = (tg.view(wrap(x.to(dtype))) for x in (torch.tensor(1.0), torch.ones(3, 5)[:0]))
    assert (scalar.shape, f"torch.{scalar.dtype}", complex(scalar.numpy().item())) == ((), str(dtype), 1)
    assert (empty.address, empty.numpy().shape) == (0, (0, 5))


def test_buffers():
    numbers = array.array("h", [1, 2, 3])
    torch.from_dlpack(tg.view(numbers))[1] = 7
    assert numbers.tolist() == [1, 7, 3]


@pytest.mark.parametrize("make", [lambda: torch.ones(9), lambda: np.ones(9), lambda: Producer(np.ones(9))])
def test_a_view_keeps_its_owner_alive_and_then_lets_go(make):
    owner = make()
    watch, view = weakref.ref(owner), tg.view(owner).slice(2, 3)
    del owner
    gc.collect()
    assert watch() is not None and view.numpy().sum() == 3
    del view
    assert watch() is None


def test_read_only_memory_is_never_written():
    frozen = np.zeros(4)
    frozen.flags.writeable = False
    for source in (frozen, Producer(frozen), bytes(4), np.float32(1)):
        view = tg.view(source)
        assert view.read_only and view.slice(0).read_only
        with pytest.raises(ValueError, match="read-only"):
            view.slice(0).numpy()[0] = 1
        with pytest.raises(ValueError):
            view.numpy().flags.writeable = True


def test_a_view_of_a_tensor_resizes_the_tensor():
    x = torch.arange(6.0)
    view = tg.view(x)
    view.reshape(4, 250)
    assert (x.shape, view.address, view.capacity) == ((4, 250), x.data_ptr(), 1000)
    view.release()
    assert (x.numel(), view.address, view.capacity) == (0, 0, 1000)
    assert view.reshape((2, 3)).numpy().tolist() == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(tg.ViewError, match="can't resize its storage"):
        view.reshape(5000)  # NumPy now has its address.
    with pytest.raises(tg.ViewError, match="require grad"):
        tg.view(torch.ones(2, requires_grad=True)).reshape(9)


@pytest.mark.parametrize(
    "make",
    [lambda: tg.view(np.ones(6)), lambda: tg.view(torch.ones(9)).slice(1, 6), lambda: tg.view(torch.ones(9)[:6])],
)
def test_others_change_shape_only_within_their_capacity(make):
    view = make()
    address = view.address
    view.release()
    assert view.reshape(2, 3).address == address
    with pytest.raises(tg.ViewError, match="capacity of 6"):
        view.reshape(7)
    with pytest.raises(tg.ViewError):
        view.slice(4, 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: "text",
        lambda: [1],
        lambda: np.array([None]),
        lambda: torch.ones(2, device="meta"),
        lambda: torch.ones(2).to_sparse(),
    ],
)
def test_what_has_no_plain_memory_is_refused(make):
    with pytest.raises(tg.ViewError):
        tg.view(make())


@pytest.mark.parametrize(
    "make", [lambda: np.arange(8.0)[::-1], lambda: np.broadcast_to(0.0, 8), lambda: torch.ones(16)[::2]]
)
def test_a_strided_view_never_comes_back_over_its_gaps(make):
    view = tg.view(make())
    view.release()
    with pytest.raises(tg.ViewError):
        view.reshape(8)


def test_a_freed_storage_is_noticed():
    view = tg.view(x := torch.zeros(100)[4:])
    x.untyped_storage().resize_(8)
    for use in (view.numpy, lambda: tg.view(x)):
        with pytest.raises(tg.ViewError):
            use()


def test_a_released_tensor_grows_through_a_new_view():
    tg.view(x := torch.zeros(4)).release()
    assert tg.view(x).reshape(100).size == x.numel() == 100


def test_sharing_through_dlpack():
    x = torch.ones(3, dtype=torch.bfloat16)
    assert torch.from_dlpack(tg.view(x)).data_ptr() == x.data_ptr()
    with pytest.raises(tg.ViewError, match="read-only"):
        torch.from_dlpack(tg.view(bytes(4)))


@pytest.mark.parametrize(
    "export",
    [
        lambda: tg.view(b"read-only").__dlpack__(),
        lambda: tg.view(np.zeros(2, ">i4")).__dlpack__(),
        lambda: tg.view(np.zeros(2)).__dlpack__(stream=5),
        lambda: tg.view(torch.zeros(2)).__dlpack__(dl_device=(2, 0), copy=False),
    ],
)
def test_a_view_that_cannot_be_exported_raises_the_error_that_dlpack_specifies(export):
    with pytest.raises(BufferError) as raised:
        export()
    assert isinstance(raised.value, tg.ViewError)
