import csv
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import run_python
from support.paths import SHARED_DATA
from support.plan_checker import assert_apart

import tensorglass as tg
from tensorglass.memory.planner import stack

HARD = sorted((SHARED_DATA / "minimalloc").glob("*.csv"))
ABSENT = pytest.param(None, id="absent", marks=pytest.mark.skip(reason="The problems are not beside the checkout."))
BUFFERS = st.lists(st.tuples(st.integers(-3, 12), st.integers(0, 8), st.integers(0, 300)), max_size=40).map(
    lambda rows: [(first, first + length, size) for first, length, size in rows]
)


def assert_valid(buffers, plan, alignment):
    assert_apart(buffers, plan.offsets)
    assert all(offset >= 0 and offset % alignment == 0 for offset in plan.offsets)
    assert plan.size == max((at + size for at, (_, _, size) in zip(plan.offsets, buffers, strict=True)), default=0)
    live = (sum(size for first, end, size in buffers if first <= step < end) for step, _, _ in buffers)
    assert plan.lower_bound == max(live, default=0) <= plan.size


@given(BUFFERS, st.sampled_from([1, 8, 64]), st.sampled_from([None, 0, 0.01]))
def test_any_plan_is_valid(buffers, alignment, seconds):
    assert_valid(buffers, tg.memory.plan(buffers, alignment, seconds), alignment)


@given(BUFFERS, st.randoms())
def test_a_plans_order_serves_other_sizes(buffers, draw):
    buffers = [(first + 3, end + 4, size) for first, end, size in buffers]
    ordered = [buffer for _, buffer in sorted(zip(tg.memory.plan(buffers).offsets, buffers, strict=True))]
    resized = [(first, end, draw.randrange(500)) for first, end, _ in ordered]
    assert_apart(resized, stack([x[:2] for x in resized], [x[2] for x in resized])[0])


@pytest.mark.parametrize("seed", range(5))
def test_the_search_puts_a_cut_up_rectangle_back_together(seed):
    draw, pieces = random.Random(seed), [(0, 60, 1000)]
    while len(pieces) < 50:
        first, end, size = pieces.pop(draw.randrange(len(pieces)))
        step, part = draw.randint(first, end), draw.randint(0, size)
        halves = draw.choice(
            [[(first, step, size), (step, end, size)], [(first, end, part), (first, end, size - part)]]
        )
        pieces += [piece for piece in halves if piece[0] < piece[1] and piece[2]]
    plan = tg.memory.plan(pieces, alignment=1, seconds=120)  # It stops at the bound.
    assert_valid(pieces, plan, 1)
    assert plan.size == 1000


@pytest.mark.parametrize("path", HARD or [ABSENT], ids=lambda path: path.name[0])
def test_hard_problems_get_valid_plans(path):
    with path.open() as file:
        buffers = [(int(row["lower"]), int(row["upper"]), int(row["size"])) for row in csv.DictReader(file)]
    assert_valid(buffers, searched := tg.memory.plan(buffers, 1, seconds=0.3), 1)
    assert tg.memory.plan(buffers, 1) == tg.memory.plan(buffers, 1)
    assert searched.size <= tg.memory.plan(buffers, 1, seconds=1e-9).size


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([(0, 1, 8), (3, 2, 8)],), r"Buffer 1.*ends before"),
        (([(0, 1, -8)],), "negative size"),
        (([(0, 1.5, 8)],), "three integers"),
        (([(0, 1)],), "three integers"),
        (([(0, 1, 2**62)],), "add up"),
        ((iter(lambda: (0, 1, 1), None),), "at most 100,000"),
        ((7,), "list"),
        (([], 24), "power of two"),
        (([], 1, float("nan")), "seconds"),
    ],
)
def test_bad_problems_are_refused(arguments, message):
    with pytest.raises(tg.PlanError, match=message):
        tg.memory.plan(*arguments)


def test_it_needs_neither_the_compiler_nor_pytorch():
    code = """
        import sys, tensorglass as tg
        registry = tg.memory.Registry()
        registry.registrar().book("a", 3, "float32")
        print(tg.memory.plan([(0, 1, 5)]).size, registry.grantor().get("a").nbytes, tg.view(b"ab").size)
        print({"torch", "llvmlite"} & set(sys.modules))
    """
    assert run_python(code) == "5 12 2\nset()\n"
