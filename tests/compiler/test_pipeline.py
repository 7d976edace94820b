"""The loop that runs the passes verifies and prints the graph after each."""

from dataclasses import replace

import pytest
import torch
from support.helpers import check

from tensorglass.compiler import pipeline
from tensorglass.errors import InvalidGraph


def test_a_broken_pass_is_blamed(monkeypatch):
    def forget_sources(graph):
        return replace(graph, nodes=[*graph.nodes, replace(graph.outputs[0], sources=())])

    monkeypatch.setattr(pipeline, "simplify", forget_sources)
    with pytest.raises(InvalidGraph, match="after forget_sources"):
        check(torch.relu, torch.randn(3))
