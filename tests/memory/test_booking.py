import signal
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import tensorglass as tg
from tensorglass.memory import Registry


def test_bookings_are_padded_only_as_needed():
    registry = Registry()
    book = registry.registrar("conv").book
    book("flags", 3)
    book("sums", 5, np.float32)
    book("nothing", 0, "float64", preferred=4096)
    book("panel", 2, torch.bfloat16, preferred=64)
    book("records", 2, 24)
    assert [(x.name, x.offset, x.size, x.alignment) for x in registry if x.size] == [
        ("conv/flags", 0, 3, 1),
        ("conv/sums", 4, 20, 4),
        ("conv/panel", 64, 4, 2),
        ("conv/records", 72, 48, 8),
    ]
    assert registry.size == registry.registrar().size == 120
    assert registry.grantor().get(("conv", "nothing")).address == 0


def test_registries_and_grantors_nest_to_any_depth():
    registry = Registry()
    registry.registrar().book("tile", 4, "int32")
    for depth in range(9):
        inner, registry = registry, Registry()
        registry.registrar().book("tile", 4, "int32")
        registry.registrar("part").book_registry(depth, inner)
    memory = np.zeros(registry.size // 4, np.int32)
    grantor = registry.grantor(memory)
    for depth in reversed(range(9)):
        grantor = grantor.nested("part", depth)
        grantor.get("tile").numpy()[:] += depth + 1
    assert memory.tolist() == [n for n in (0, *range(9, 0, -1)) for _ in range(4)]
    assert [key for key, _ in grantor] == [("tile",)] and grantor.memory.owner is memory


def test_bookings_share_memory_by_liveness():
    kernel, model = Registry(), Registry()
    kernel.registrar().book("panel", 100)
    model.registrar().book("state", 10)
    for step in range(5):
        model.registrar().book_registry(step, kernel, live=(step, step + 2))
    assert model.size == model.map.lower_bound == 210


def test_mistakes_are_errors():
    registry = Registry()
    registry.registrar("a").book("sums", 8, "float64", preferred=64)
    with pytest.raises(tg.PlanError, match="twice"):
        registry.registrar().book(("a", "sums"), 1)
    with pytest.raises(KeyError, match=r"Did you mean \('a', 'sums'\)"):
        registry.grantor().nested("a").get("sum")
    for wrong in ({"count": -1}, {"count": 1.5}, {"element": object}, {"alignment": 3}, {"live": (2, 2)}, {"key": []}):
        with pytest.raises(tg.PlanError):
            registry.registrar().book(**{"key": "b", "count": 1} | wrong)
    block = np.zeros(20, np.float64).view(np.uint8)
    assert registry.grantor(block[8:]).get(("a", "sums")).address == block[8:].ctypes.data  # Only preferred.
    for memory, message in ((block[:63], "64 bytes"), (block[4:], "multiple of 8"), (bytes(64), "writable")):
        with pytest.raises(tg.PlanError, match=message):
            registry.grantor(memory)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2fnuz"])
def test_guarded_memory_starts_as_nan(dtype):
    registry = Registry()
    registry.registrar().book("x", 7, dtype)
    with np.errstate(invalid="ignore"):
        assert np.isnan(registry.grantor(guard="overflow").get("x").numpy().astype("float64")).all()


@pytest.mark.parametrize(("guard", "place"), [("overflow", 28), ("underflow", -1)])
def test_the_byte_beside_a_guarded_entry_faults(guard, place):
    code = f"""if True:
        import ctypes, tensorglass as tg
        registry = tg.memory.Registry()
        registry.registrar().book("x", 7, "float32", preferred=64)
        x = registry.grantor(guard={guard!r}).get("x")
        print(len(ctypes.string_at(x.address, 28)), flush=True)
        ctypes.memset(x.address + {place}, 0, 1)
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "28\n" and -result.returncode in (signal.SIGSEGV, signal.SIGBUS)


def test_the_picture_and_the_table_keep_names_as_text():
    registry, name = Registry(), '<script>"&\0'
    for key, live, size in ((name, (0, 2), 900), ("late", (1, 3), 500), ("last", (2, 4), 100)):
        registry.registrar().book(key, size, live=live)
    elements = list(ElementTree.fromstring(registry.map.svg()).iter())
    assert {x.tag.split("}")[1] for x in elements} == {"svg", "rect", "text", "title", "line"}
    assert sum(x.text == '<script>"&?' for x in elements) == 1
    title, _, *rows = registry.map.table().splitlines()
    assert title == "1,400 of 1,400 bytes are live at step 1"
    assert [row.split()[-1] for row in rows] == [name, "late"]


def test_one_bookings_preference_pads_no_other():
    registry = Registry()
    for n in range(100):
        registry.registrar().book(n, 1, live=(0, 5))
    registry.registrar().book("page", 24, preferred=4096, live=(2, 3))
    assert registry.size == 124 and registry.get("page").offset == 0
