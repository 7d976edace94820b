"""Replay vouches for refactorings by finding no difference, so it has to be able to find each kind."""

import copy

import pytest

from tools.replay.differences import differences

SNAPSHOT = {
    "steps": ["matmul_1(x) -> a", "loop_2(a) -> y"],
    "arena_bytes": 4096,
    "code": {"matmul_1": "aa", "launcher": "bb"},
    "sections": {"graph": ["input", "relu", "return"]},
}


def test_equal_snapshots_have_no_differences():
    assert differences(SNAPSHOT, copy.deepcopy(SNAPSHOT)) == []


@pytest.mark.parametrize(
    ("change", "lines"),
    [
        ({"steps": ["matmul_1(x) -> a", "loop_3(a) -> y"]}, ["- loop_2(a) -> y", "+ loop_3(a) -> y"]),
        ({"steps": SNAPSHOT["steps"][:1]}, ["- loop_2(a) -> y"]),
        ({"code": {"matmul_1": "aa", "launcher": "cc"}}, ["the code of launcher changed"]),
        ({"arena_bytes": 8192}, ["the arena went from 4,096 to 8,192 bytes"]),
        (
            {"sections": {"graph": ["input", "gelu", "other"]}},
            ["the file's graph section first differs at relu", "  which is now gelu"],
        ),
        ({"sections": {}}, ["the file's graph section first differs at input", "  which is now None"]),
    ],
    ids=["step", "lost step", "code", "arena", "section", "lost section"],
)
def test_each_kind_of_change_is_reported_alone(change, lines):
    assert differences(SNAPSHOT, SNAPSHOT | change) == lines


def test_steps_in_another_order_differ():
    assert differences(SNAPSHOT, SNAPSHOT | {"steps": SNAPSHOT["steps"][::-1]})
